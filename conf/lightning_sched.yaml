# @package _global_
# For an app laid out like lightning-hydra-template. List it in the defaults after model and callbacks.
defaults:
  - schedule: cosine
  - optimizer: adamw
  - _self_

callbacks:
  schedule:
    _target_: lightning_sched.ScheduleCallback
    schedule: ${schedule}

model:
  # An interpolation replaces the app's node, where a mapping would be merged with it.
  optimizer: ${lightning_sched.optimizer}
  scheduler: null

lightning_sched:
  optimizer:
    _target_: lightning_sched.OptimizerConfig.parse
    value: ${optimizer}
