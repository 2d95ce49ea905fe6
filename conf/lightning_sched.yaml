# @package _global_
# The older opt-in, which replaces the app's optimizer and has only schedule= and optimizer=. New apps list
# lightning_sched_keys and lightning_sched_callback.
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
