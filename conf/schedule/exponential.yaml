# Times gamma at every update.
defaults:
  - /lightning_sched/schedule/exponential@_here_
  - _self_

initial_lr: 1.0e-3
gamma: 0.999
