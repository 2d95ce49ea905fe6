# @package _global_
# python train.py debug=default
callbacks: null

trainer:
  max_epochs: 1
