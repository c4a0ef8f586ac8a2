# Table 3: the trainable decoder layers.
protocols: [ade20k/100-10]
variants:
  heads: {keys: {CONT.TRAINABLE: []}}
  ffn: {keys: {CONT.TRAINABLE: [ffn]}}
  sa: {keys: {CONT.TRAINABLE: [self_attention]}}
  ca: {keys: {CONT.TRAINABLE: [cross_attention]}}
  sa+ffn: {keys: {CONT.TRAINABLE: [self_attention, ffn]}}
  adapt: {}
  ca+sa: {keys: {CONT.TRAINABLE: [cross_attention, self_attention]}}
  ca+sa+ffn: {keys: {CONT.TRAINABLE: [cross_attention, self_attention, ffn]}}
