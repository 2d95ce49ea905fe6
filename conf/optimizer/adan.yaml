# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/adan@_here_
  - _self_
