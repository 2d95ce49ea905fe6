# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/rmsprop@_here_
  - _self_
