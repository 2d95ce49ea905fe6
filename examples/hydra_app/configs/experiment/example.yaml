# @package _global_
# python train.py experiment=example
defaults:
  - override /schedule: linear

warmup: 5

model:
  optimizer:
    lr: 0.02
