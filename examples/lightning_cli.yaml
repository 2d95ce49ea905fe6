trainer:
  max_epochs: 5
  devices: 1
  log_every_n_steps: 1
  callbacks:
    - class_path: lightning_sched.ScheduleCallback
      init_args:
        schedule:
          type: warmup
          num_iters: 10%
          scheduler:
            type: cosine
            initial_lr: 3e-2
