# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/lbfgs@_here_
  - _self_
