# A cosine up and a cosine down, as torch's OneCycleLR.
defaults:
  - /lightning_sched/schedule/one_cycle@_here_
  - _self_

max_lr: 1.0e-3
