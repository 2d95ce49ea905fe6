# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/adafactor@_here_
  - _self_
