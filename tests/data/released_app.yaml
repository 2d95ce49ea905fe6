defaults:
  - _self_
  - model: line
  - callbacks: default
  - lightning_sched  # one defaults entry

hydra:
  searchpath: [pkg://lightning_sched.conf]  # and one search path

trainer:
  _target_: lightning.Trainer
  default_root_dir: ${hydra:runtime.output_dir}
  max_epochs: 3
  devices: 1
  log_every_n_steps: 1
  logger:
    _target_: lightning.pytorch.loggers.CSVLogger
    save_dir: ${hydra:runtime.output_dir}
