# A fall with the inverse root of the step.
defaults:
  - /lightning_sched/schedule/inverse_sqrt@_here_
  - _self_

initial_lr: 1.0e-3
timescale: 10%
