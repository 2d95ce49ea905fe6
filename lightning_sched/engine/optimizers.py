"""What kind an optimizer is, how its steps are seen, and whether it would make the updates that its rate asks for."""

import inspect
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim import ASGD, Optimizer, Rprop

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.optim import keys
from lightning_sched.optim.groups.assignment import Member
from lightning_sched.optim.groups.frozen import FrozenParameters, takes_step_hooks
from lightning_sched.optim.optimizer import BurnOptimizer
from lightning_sched.plan.plan import Plan, peak_rates, sampled_rates
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.durations import UPDATES

_FINDS_ITS_OWN_STEP = re.compile(r"Prodigy|D_?Adapt")
_HAS_FIXED_GROUPS = re.compile(r"LBFGS|AdaBound")
_LOWEST_MULTIPLIER = 0.1
_NEED_WHOLE_TENSORS = ("Adafactor", "Lamb", "Muon")  # of other libraries. Ours refuse flat pieces by themselves
_KEEPS_SMALL_UPDATES = re.compile(r"kahan|stochastic|compensat|master", re.IGNORECASE)
_MOST_STUCK_WEIGHTS = 0.25
_SAMPLES_PER_TENSOR = 256

_WITHOUT_A_SCHEDULER = {
    "ScheduleCallback": "Delete the lines that construct and return it, and give the schedule to the callback",
    "Scheduler": "Remove it. To resume its run, construct Scheduler first, and then load the checkpoint",
    "attach": "Give the Trainer only the optimizer, as in optimizers=(optimizer, None)",
}


def takes_load_hooks(optimizer: Optimizer) -> bool:
    return "_optimizer_load_state_dict_pre_hooks" in getattr(optimizer, "__dict__", ())


def fires_step_hooks(optimizer: Optimizer) -> bool:
    """Whether `step` calls its hooks. Some wrappers accept hooks and never call them."""
    return takes_step_hooks(optimizer) and hasattr(type(optimizer).step, "hooked")


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The one that `ZeroRedundancyOptimizer` keeps for this rank, or else `optimizer`."""
    return getattr(optimizer, "optim", optimizer)


def unwrapped(optimizer: Optimizer) -> list[Optimizer]:
    """A framework's wrappers, which only show the groups of the optimizer inside them, and then that optimizer."""
    inner: Any = getattr(optimizer, "optimizer", None)
    has_its_own = "param_groups" in getattr(optimizer, "__dict__", ())
    holds_one = isinstance(inner, Optimizer) or integrations.is_sharding_wrapper(inner)
    is_wrapped = holds_one and inner.param_groups is optimizer.param_groups and not has_its_own
    return [optimizer, *unwrapped(inner)] if is_wrapped else [optimizer]


def with_frozen(optimizer: Any, members: Sequence[Member]) -> Any:
    """Let another library's optimizer, or the one that it wraps, take in the frozen `members` that we have left out."""
    inner: Any = [optimizer, *inner_optimizers(optimizer)][-1]
    holder = inner if inner.param_groups is optimizer.param_groups else optimizer
    # torch's `add_param_group` does not extend what a wrapper keeps for each parameter.
    is_reached = inner is optimizer or (holder is inner and _adds_groups(optimizer))
    can_grow = is_reached and not _is_named(inner, _HAS_FIXED_GROUPS)
    holder.frozen = FrozenParameters(members, refused_by=None if can_grow else type(optimizer).__name__)
    holder.frozen.watch(holder)
    return optimizer


def frozen_of(optimizer: Optimizer) -> FrozenParameters | None:
    """Our optimizers have them, and so do those of other classes whose groups we have made."""
    frozen = getattr(optimizer, "frozen", None)
    return frozen if isinstance(frozen, FrozenParameters) else None


def join_through_wrappers(stack: Sequence[Any]) -> None:
    """A wrapper that adds groups in its own way may keep state for them, so unfrozen parameters must go through it."""
    *wrappers, inner = stack
    own = list(filter(_adds_groups, wrappers))
    if own and (frozen := frozen_of(inner)):
        frozen.wrapper = weakref.ref(own[0])


def _adds_groups(wrapper: Any) -> bool:
    """Whether it has its own way of taking a new group."""
    plain = (None, Optimizer.add_param_group, BurnOptimizer.add_param_group)
    return getattr(type(wrapper), "add_param_group", None) not in plain


def loads_in_its_own_way(optimizer: Optimizer) -> bool:
    """Whether it is a wrapper whose saved state we cannot rearrange as it is loaded."""
    return not takes_load_hooks(optimizer) or optimizer is not local_optimizer(optimizer)


def constructor_settings(optimizer: Optimizer, group: Mapping[str, Any]) -> set[str]:
    """The keys of a group that its constructor takes. Others may be running state, such as a count of steps."""
    *wrappers, innermost = optimizer, *inner_optimizers(optimizer)
    arguments = inspect.signature(type(innermost)).parameters
    of_wrappers = {name for wrapper in wrappers for name in inspect.signature(type(wrapper)).parameters}
    takes_any = keys.RULE in group or any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return {key for key in group if takes_any or key in arguments or key in of_wrappers}


def type_name(optimizer: Optimizer) -> str:
    return type(local_optimizer(optimizer)).__name__


def live_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def parameter_ids(*optimizers: Optimizer) -> set[int]:
    return keys.ids_in(group for optimizer in optimizers for group in optimizer.param_groups)


def was_given_a_rate(optimizer: Optimizer) -> bool:
    """Whether its default rate is the user's, and not the very object that its constructor falls back on."""
    rate, stack = getattr(optimizer, "defaults", {}).get("lr"), (optimizer, *inner_optimizers(optimizer))
    arguments = (inspect.signature(type(each)).parameters.get("lr") for each in stack)
    return all(own is None or rate is not own.default for own in arguments)


def is_plain(optimizer: object) -> bool:
    """Whether it is known to step no other optimizer, whatever has been attached to it."""
    return type(optimizer).__module__.startswith(("torch.optim.", "lightning_sched."))


def inner_optimizers(optimizer: Any, names: Iterable[str] | None = None) -> list[Optimizer]:
    """The optimizers in a wrapper's attributes, or in lists and dicts there, outermost first.

    `names` limits the search to some of its own attributes.
    """
    if is_plain(optimizer):
        return []
    own = attributes_of(optimizer).values() if names is None else [getattr(optimizer, name, None) for name in names]
    found: list[Any] = []
    seen, pending = {id(optimizer)}, deque(own)
    while pending:
        value = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        elif _is_optimizer(value):
            found.append(value)
            pending += () if is_plain(value) else attributes_of(value).values()
    return found


def attributes_of(holder: object) -> dict[str, Any]:
    """Return the attributes to search. An optimizer's state and groups are too large, and its hooks lead anywhere."""
    slots = [name for cls in type(holder).__mro__ for name in getattr(cls, "__slots__", ())]
    attributes = {name: getattr(holder, name, None) for name in slots} | getattr(holder, "__dict__", {})
    return {
        name: value
        for name, value in attributes.items()
        if name not in ("state", "param_groups", "defaults") and not name.endswith("_hooks")
    }


def _is_optimizer(value: object) -> bool:
    """Recognise an optimizer by its members, since not every wrapper inherits from torch's class."""
    return hasattr(type(value), "step") and isinstance(getattr(value, "param_groups", None), list)


def check_optimizer(optimizer: Optimizer, messages: Messages, models_parameters: Sequence[Any]) -> None:
    """Refuse an optimizer that cannot follow a schedule. The `models_parameters` are those that its own stand for."""
    stepping = [optimizer, *inner_optimizers(optimizer)]
    if any(group.get("relative_step") and keys.RULE not in group for each in stepping for group in each.param_groups):
        raise ConfigError(
            "with relative_step=True, Adafactor computes its own rate and ignores the schedule; construct it with "
            "relative_step=False, warmup_init=False and any lr"
        )
    if not optimizer.param_groups or any(group.get("lr") is None for group in optimizer.param_groups):
        raise ConfigError("the optimizer must have a learning rate, lr, in each parameter group")
    for dtype in {group["lr"].dtype for group in optimizer.param_groups if isinstance(group["lr"], Tensor)}:
        if not dtype.is_floating_point or dtype.itemsize < 4:
            problem = f"the optimizer's lr is a tensor of {dtype}, which rounds the scheduled rates"
            raise ConfigError(f"{problem}; make it float32")
    for group in optimizer.param_groups:
        check_group_keys(group, optimizer)
    for name in {type(each).__name__ for each in stepping}.intersection(_NEED_WHOLE_TENSORS):
        own_shapes = [each.shape for group in optimizer.param_groups for each in group["params"]]
        if integrations.are_flat_pieces(models_parameters) or own_shapes != [each.shape for each in models_parameters]:
            raise ConfigError(f"{name} {integrations.FLAT_PIECES}")
    if any(isinstance(each, ASGD) for each in stepping):
        messages.warn("ASGD applies each rate one update late: update t gets the schedule's rate of step t - 1.")


def why_its_rate_is_fixed(optimizer: Optimizer) -> str | None:
    if any(isinstance(each, Rprop) for each in (optimizer, *inner_optimizers(optimizer))):
        return "Rprop reads its rate only at the first update, so that rate cannot change; keep it constant"
    return None


def check_group_keys(group: Mapping[str, Any], optimizer: Optimizer) -> None:
    value, is_the_optimizers = group.get("schedule"), "schedule" in getattr(optimizer, "defaults", ())
    could_be_one = callable(value) or isinstance(value, float | Mapping)
    if isinstance(value, LrSchedulerConfig) or (could_be_one and not is_the_optimizers):
        raise ConfigError(f"the key schedule has no effect in a parameter group; name it {keys.SCHEDULE}")


def second_scheduler_error(messages: Messages, name: str | None = None) -> ConfigError:
    mark = "its groups have the key initial_lr, which you can delete once that scheduler is done"
    scheduler = f"the scheduler {name}" if name else f"a scheduler ({mark})"
    return ConfigError(
        f"the optimizer has {scheduler}, which would write the rate as {messages.owner} does. "
        f"{_WITHOUT_A_SCHEDULER[messages.owner]}. To change over to it during the run, call release(), "
        "and only then construct it"
    )


def check_rates(optimizer: Optimizer, plan: Plan) -> Iterator[str]:
    """Warnings for a plan whose rates are too small for this optimizer."""
    stepping = [optimizer, *inner_optimizers(optimizer)]
    for each in stepping:
        if _is_named(each, _FINDS_ITS_OWN_STEP) and 0 < (peak := _peak_of(each, optimizer, plan)) < _LOWEST_MULTIPLIER:
            yield (
                f"{type(each).__name__} finds its own step size and multiplies it by the rate, so it expects a "
                f"schedule with a peak near 1. This one peaks at {peak:.3g}, and the weights will barely move."
            )
    yield from _check_adafactors_cap(optimizer, plan)
    halves = [[p for p in group["params"] if _is_16_bit(p)] for group in optimizer.param_groups]
    if any(halves) and not any(map(_keeps_small_updates, stepping)):
        yield from _check_rounding(halves, peak_rates(plan))


def _check_adafactors_cap(optimizer: Optimizer, plan: Plan) -> Iterator[str]:
    is_torchs = type(optimizer) is getattr(torch.optim, "Adafactor", None)  # which has no switch for it
    capped = [index for index, group in enumerate(optimizer.param_groups) if is_torchs or group.get("relative_step")]
    for position, rates in sampled_rates(plan) if capped else ():
        update, rate = position[UPDATES] + 1, max(rates[index] for index in capped)
        if rate > 1.01 * update**-0.5:
            yield (
                f"Adafactor caps its rate at 1 / sqrt(updates), so update {update} gets {update**-0.5:.3g} in the "
                f"place of {rate:.3g}. For the rate as it is, use AdafactorConfig with relative_step=False."
            )
            return


def _is_named(optimizer: Optimizer, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(cls.__name__) for cls in type(optimizer).__mro__)


def _peak_of(inner: Optimizer, optimizer: Optimizer, plan: Plan) -> float:
    """The highest rate of the groups that have parameters of `inner`."""
    own = parameter_ids(inner)
    pairs = zip(optimizer.param_groups, peak_rates(plan))
    return max((peak for group, peak in pairs if any(id(p) in own for p in group["params"])), default=0.0)


def _is_16_bit(tensor: Tensor) -> bool:
    is_trained = tensor.requires_grad and tensor.dtype.is_floating_point
    return is_trained and tensor.dtype.itemsize == 2 and not (tensor.is_meta or is_lazy(tensor))


def _keeps_small_updates(optimizer: Optimizer) -> bool:
    """Whether it steps float32 copies, or names compensation or stochastic rounding as one of its settings."""
    groups = optimizer.groups_with_flags() if isinstance(optimizer, BurnOptimizer) else optimizer.param_groups
    settings: list[Mapping[str, Any]] = [attributes_of(optimizer), *groups]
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
    weights = integrations.local_part(tensor)
    if type(weights) is not Tensor or not weights.numel():  # a quantized one has arithmetic of its own
        return 0.0
    sample = weights.flatten()[:: weights.numel() // _SAMPLES_PER_TENSOR | 1].abs()
    return ((sample.float() + rate).to(sample.dtype) == sample).float().mean().item()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_uncompiled(function: Callable[[], None]) -> None:
    """Call a function outside `torch.compile`, which would compile it again for each step.

    This is slow, so callers check `is_dynamo_compiling` first.
    """
    function()


class StepHooks:
    """Calls `on_begin` and `on_end` around the outermost of nested steps, such as a subclass or a wrapper makes."""

    def __init__(self, reached: Sequence[Optimizer], on_begin: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.depth = 0
        self.hooks = []
        self._on_begin, self._on_end = on_begin, on_end
        # A wrapper such as SAM steps only its inner optimizer. If it has several, the first stands for all.
        inner = [each for each in reached[1:] if fires_step_hooks(each)]
        for each in filter(takes_step_hooks, [reached[0], *inner[:1]]):
            self.hooks += [each.register_step_pre_hook(self.enter), each.register_step_post_hook(self.leave)]

    def enter(self, *_: Any) -> None:
        if is_dynamo_compiling():
            call_uncompiled(self.enter)
            return
        if self.depth == 0:
            self._on_begin()
        self.depth += 1

    def leave(self, *_: Any) -> None:
        if is_dynamo_compiling():
            call_uncompiled(self.leave)
            return
        self.depth -= 1
        if self.depth == 0:
            self._on_end()

    def reset(self) -> None:
        """Forget a step that raised an exception, and so never ended."""
        self.depth = 0
