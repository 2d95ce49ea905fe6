# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/lion@_here_
  - _self_
