# A linear rise, then a fall with the inverse root of the step.
defaults:
  - /lightning_sched/schedule/noam@_here_
  - _self_

factor: 0.5
warmup_steps: 10%
