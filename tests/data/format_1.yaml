type: cooldown
scheduler:
  type: warmup
  scheduler:
    type: sequential
    schedulers:
    - type: constant
      lr: 0.1
    - type: cosine
      initial_lr: 0.1
      num_iters: 2ep
      min_lr: 0.0
      hold: true
    milestones:
    - -50%
  num_iters: 5%
  initial_lr: null
num_iters: 100
final_lr: 0.0
shape: sqrt
