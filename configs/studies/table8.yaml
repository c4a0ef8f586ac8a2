# Table 8: the disjoint setting.
_BASE_: table1.yaml
protocols: [ade20k/100-5, ade20k/100-10, ade20k/100-50]
only: [mib, plop, comformer, eclipse, adapt]
sweep: {CONT.MODE: [disjoint]}
