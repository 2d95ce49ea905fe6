# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/sgd@_here_
  - _self_
