# Any schedule over and over, here a line that halves each time.
defaults:
  - /lightning_sched/schedule/repeat@_here_
  - _self_

scheduler:
  type: linear
  initial_lr: 1.0e-3
  final_lr: 0.0
  num_iters: null
period: 25%
gamma: 0.5
