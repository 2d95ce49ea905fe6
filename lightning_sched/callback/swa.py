"""`StochasticWeightAveraging`, which adds a scheduler of its own mid-run. Any other scheduler is refused."""

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.swa_utils import SWALR

from lightning_sched.callback.internals import find_callback
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizer_checks import second_scheduler_error
from lightning_sched.engine.state import State

_SWA = "StochasticWeightAveraging"

SCHEDULER_FIX = "Return only the optimizer from configure_optimizers, and give the schedule to the callback"


def refuse_other_schedulers(trainer: Trainer, optimizer: Optimizer, messages: Messages) -> None:
    for scheduler in (config.scheduler for config in trainer.lr_scheduler_configs):
        drives_it = scheduler.optimizer is optimizer or scheduler.optimizer is getattr(optimizer, "optimizer", None)
        if drives_it and not (isinstance(scheduler, SWALR) and find_callback(trainer, _SWA)):
            raise second_scheduler_error(f"the scheduler {type(scheduler).__name__}", messages, SCHEDULER_FIX)


def hand_over_if_started(trainer: Trainer, controller: Controller, messages: Messages) -> None:
    refuse_other_schedulers(trainer, controller.optimizer, messages)
    has_started = any(config.scheduler.optimizer is controller.optimizer for config in trainer.lr_scheduler_configs)
    if has_started and controller.is_in_charge:
        controller.hand_over()
        messages.announce(
            f"StochasticWeightAveraging sets the learning rate from step {controller.step}. "
            "ScheduleCallback now only logs it."
        )


def is_resumed(trainer: Trainer, state: State) -> bool:
    return state.swa_has_started and find_callback(trainer, _SWA) is not None


def training_epochs(trainer: Trainer) -> int | None:
    """SWA raises `max_epochs` by an epoch that only refreshes batch norms. This is the count without it."""
    swa = find_callback(trainer, _SWA)
    return swa and swa.swa_end + 1  # type: ignore[no-any-return]
