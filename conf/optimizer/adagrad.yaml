# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/adagrad@_here_
  - _self_
