# Triangles, as torch's CyclicLR: up for num_iters, and down for the rest of the period.
defaults:
  - /lightning_sched/schedule/repeat@_here_
  - _self_

scheduler:
  type: warmup
  initial_lr: 1.0e-5
  num_iters: 10%
  scheduler:
    type: linear
    initial_lr: 1.0e-3
    final_lr: ${..initial_lr}
    num_iters: null
period: 20%
