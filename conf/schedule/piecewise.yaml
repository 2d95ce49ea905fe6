# Straight lines between points.
defaults:
  - /lightning_sched/schedule/piecewise@_here_
  - _self_

milestones: [0, 10%, 60%, 100%]
lrs: [1.0e-4, 1.0e-3, 5.0e-4, 0.0]
