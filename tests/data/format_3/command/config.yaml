budget: null
keep_checkpoints: 2
schedule:
  type: cosine
  initial_lr: 0.001
  num_iters: null
  min_lr: 0.0
  hold: false
optimizer:
  type: rmsprop
  compensated: true
  compiled: null
  weight_decay: null
  grad_clipping: null
  alpha: 0.99
  momentum: 0.9
  epsilon: 1.0e-05
  centered: false
callback:
  total_steps: 10
  steps_per_epoch: null
  relative: false
  hyperparameters:
    momentum: null
    weight_decay: null
  values: {}
  plateau:
    monitor: null
    factor: null
    patience: null
    mode: null
    threshold: null
    cooldown: null
    min_scale: null
  guard:
    max_norm: default
    sigmas: null
    window: default
    patience: default
  diagnostics_every: null
  on_resume: config
  resume_ramp: 0
  cooldown_from_checkpoint: null
  cooldown_shape: linear
  log_name: lr
  control: null
  _target_: lightning_sched.ScheduleCallback
lr: null
warmup: 2
cooldown: 20%
schedule_file: null
optimizer_file: null
groups: no_decay
trainer:
  max_steps: 4
  max_epochs: null
  max_time: null
  min_steps: null
  min_epochs: null
  accelerator: cpu
  devices: 1
  num_nodes: null
  strategy: null
  precision: null
  accumulate_grad_batches: null
  gradient_clip_val: null
  gradient_clip_algorithm: null
  limit_train_batches: null
  limit_val_batches: 2
  overfit_batches: null
  fast_dev_run: null
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  deterministic: null
  callbacks: []
model:
  _target_: lightning_sched.cli.task.ByteTransformer
  width: 8
  depth: 1
  heads: 1
  context: 8
data:
  _target_: lightning_sched.cli.text.TextData
  path: text.bin
  batch_size: 2
  context: 8
  seed: 0
logger: csv
ckpt_path: null
checkpoint_every: 100
seed: 0
imports: []
