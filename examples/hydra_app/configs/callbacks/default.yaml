model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${hydra:runtime.output_dir}
  save_top_k: -1
  filename: "{epoch}"
  auto_insert_metric_name: false
