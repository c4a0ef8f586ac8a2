# Figure 4: the qualitative results at the end of the HTML report.
_BASE_: table1.yaml
protocols: [ade20k/100-10]
only: [comformer, eclipse, adapt]
