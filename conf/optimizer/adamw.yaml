# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/adamw@_here_
  - _self_
