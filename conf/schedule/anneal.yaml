# From one value up or down to another, along a cosine or geometrically.
defaults:
  - /lightning_sched/schedule/anneal@_here_
  - _self_

start: 1.0e-3
end: 1.0e-5
