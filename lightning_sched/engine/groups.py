"""An optimizer's parameter groups as they were constructed: their names, their settings and the ratios of their rates.

Groups can also join during the run, and an optimizer can serve several runs.
"""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, Messages, printable, within
from lightning_sched.config.readers import is_list, read_non_negative
from lightning_sched.engine.optimizers import (
    constructor_settings,
    frozen_of,
    is_plain,
    live_rates,
    parameter_ids,
    was_given_a_rate,
)
from lightning_sched.engine.wrappers import Wrapper
from lightning_sched.integrations import Group
from lightning_sched.optim import keys
from lightning_sched.optim.groups.unscheduled import watch
from lightning_sched.optim.state_matching import ANY_ADAM, has_torchs_scheduler, rule_of
from lightning_sched.plan.plan import GroupPlan, Plan, numbered, peak_rates
from lightning_sched.plan.state import OptimizerState
from lightning_sched.schedules.durations import UPDATES, Position

_MOST_IDLE_UPDATES = 32  # an optimizer that we do not know may accumulate for so long
GROUP_COLUMNS: Sequence[str] = ("group", "optimizer", "parameters", "follows", "first rate", "peak", "decay")


class Snapshot:
    """An optimizer's groups as they were constructed, before a checkpoint or a schedule wrote to them."""

    def __init__(self, optimizer: Optimizer, module: Module | None, holder: object = None) -> None:
        """`holder` is the sharding wrapper around the optimizer, if the adapter has taken that off."""
        self.optimizer, self.module, self.holder = optimizer, module, holder or optimizer
        self.wrapper = None if is_plain(optimizer) else Wrapper(optimizer)
        self.groups, self.rates = _constructed_groups(optimizer), _constructed_rates(optimizer)
        models_groups = integrations.with_the_models_parameters(self.holder, self.groups)
        self.names = parameter_names(module, models_groups)
        watch.scheduled[optimizer] = self.wrapper is not None
        if watch.waiting:
            watch.drop(models_groups)
        stack = [*self.sharing_its_groups[1:], optimizer]
        self.defaults = {key: value for each in stack for key, value in getattr(each, "defaults", {}).items()}
        self.default_rate = math.nan if self.defaults.get("lr") is None else float(self.defaults["lr"])
        # Some libraries' optimizers keep their own rate under the key with which a scheduler marks the groups.
        first_rates = _attachments[optimizer].rates if optimizer in _attachments else self.rates
        are_the_rates = all(group.get("initial_lr") == rate for group, rate in zip(self.groups, first_rates))
        self.has_own_mark = not is_plain(self.reached[-1]) and ("initial_lr" in self.defaults or are_the_rates)
        self.found_rate: float | None = None  # what a learning-rate finder has picked
        self.has_been_scheduled = optimizer in _attachments
        self.is_finetuned = False  # whether a finetuning callback adds groups
        self.follows_added_groups = False  # whether it sets their rates for each epoch, which become their ratios
        self.added_at_peaks: set[int] = set()  # the groups that one has added while it was shown the peaks
        self.run_optimizers: Sequence[Optimizer] = [optimizer]
        named = list(self._models_parameters().items())
        self._first_parameters, self._checks = {id(each) for _, each in named}, 0
        self._marks: dict[str, Any] = {}  # of parameters that it lacks. They change if another optimizer trains them
        self.idle_updates = 0  # in a row, in which nothing has trained
        self.frozen = {keys.readable_name(name) for name, each in named if not each.requires_grad}
        self.unfreezes_at_a_resume = True  # those, if the saved run had. An added group's are unfrozen in any case

    @property
    def reached(self) -> list[Optimizer]:
        """The optimizer, and those inside it that get its rates."""
        return [self.optimizer, *(self.wrapper.reached if self.wrapper else ())]

    @property
    def sharing_its_groups(self) -> list[Optimizer]:
        return [self.optimizer, *(self.wrapper.with_the_same_groups if self.wrapper else ())]

    @property
    def wraps_others(self) -> bool:
        return bool(self.wrapper and self.wrapper.all)

    @property
    def seems_loaded(self) -> bool:
        """Whether it has settings that nobody here has written. In a trained optimizer, those come from a load.

        A group inherits the very objects that are its optimizer's defaults, while a file gives equal ones.
        """
        defaults = [(key, value) for key, value in self.defaults.items() if isinstance(value, float | tuple | Tensor)]
        inherits = any(group.get(key) is value for group in self.groups for key, value in defaults)
        return not self.has_been_scheduled and not (inherits and self.default_rate in self.rates)

    @property
    def has_a_scheduler(self) -> bool:
        """Whether another one has marked the groups. Where that tells nothing, torch's also patch `step`."""
        is_marked = any("initial_lr" in group for group in self.optimizer.param_groups)
        is_patched = any(map(has_torchs_scheduler, self.reached))
        return is_marked and (is_patched or not self.has_own_mark)

    def forget_saved_scheduler(self) -> None:
        """Remove the mark that a scheduler has left in the loaded groups. That scheduler is not part of this run."""
        for group in () if self.has_own_mark else self.optimizer.param_groups:
            group.pop("initial_lr", None)

    def reconnect(self) -> None:
        """Call it after a load, which may have given a wrapper and the optimizers inside it different groups."""
        if self.wrapper:
            self.wrapper.reconnect()

    @property
    def top_rate(self) -> float:
        """The rate that has the ratio 1: a group that was constructed with it follows the schedule unscaled."""
        return max(self.deciding_rates, default=self.default_rate)

    @property
    def has_the_users_rate(self) -> bool:
        """Whether the `top_rate` is more than the optimizer's own default."""
        return self.top_rate > 0 and (self.top_rate != self.default_rate or was_given_a_rate(self.optimizer))

    @property
    def deciding_rates(self) -> list[float]:
        """The constructed rates that set the ratios. That of an empty group counts only if there is no other."""
        groups = [each for each in zip(self.groups, self.rates, self.names) if rate_sets_ratio(each[0])]
        return [rate for _, rate, names in groups if names] or [rate for _, rate, _ in groups]

    def _models_parameters(self) -> Mapping[str, Tensor]:
        """Those of the module, or else of the one that our optimizer was built from."""
        frozen = frozen_of(self.optimizer)
        model = frozen.model() if self.module is None and frozen and frozen.model else self.module
        return {} if model is None else dict(model.named_parameters())

    def check_parameters(self, messages: Messages) -> None:
        """Call it after an update. Look for a parameter of the module that has a gradient, and is in no optimizer."""
        idle_before, self.idle_updates = self.idle_updates, 0
        if not (named := self._models_parameters()):
            return
        self._checks += 1
        held = parameter_ids(*self.run_optimizers, *_attachments)
        if not (lost := [name for name, each in named.items() if id(each) not in held and each.grad is not None]):
            return
        if integrations.is_sharding_wrapper(self.holder) or integrations.steps_copies(self.optimizer):
            return
        known = set(map(id, named.values()))
        own = [each for group in self.optimizer.param_groups for each in group["params"]]
        outside = [each for each in own if id(each) not in known]
        new = [name for name in lost if id(named[name]) not in self._first_parameters]
        is_replaced = new and any(id(each) in self._first_parameters for each in outside)
        # One that was replaced before this snapshot shows only by having no gradient from the start.
        if is_replaced or (self._checks <= 2 and any(each.requires_grad and each.grad is None for each in outside)):
            raise ConfigError(
                f"{printable((new or lost)[-1])} would never train: the optimizer holds a tensor that the "
                "model no longer has. Replace or load parameters before the optimizer is built. If another "
                "optimizer trains it, schedule that one too"
            )
        unfrozen = [name for name in lost if keys.readable_name(name) in self.frozen and not self.is_finetuned]
        is_alone = known.isdisjoint(held - parameter_ids(self.optimizer))
        are_frozen = is_alone and not any(each.requires_grad or each.grad is not None for each in own)
        marks, self._marks = self._marks, {name: _mark(named[name]) for name in (lost if are_frozen else new)}
        unmoved = [name for name in self._marks if marks.get(name) == self._marks[name]]
        self.idle_updates = idle_before + 1 if are_frozen and unmoved == lost else 0
        if self.idle_updates == _MOST_IDLE_UPDATES:
            problem = f"nothing trains: the optimizer's parameters are all frozen, and it lacks {printable(lost[0])}"
            raise ConfigError(f"{problem}. Add adapters and other layers before the optimizer is built")
        if late := unfrozen or [name for name in unmoved if name in new]:
            news = "is unfrozen now" if unfrozen else "has joined the model"
            problem = f"{printable(late[0])} {news}, but you have given it to no optimizer that we know"
            messages.warn(f"{problem}. If nothing else trains it, call optimizer.add_param_group.", "unfrozen")

    def is_replaced_by(self, other: Optimizer) -> bool:
        """Whether that one has no scheduler, and trains a copy of the model or what has been added to it since."""
        held, named = parameter_ids(other), self._models_parameters().values()
        if "initial_lr" in other.param_groups[0] or held & parameter_ids(*_attachments):
            return False
        return _shapes(other) == _shapes(self.optimizer) or bool(held & set(map(id, named)) - self._first_parameters)

    @property
    def own_rate(self) -> float:
        """The rate that a schedule multiplies under `relative=True`."""
        return self.top_rate if self.found_rate is None else self.found_rate

    def take_in_live_scales(self) -> None:
        """Count each `lr_scale` that was set since then as constructed."""
        for group, live in zip(self.groups, self.optimizer.param_groups):
            if keys.LR_SCALE in live:
                group[keys.LR_SCALE] = live[keys.LR_SCALE]

    def take_as_constructed(self, plan: Plan) -> None:
        """Replace what a run with this plan has written into the groups by what that run had begun with."""
        self.rates = [plan.base_rate * (each.constructed_ratio or each.ratio) for each in plan.groups]
        for group, saved in zip(self.groups, plan.groups):
            group.update({key: saved.settings[key] for key in plan.scheduled_keys & saved.settings.keys()})
            if saved.constructed_ratio is not None:
                group[keys.LR_SCALE] = saved.constructed_ratio

    def plan_groups(self) -> list[GroupPlan]:
        top_rate, taken, plans = self.top_rate, dict[str, int](), []
        for group, names, rate in zip(self.groups, self.names, self.rates):
            is_a_peak = math.isnan(top_rate) and rate > 0 and rate_sets_ratio(group)  # the others have no rate
            ratio = rate / top_rate if top_rate > 0 else 1.0
            plans.append(_plan_group(group | {keys.PEAK: rate} if is_a_peak else group, names, ratio, taken))
        return plans

    def table_rows(self, plan: Plan, rates: Sequence[float], optimizer_index: int) -> Iterator[Sequence[str]]:
        """The `GROUP_COLUMNS` of each group."""
        groups = integrations.with_the_models_parameters(self.holder, self.optimizer.param_groups)
        tensors = [each for group in groups for each in group["params"] if not is_lazy(each)]
        name = type(self.optimizer).__name__
        shapes = dict(zip(map(id, tensors), integrations.whole_shapes(tensors, self.module)))
        for group, own, ratio, rate, peak in zip(groups, plan.groups, plan.ratios, rates, peak_rates(plan)):
            size = sum(math.prod(shapes[id(each)] or each.shape) for each in group["params"] if not is_lazy(each))
            kind = numbered(name.lower() if (rule := rule_of(group)) == ANY_ADAM else rule or name, optimizer_index)
            follows = ("own schedule" if own.schedule else "schedule") + ("" if ratio == 1 else f" x {ratio:.4g}")
            decay = float(group.get("weight_decay") or 0)
            yield own.name, kind, f"{size:,}", follows, f"{rate:.4g}", f"{peak:.4g}", f"{decay:g}"


def _mark(tensor: Tensor) -> tuple[int, float]:
    """A fused step, or a write through `.data`, leaves the version as it is."""
    if tensor.is_sparse:
        return tensor._version, 0.0
    first = integrations.local_part(tensor).detach().flatten()[:256]
    return tensor._version, first.abs().float().sum().item()


def _shapes(optimizer: Optimizer) -> list[Any]:
    return [is_lazy(each) or each.shape for group in optimizer.param_groups for each in group["params"]]


def rate_sets_ratio(group: Group) -> bool:
    """Whether the group's rate decides its ratio. It does not if the group has an `lr_scale`, a peak or a schedule."""
    return group.keys().isdisjoint((keys.LR_SCALE, keys.PEAK, keys.SCHEDULE))


def _plan_group(group: Group, names: Sequence[str], ratio: float, taken: dict[str, int]) -> GroupPlan:
    """Make the plan for one group. `ratio` is the ratio that the group's rate implies."""
    name = keys.unique_name(printable(str(group.get(keys.NAME, f"group{len(taken)}"))), taken)
    schedule = keys.schedule_of(group)
    with within(f"group {name}", keys.LR_SCALE):
        ratio = read_non_negative(group.get(keys.LR_SCALE, ratio if rate_sets_ratio(group) else 1.0))
    scheduled, peak = keys.hyperparameters_of(group), group.get(keys.PEAK)
    return GroupPlan(name, tuple(names), plain_settings(group), ratio, schedule, hyperparameters=scheduled, peak=peak)


def parameter_names(module: Module | None, groups: Sequence[Group]) -> list[tuple[str, ...]]:
    """The module's names, or without one those that the groups store. Other tensors are numbered in order."""
    if module is None:
        named = [pair for group in groups for pair in zip(keys.stored_names(group), group["params"])]
    else:
        named = list(module.named_parameters())
    names = {id(tensor): keys.readable_name(name) for name, tensor in named}
    known = len(names)
    return [tuple(names.setdefault(id(p), f"<tensor {len(names) - known}>") for p in each["params"]) for each in groups]


def plain_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in _settings_of(group).items()}


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "lr", *keys.IDENTITY)}


def _plain(value: Any) -> Any:
    """Convert a setting to built-in types. A value that cannot be converted is represented by its type."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, bool | None):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if is_list(value):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, str) else f"<{type(value).__name__}>"


class MainRate(NamedTuple):
    now: float
    peak: float  # from now on


def with_added_groups(
    plan: Plan, snapshot: Snapshot, position: Position, main: MainRate, saved: OptimizerState | None = None
) -> Plan:
    """Add the optimizer's groups that the plan lacks: as they were `saved`, or so that each peaks at its own rate."""
    groups = snapshot.optimizer.param_groups
    if len(groups) < len(plan.groups):
        raise ConfigError("a parameter group was removed from the optimizer mid-run; freeze its parameters instead")
    names = parameter_names(snapshot.module, groups)
    known = {group.parameters: group for group in saved.plan.groups if group.added} if saved else {}
    if missing := set().union(*known).difference(*names):
        raise ConfigError(
            f"the checkpoint's optimizer gained a group mid-run, with {min(missing)!r}, which this one lacks; add "
            "that group before the checkpoint is loaded"
        )
    for index in range(len(plan.groups), len(groups)):
        old = known.get(names[index])
        ratio = old.ratio if old else _ratio(index, snapshot, position[UPDATES], main)
        group = replace(_plan_group(groups[index], names[index], ratio, dict.fromkeys(plan.group_names, 1)), added=True)
        if old and saved:
            # What the group had inherited from the optimizer follows the defaults as they are now.
            defaults = plain_settings(snapshot.defaults)
            inherited = {key: defaults[key] for key in defaults if old.settings.get(key) == saved.defaults.get(key)}
            joined = frozen.as_joined if (frozen := frozen_of(snapshot.reached[-1])) else {}
            ruled = joined.get(tuple(old.settings.get(keys.UNFROZEN, ())), {})  # likewise what the rules set
            group = replace(group, settings={**old.settings, **inherited, **plain_settings(ruled)})
        plan = plan.with_group(index, group, position)
    return plan


def _ratio(index: int, snapshot: Snapshot, step: int, main: MainRate) -> float:
    group = snapshot.optimizer.param_groups[index]
    if not rate_sets_ratio(group):
        return 1.0
    rate, has_seen_peaks = float(group["lr"]), index in snapshot.added_at_peaks
    if snapshot.follows_added_groups and not has_seen_peaks and main.now > 0 and rate <= main.now:
        return rate / main.now
    # A finetuning callback's fraction may equal the default by chance. An inherited rate is that very object.
    is_a_fraction = snapshot.is_finetuned and rate < main.peak and group["lr"] is not snapshot.defaults.get("lr")
    if not is_a_fraction and _inherits_its_rate(group["lr"], snapshot):
        return 1.0
    if not main.peak > 0 or rate == main.now == 0:
        problem = f"a group was added at step {step}, while the rate is 0, so its ratio is unknown"
        raise ConfigError(f"{problem}; give the group an lr_scale key")
    return rate / main.peak


def _inherits_its_rate(rate: Any, snapshot: Snapshot) -> bool:
    """Whether a group has the optimizer's rate. A number that only equals its class's own default is the user's."""
    inner_defaults = [getattr(each, "defaults", {}).get("lr") for each in snapshot.reached[1:]]
    defaults = [snapshot.default_rate, snapshot.defaults.get("lr"), *inner_defaults]  # a tensor has changed since
    if not was_given_a_rate(snapshot.optimizer):
        return any(rate is default for default in defaults)
    return math.isnan(rate) or any(default is not None and float(default) == float(rate) for default in defaults)


def report_added_group(
    plan: Plan, index: int, live: Group, position: Position, plateau_scale: float, messages: Messages
) -> None:
    group, rates = plan.groups[index], plan.rates_at(position, plateau_scale)
    rate, peak = rates.groups[index], peak_rates(plan, position, plateau_scale)[index]
    follows = "its own schedule" if group.schedule else "the schedule"
    is_inherited = rate_sets_ratio(live) and group.ratio == 1 and float(live["lr"]) not in (rates.main, peak)
    why = ", since its rate is the optimizer's default" if is_inherited else ""
    rises = rate_sets_ratio(live) and not is_inherited and peak > rate
    hint = " For another ratio, give it an lr_scale in the place of an lr." if rises else ""
    messages.announce(
        f"Group {group.name} was added at step {position[UPDATES]}, and follows {follows} at a ratio of "
        f"{plan.ratios[index]:.4g}{why}. Its rate is {rate:.4g} now, and peaks at {peak:.4g}.{hint}"
    )


def late_parameters(plan: Plan, snapshot: Snapshot) -> dict[str, Tensor]:
    """The optimizer's parameters that the program does not train from its start."""
    return {
        name: tensor
        for group, live in zip(plan.groups, snapshot.optimizer.param_groups)
        for name, tensor in zip(group.parameters, live["params"])
        if group.added or (snapshot.unfreezes_at_a_resume and name in snapshot.frozen)
    }


def still_frozen(plan: Plan, snapshot: Snapshot, unfrozen: Sequence[str]) -> dict[str, Tensor]:
    """Those of them that a resume must unfreeze, since the saved run had."""
    late = late_parameters(plan, snapshot)
    return {name: late[name] for name in unfrozen if name in late and not late[name].requires_grad}


@dataclass
class Attachment:
    """One run's hooks on an optimizer, and what the optimizer was constructed with. It keeps no parameter alive.

    It outlives the run, so that a later one does not mistake scheduled values for the constructed ones.
    """

    settings: Sequence[Mapping[str, Any]] = ()  # for each group, as it was constructed
    rates: Sequence[float] = ()  # likewise
    last_rates: Sequence[float] = ()
    last_hyperparameters: Sequence[Mapping[str, Any]] = ()
    ratios: Sequence[float] = ()  # not the plan, whose schedules may be methods of the model
    hooks: list[Any] = field(default_factory=list)  # each has a method `remove`
    is_superseded: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"hooks": []}  # a copy of the optimizer has none of them

    def take(self, snapshot: Snapshot) -> None:
        """Replace the optimizer's earlier run, and restore the hyperparameters that it had scheduled."""
        optimizer, self.rates = snapshot.optimizer, snapshot.rates
        self.settings = list(map(_settings_of, snapshot.groups))
        earlier, _attachments[optimizer] = _attachments.get(optimizer), self
        self.note_rates(optimizer)
        if earlier and earlier is not self:
            earlier.is_superseded = True
            earlier.remove_hooks()
            earlier.undo_hyperparameters(optimizer.param_groups)

    def end(self, optimizer: Optimizer) -> None:
        self.note_rates(optimizer)
        self.remove_hooks()

    def note_rates(self, optimizer: Optimizer) -> None:
        self.last_rates = live_rates(optimizer)

    def undo_hyperparameters(self, groups: Sequence[dict[str, Any]]) -> None:
        """Restore the constructed hyperparameters. A value that the user has set since the last update stays."""
        for group, settings, last in zip(groups, self.settings, self.last_hyperparameters):
            group.update({key: settings[key] for key in last if key in settings and group.get(key) == last[key]})

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


_attachments: WeakKeyDictionary[Optimizer, Attachment] = WeakKeyDictionary()


def _constructed_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Copies of the groups, without an earlier run's scheduled hyperparameters and running state."""
    groups, earlier = [dict(group) for group in optimizer.param_groups], _attachments.get(optimizer)
    if earlier:
        earlier.undo_hyperparameters(groups)
        for group, settings in zip(groups, earlier.settings):
            running_state = set(getattr(optimizer, "defaults", ())) - constructor_settings(optimizer, group)
            group.update({key: settings[key] for key in running_state if key in settings})
    return groups


def _constructed_rates(optimizer: Optimizer) -> list[float]:
    """Return the groups' rates. A rate that an earlier run has written is replaced by the rate from before that run."""
    rates, earlier = live_rates(optimizer), _attachments.get(optimizer)
    if earlier is None:
        return rates
    before = list(earlier.rates)
    if len(earlier.ratios) > len(before):  # only a ratio is known of an added group
        unit = max(before) if max(before) > 0 else 1.0
        before = [ratio * unit for ratio in earlier.ratios]
    for index, (rate, left, first) in enumerate(zip(rates, earlier.last_rates, before)):
        if math.isclose(rate, left, rel_tol=1e-6):  # a float32 tensor rounds it
            rates[index] = first
    return rates
