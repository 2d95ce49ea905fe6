# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/lamb@_here_
  - _self_
