defaults:
  - _self_
  - model: line
  - callbacks: default
  - lightning_sched_keys  # 1: before experiment
  - experiment: null
  - debug: null
  - lightning_sched_callback  # 2: last

hydra:
  searchpath: [pkg://lightning_sched.conf]  # 3

trainer:
  _target_: lightning.Trainer
  default_root_dir: ${hydra:runtime.output_dir}
  min_epochs: 1
  max_epochs: 3
  devices: 1
  log_every_n_steps: 1
  logger:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: ${hydra:runtime.output_dir}

ckpt_path: null
