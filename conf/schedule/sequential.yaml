# One schedule after another: a line up, then a cosine.
defaults:
  - /lightning_sched/schedule/sequential@_here_
  - _self_

schedulers:
  - type: linear
    initial_lr: 1.0e-5
    final_lr: ${oc.select:..1.initial_lr,1.0e-3}
    num_iters: null
  - type: cosine
    initial_lr: 1.0e-3
    num_iters: null
    min_lr: 0.0
    hold: false
milestones: [10%]
