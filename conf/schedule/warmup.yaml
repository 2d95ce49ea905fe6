# A rise to any schedule, here a cosine.
defaults:
  - /lightning_sched/schedule/warmup@_here_
  - _self_

scheduler:
  type: cosine
  initial_lr: 1.0e-3
  num_iters: null
  min_lr: 0.0
  hold: false
num_iters: 5%
