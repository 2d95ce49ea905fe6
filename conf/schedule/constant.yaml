# One rate throughout.
defaults:
  - /lightning_sched/schedule/constant@_here_
  - _self_

lr: 1.0e-3
