# A power of the remaining share of the run.
defaults:
  - /lightning_sched/schedule/polynomial@_here_
  - _self_

initial_lr: 1.0e-3
power: 2.0
