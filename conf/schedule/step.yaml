# Times gamma every step_size.
defaults:
  - /lightning_sched/schedule/step@_here_
  - _self_

initial_lr: 1.0e-3
step_size: 40%
