# @package _global_
# The keys of `lightning-sched train`, for an app that is laid out like lightning-hydra-template.
# List it after model and before experiment, and list lightning_sched_callback last.
defaults:
  - schedule: cosine
  - optimizer: null  # the app keeps its own
  - optional lightning_sched/peak: ${schedule}  # points the schedule's peak at model.optimizer.lr
  - lightning_sched/callback
  - _self_

lr: null
warmup: null
cooldown: null
budget: null
groups: []
schedule_file: null
optimizer_file: null

model:
  # It is empty, so the model gets no argument. Without the callback nothing would read the keys above, and Hydra then
  # stops with this name.
  _args_: ${callbacks.schedule.list_lightning_sched_callback_last_in_the_defaults}
