width: 8
depth: 1
heads: 1
context: 8
lightning_sched/schedule: '{"type": "constant", "lr": 0.01}'
lightning_sched/optimizer: '{"type": "adamw", "betas": [0.9, 0.999], "eps": 1e-05,
  "amsgrad": false, "cautious_weight_decay": false, "weight_decay": 0.0001, "clip_value":
  null, "clip_norm": null, "differentiable": false}'
