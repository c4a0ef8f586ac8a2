# All methods, and Tables 2 and 5, sized for a CPU. They share one base model, the stock recipe
# and the number of iterations. Methods that train only a decoder run with three seeds.
protocols: [facades/8-2]
variants:
  finetune: {keys: {CONT.METHOD: finetune, CONT.LR_FACTOR: &whole_model 0.5}} # as published
  mib: {keys: {CONT.METHOD: mib, CONT.LR_FACTOR: 0.083}} # the published 5e-5
  plop: {keys: {CONT.METHOD: plop, CONT.LR_FACTOR: *whole_model}}
  comformer: {keys: {CONT.METHOD: comformer, CONT.LR_FACTOR: *whole_model}}
  eclipse: {seeds: &three [42, 43, 44], keys: {CONT.METHOD: eclipse}}
  adapt: {seeds: *three}
  plf: {seeds: *three, keys: {CONT.FUSION: plf}}
  no-fusion: {seeds: *three, keys: {CONT.FUSION: none}}
  unbiased: {seeds: *three, keys: {CONT.DIST.UKD: true}}
  unbiased-no-fusion: {seeds: *three, keys: {CONT.DIST.UKD: true, CONT.FUSION: none}}
  joint: {protocols: [facades/joint]}
