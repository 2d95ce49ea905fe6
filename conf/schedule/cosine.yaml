# Half a cosine over the run.
defaults:
  - /lightning_sched/schedule/cosine@_here_
  - _self_

initial_lr: 1.0e-3
