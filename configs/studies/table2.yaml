# Table 2: the three components. The ablations replace attentive with unbiased distillation.
protocols: [ade20k/100-10]
variants:
  comformer: {presets: [comformer], keys: {CONT.METHOD: comformer}}
  adapt: {}
  no-fusion: {keys: {CONT.FUSION: none}}
  unbiased: {keys: {CONT.DIST.UKD: true}}
  unbiased-no-fusion: {keys: {CONT.DIST.UKD: true, CONT.FUSION: none}}
