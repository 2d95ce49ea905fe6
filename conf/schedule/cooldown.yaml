# Any schedule, here a constant, with a fall at its end.
defaults:
  - /lightning_sched/schedule/cooldown@_here_
  - _self_

scheduler:
  type: constant
  lr: 1.0e-3
num_iters: 20%
