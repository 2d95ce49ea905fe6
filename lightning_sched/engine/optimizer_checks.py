"""Optimizers, alone or inside a wrapper, that would not make the updates that their learning rate asks for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import ASGD, Optimizer, Rprop

from lightning_sched.config.errors import ConfigError
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizers import has_torch_scheduler, steps_flat_pieces
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.planner import peak_rates
from lightning_sched.engine.wrappers import attributes_of, inner_optimizers
from lightning_sched.optim import keys
from lightning_sched.schedules.base import LrSchedulerConfig

_FINDS_ITS_OWN_STEP = re.compile(r"Prodigy|D_?Adapt")
_LOWEST_MULTIPLIER = 0.1
_NEED_WHOLE_TENSORS = ("Adafactor", "Lamb", "Muon")  # of other libraries. Ours refuse flat pieces by themselves
_KEEPS_SMALL_UPDATES = re.compile(r"kahan|stochastic|compensat|master", re.IGNORECASE)
_MOST_STUCK_WEIGHTS = 0.25
_SAMPLES_PER_TENSOR = 256


def check_optimizer(optimizer: Optimizer, messages: Messages, scheduler_fix: str) -> None:
    """`scheduler_fix` tells the user how to take another scheduler off the optimizer."""
    stepping = [optimizer, *inner_optimizers(optimizer)]
    lacks_a_rate = not optimizer.param_groups or any(group.get("lr") is None for group in optimizer.param_groups)
    if any(group.get("relative_step") and keys.RULE not in group for each in stepping for group in each.param_groups):
        problem = (
            "with relative_step=True, Adafactor computes its own rate and ignores the schedule; construct it with "
            "relative_step=False, warmup_init=False and any lr"
        )
        if lacks_a_rate:
            raise ConfigError(problem)
        messages.warn(problem)
    if lacks_a_rate:
        raise ConfigError("the optimizer must have a learning rate, lr, in each parameter group")
    for dtype in {group["lr"].dtype for group in optimizer.param_groups if isinstance(group["lr"], Tensor)}:
        problem = f"the optimizer's lr is a tensor of {dtype}, which rounds the scheduled rates; make it float32"
        if not dtype.is_floating_point:
            raise ConfigError(problem)
        if dtype.itemsize < 4:
            messages.warn(problem)
    for group in optimizer.param_groups:
        check_group_keys(group, messages)
    if has_torch_scheduler(optimizer):
        raise second_scheduler_error("a scheduler (its groups have the key initial_lr)", messages, scheduler_fix)
    for name in {type(each).__name__ for each in stepping}.intersection(_NEED_WHOLE_TENSORS):
        if steps_flat_pieces(optimizer):
            messages.warn(
                f"{name} needs whole tensors, and FSDPStrategy or DeepSpeed has made flat pieces of them, so its "
                "updates will differ from those on one device. Shard with FSDP2 instead, or choose AdamW."
            )
    if any(isinstance(each, Rprop) for each in stepping):
        messages.warn("Rprop reads its rate only at the first update, so the rest of the schedule has no effect.")
    if any(isinstance(each, ASGD) for each in stepping):
        messages.warn("ASGD applies each rate one update late: update t gets the schedule's rate of step t - 1.")


def check_group_keys(group: Mapping[str, Any], messages: Messages) -> None:
    if isinstance(group.get("schedule"), LrSchedulerConfig):
        messages.warn(f"The key schedule has no effect in a parameter group. Name it {keys.SCHEDULE}.")


def second_scheduler_error(scheduler: str, messages: Messages, fix: str) -> ConfigError:
    return ConfigError(f"the optimizer has {scheduler}, which would write the rate as {messages.owner} does. {fix}")


def check_rates(optimizer: Optimizer, plan: Plan) -> Iterator[str]:
    """Warnings for a plan whose rates are too small for this optimizer."""
    stepping = [optimizer, *inner_optimizers(optimizer)]
    for each in filter(_finds_its_own_step, stepping):
        if 0 < (peak := _peak_of(each, optimizer, plan)) < _LOWEST_MULTIPLIER:
            yield (
                f"{type(each).__name__} finds its own step size and multiplies it by the rate, so it expects a "
                f"schedule with a peak near 1. This one peaks at {peak:.3g}, and the weights will barely move."
            )
    halves = [[p for p in group["params"] if _is_16_bit(p)] for group in optimizer.param_groups]
    if any(halves) and not any(map(_keeps_small_updates, stepping)):
        yield from _check_rounding(halves, peak_rates(plan))


def _finds_its_own_step(optimizer: Optimizer) -> bool:
    return any(_FINDS_ITS_OWN_STEP.search(cls.__name__) for cls in type(optimizer).__mro__)


def _peak_of(inner: Optimizer, optimizer: Optimizer, plan: Plan) -> float:
    """The highest rate of the groups that have parameters of `inner`."""
    own = {id(p) for group in inner.param_groups for p in group["params"]}
    pairs = zip(optimizer.param_groups, peak_rates(plan))
    return max((peak for group, peak in pairs if any(id(p) in own for p in group["params"])), default=0.0)


def _is_16_bit(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_floating_point() and tensor.element_size() == 2 and not tensor.is_meta


def _keeps_small_updates(optimizer: Optimizer) -> bool:
    """Whether it steps float32 copies, or names compensation or stochastic rounding as one of its settings."""
    settings: list[Mapping[str, Any]] = [attributes_of(optimizer), *optimizer.param_groups]
    names = [type(optimizer).__name__, *(key for each in settings for key, value in each.items() if value is not False)]
    steps_copies = not any(_is_16_bit(p) for group in optimizer.param_groups for p in group["params"])
    return steps_copies or any(_KEEPS_SMALL_UPDATES.search(name) for name in names)


def _check_rounding(groups: Sequence[Sequence[Tensor]], peaks: Sequence[float]) -> Iterator[str]:
    """Warn if an update as large as the peak rate rounds away. Adam's are about that large, and most others smaller."""
    sized = [(tensor, peak) for tensors, peak in zip(groups, peaks) if peak > 0 for tensor in tensors]
    total = sum(tensor.numel() for tensor, _ in sized)
    stuck = sum(tensor.numel() * _share_stuck(tensor, peak) for tensor, peak in sized)
    if stuck > _MOST_STUCK_WEIGHTS * total:
        dtype = str(sized[0][0].dtype).removeprefix("torch.")
        yield (
            f"Even at the peak rate, {max(peak for _, peak in sized):.3g}, updates of that size round away for "
            f"{stuck / total:.0%} of the {dtype} weights, which will never move. Keep the weights in float32, with "
            "mixed precision, or use an optimizer that keeps small updates, as ours do with compensated=True."
        )


def _share_stuck(tensor: Tensor, rate: float) -> float:
    weights = getattr(tensor, "_local_tensor", tensor).detach()  # of a sharded tensor, this rank's part
    if type(weights) is not Tensor or not weights.numel():  # a quantized one has arithmetic of its own
        return 0.0
    sample = weights.flatten()[:: weights.numel() // _SAMPLES_PER_TENSOR | 1].abs()
    return ((sample.float() + rate).to(sample.dtype) == sample).float().mean().item()
