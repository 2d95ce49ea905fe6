# @package _global_
# The callback that reads lightning_sched_keys. List it last, so that a debug config's `callbacks: null` leaves it in.
callbacks:
  schedule:
    _target_: lightning_sched.cli.app.AppCallback
    _recursive_: false
    _convert_: all
    preset: ${oc.select:lightning_sched.preset,null}
    list_lightning_sched_callback_last_in_the_defaults: []
    model:
      lr: ${oc.select:model.optimizer.lr,null}
      scheduler: ${oc.select:model.scheduler,null}
    config:
      schedule: ${schedule}
      optimizer: ${oc.select:optimizer,null}
      lr: ${oc.select:lr,null}
      warmup: ${oc.select:warmup,null}
      cooldown: ${oc.select:cooldown,null}
      budget: ${oc.select:budget,null}
      groups: ${oc.select:groups,[]}
      schedule_file: ${oc.select:schedule_file,null}
      optimizer_file: ${oc.select:optimizer_file,null}
      callback: ${callback}
