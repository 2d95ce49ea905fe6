# A straight line over the run.
defaults:
  - /lightning_sched/schedule/linear@_here_
  - _self_

initial_lr: 1.0e-3
final_lr: 0.0
