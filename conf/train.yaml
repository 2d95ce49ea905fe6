# The keys of `lightning-sched train`. Its --help says what each means.
defaults:
  - schedule: cosine
  - optimizer: adamw
  - lightning_sched/callback
  - _self_

lr: null
warmup: null
cooldown: null
budget: null
schedule_file: null
optimizer_file: null
groups: []

callback:
  _target_: lightning_sched.ScheduleCallback
  guard:
    sigmas: null  # so it skips only the updates that are not finite

# null leaves a key to Lightning. With no budget and none of the three limits, a run is 600 updates.
trainer:
  max_steps: null
  max_epochs: null
  max_time: null
  min_steps: null
  min_epochs: null
  accelerator: null
  devices: 1
  num_nodes: null
  strategy: null
  precision: null
  accumulate_grad_batches: null
  gradient_clip_val: null
  gradient_clip_algorithm: null
  limit_train_batches: null
  limit_val_batches: null
  overfit_batches: null
  fast_dev_run: null
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  deterministic: null
  callbacks: []

model:
  _target_: lightning_sched.cli.task.ByteTransformer
  width: 96
  depth: 2
  heads: 4
  context: ${oc.select:data.context,64}

data:
  _target_: lightning_sched.cli.text.TextData
  path: null
  batch_size: 32
  context: 64
  seed: ${seed}

logger: csv
ckpt_path: null
checkpoint_every: 100
keep_checkpoints: 2
seed: 0
imports: []

hydra:
  output_subdir: null  # the command writes .hydra itself, once it knows that no other run is alive in the folder
  job:
    name: train
  job_logging:
    formatters:
      simple:
        format: "%(message)s"
