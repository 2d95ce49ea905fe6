# SGDR: cosines that start over.
defaults:
  - /lightning_sched/schedule/repeat@_here_
  - _self_

scheduler:
  type: cosine
  initial_lr: 1.0e-3
  num_iters: null
  min_lr: 0.0
  hold: false
period: 25%
