# Warmup, stable, decay. For the command, warmup= and cooldown= change its two ends.
defaults:
  - /lightning_sched/schedule/cooldown@_here_
  - _self_

scheduler:
  type: warmup
  scheduler:
    type: constant
    lr: 1.0e-3
  num_iters: 2%
  initial_lr: null
num_iters: 20%
