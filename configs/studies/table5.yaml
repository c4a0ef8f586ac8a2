# Table 5: fusion. The three variants share one trained model.
protocols: [ade20k/100-10]
variants:
  adapt: {}
  plf: {keys: {CONT.FUSION: plf}}
  no-fusion: {keys: {CONT.FUSION: none}}
