# Times gamma at each milestone.
defaults:
  - /lightning_sched/schedule/multi_step@_here_
  - _self_

initial_lr: 1.0e-3
milestones: [50%, 75%]
