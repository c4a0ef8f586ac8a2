# Figure 3: the default class order and ECLIPSE's nine shuffles.
_BASE_: table1.yaml
protocols: [ade20k/100-10]
only: [comformer, eclipse, adapt]
sweep:
  CONT.ORDER: [[], ade20k-b, ade20k-c, ade20k-d, ade20k-e, ade20k-f, ade20k-g, ade20k-h, ade20k-i, ade20k-j]
