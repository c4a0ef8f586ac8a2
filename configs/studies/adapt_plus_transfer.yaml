# ADAPT+ against ADAPT in six steps, and with the classes in id order.
protocols: [facades/6-1]
variants:
  adapt: {seeds: &three [42, 43, 44]}
  adapt_plus: {seeds: *three, keys: {CONT.METHOD: adapt_plus}}
  adapt-by-id: {seeds: *three, protocols: [facades/8-2], keys: {CONT.ORDER: []}}
  plus-by-id: {seeds: *three, protocols: [facades/8-2], keys: {CONT.ORDER: [], CONT.METHOD: adapt_plus}}
