# Table 4: alpha and gamma of Eq. 3.
protocols: [ade20k/100-10]
variants:
  alpha1-gamma0: {keys: {CONT.DIST.ALPHA: 1, CONT.DIST.GAMMA: 0}}
  alpha2-gamma0: {keys: {CONT.DIST.ALPHA: 2, CONT.DIST.GAMMA: 0}}
  alpha4-gamma0: {keys: {CONT.DIST.ALPHA: 4, CONT.DIST.GAMMA: 0}}
  alpha10-gamma0: {keys: {CONT.DIST.ALPHA: 10, CONT.DIST.GAMMA: 0}}
  alpha1-gamma1: {keys: {CONT.DIST.ALPHA: 1, CONT.DIST.GAMMA: 1}}
  alpha2-gamma1: {keys: {CONT.DIST.ALPHA: 2, CONT.DIST.GAMMA: 1}}
  alpha4-gamma1: {keys: {CONT.DIST.ALPHA: 4, CONT.DIST.GAMMA: 1}}
  alpha10-gamma1: {keys: {CONT.DIST.ALPHA: 10, CONT.DIST.GAMMA: 1}}
  alpha1-gamma2: {keys: {CONT.DIST.ALPHA: 1, CONT.DIST.GAMMA: 2}}
  alpha2-gamma2: {keys: {CONT.DIST.ALPHA: 2, CONT.DIST.GAMMA: 2}}
  alpha4-gamma2: {keys: {CONT.DIST.ALPHA: 4, CONT.DIST.GAMMA: 2}}
  alpha10-gamma2: {keys: {CONT.DIST.ALPHA: 10, CONT.DIST.GAMMA: 2}}
  alpha1-gamma3: {keys: {CONT.DIST.ALPHA: 1, CONT.DIST.GAMMA: 3}}
  alpha2-gamma3: {keys: {CONT.DIST.ALPHA: 2, CONT.DIST.GAMMA: 3}}
  adapt: {}
  alpha10-gamma3: {keys: {CONT.DIST.ALPHA: 10, CONT.DIST.GAMMA: 3}}
