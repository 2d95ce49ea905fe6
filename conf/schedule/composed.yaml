# A product: a factor that rises to 1, times a cosine.
defaults:
  - /lightning_sched/schedule/composed@_here_
  - _self_

schedulers:
  - type: linear
    initial_lr: 0.01
    final_lr: 1.0
    num_iters: 10%
  - type: cosine
    initial_lr: 1.0e-3
    num_iters: null
    min_lr: 0.0
    hold: false
