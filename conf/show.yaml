# `lightning-sched show` has the keys of train, and leaves no output folder.
defaults:
  - train
  - _self_
  - override hydra/job_logging: none

output: null
per_update: null

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
