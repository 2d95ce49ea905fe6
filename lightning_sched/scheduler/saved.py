"""A `Scheduler`'s state dict: how it is written, read, and fitted to the optimizer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning_sched.config.errors import ConfigError
from lightning_sched.engine import loading
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import Snapshot, parameter_names
from lightning_sched.engine.optimizers import loads_in_its_own_way
from lightning_sched.engine.options import Options
from lightning_sched.engine.state import FORMAT, OptimizerState, State, check_format, read_state, write_state
from lightning_sched.optim import keys
from lightning_sched.optim.flat import deepspeeds_wrapper
from lightning_sched.schedules.clocks import Clock


def saved_form(controller: Controller, uncounted: Mapping[Clock, int]) -> dict[str, Any]:
    """The keys are fixed, since `torch.distributed.checkpoint` loads only those that a fresh state has too."""
    state = write_state(State([controller.state()], controller.plateau, uncounted=uncounted))
    return {"format": FORMAT, "last_epoch": controller.step, "state": json.dumps(state)}


def read_saved_form(state_dict: Mapping[str, Any]) -> tuple[OptimizerState, State]:
    check_format(state_dict["format"])
    try:
        state = read_state(json.loads(state_dict["state"]))
        (saved,) = filter(None, state.optimizers)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError("the saved Scheduler is damaged, or needs a newer release of lightning_sched") from None
    return saved, state


def fit_to_optimizer(saved: OptimizerState, snapshot: Snapshot, options: Options) -> OptimizerState:
    """The saved state, once it is known that the optimizer's own state reaches the right parameters."""
    optimizer, groups = snapshot.optimizer, saved.plan.groups
    loading.refuse_another_type(optimizer, saved)
    added = parameter_names(snapshot.module, optimizer.param_groups)[len(snapshot.names) :]
    names = [*snapshot.names, *added]
    if are_renamed([group.parameters for group in groups], names):
        renamed = [replace(group, parameters=parameters) for group, parameters in zip(groups, names)]
        saved = replace(saved, plan=replace(saved.plan, groups=renamed))
    if options.on_resume == "checkpoint":
        loading.refuse_other_groups(snapshot, saved, 'on_resume="checkpoint"')
    if deepspeeds_wrapper(optimizer) is not None:
        loading.refuse_other_groups(snapshot, saved, "DeepSpeed")
    if loads_in_its_own_way(optimizer) or not all(map(keys.stored_names, snapshot.groups)):
        loading.refuse_other_groups(snapshot, saved, "an optimizer whose groups do not name them")
    return saved


def are_renamed(old: Sequence[Sequence[str]], new: Sequence[Sequence[str]]) -> bool:
    """Whether only the names differ, as with a wrapper such as DDP or with `module=`.

    State is then paired by position.
    """
    return list(map(len, old)) == list(map(len, new)) and set().union(*old) != set().union(*new)
