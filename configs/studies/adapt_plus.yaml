# ADAPT+ against ADAPT and joint training, with and without query voting.
protocols: [facades/8-2]
variants:
  adapt: {seeds: &three [42, 43, 44]}
  adapt_plus: {seeds: *three, keys: {CONT.METHOD: adapt_plus}}
  adapt-voting: {seeds: *three, keys: {CONT.VOTE_IOU: 0.5}}
  plus-no-voting: {seeds: *three, keys: {CONT.METHOD: adapt_plus, CONT.VOTE_IOU: 1.0}}
  joint: {protocols: [facades/joint]}
  joint-voting: {protocols: [facades/joint], keys: {CONT.VOTE_IOU: 0.5}}
