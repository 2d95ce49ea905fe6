# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/adam@_here_
  - _self_
