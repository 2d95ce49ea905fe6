# Burn's defaults, which the schema holds.
defaults:
  - /lightning_sched/optimizer/muon@_here_
  - _self_
