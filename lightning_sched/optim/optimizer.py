"""`OptimizerConfig.init`: from a config, parameters and rules to one torch optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.base import allow_in_checkpoints
from lightning_sched.config.errors import ConfigError, within
from lightning_sched.config.readers import read_non_negative
from lightning_sched.optim import keys
from lightning_sched.optim.groups.assignment import make_groups, members_of
from lightning_sched.optim.groups.frozen import FrozenParameters
from lightning_sched.optim.groups.rules import Groups, read_groups
from lightning_sched.optim.groups.unscheduled import watch
from lightning_sched.optim.rules import RULES
from lightning_sched.optim.state_matching import match_state
from lightning_sched.optim.step.batching import CheckedGroup, increment_versions
from lightning_sched.optim.step.half import HALF
from lightning_sched.optim.step.rule import Scalar
from lightning_sched.optim.step.shards import is_sharded
from lightning_sched.optim.step.update import update

if TYPE_CHECKING:
    from lightning_sched.optim.configs import OptimizerConfig
    from lightning_sched.optim.groups.assignment import Parameters

allow_in_checkpoints()

_FLAGS = (keys.COMPENSATED, keys.COMPILED)


def build_optimizer(
    config: OptimizerConfig, source: Parameters, lr: float | Tensor | None, groups: Groups, module: Module | None = None
) -> Optimizer:
    """`module` holds the parameters, if `source` is not that module itself."""
    with within("lr"):
        rate = math.nan if lr is None else lr if isinstance(lr, Tensor) else read_non_negative(lr)
    rules = read_groups(groups)
    if isinstance(source, Tensor):
        raise ConfigError("expected a module or a list of parameters, got one tensor")
    given: Any = source if hasattr(source, "named_parameters") else list(source)
    model = given if module is None else module

    if isinstance(given, list) and given and isinstance(given[0], dict):
        if rules:
            raise ConfigError("cannot regroup dicts of parameters; pass the module", "groups")
        if lr is None and len({"lr" in group for group in given}) > 1:
            raise ConfigError("only some groups have a rate, so their ratio is unknown; give lr for the rest", "lr")
        members, torch_groups = [], [dict(group) for group in given]
    else:
        members = members_of(given, module)
        torch_groups = make_groups(members, rules, config, model)
        watch.add(torch_groups)

    if not config._takes_groups:
        if rules or len(torch_groups) > 1:
            raise ConfigError("lbfgs takes all parameters at once, so it cannot have groups", "groups")
        lbfgs = LBFGS(torch_groups, rate, config._settings())
        lbfgs.frozen = FrozenParameters(members, refused_by="LBFGS", model=model)
        return lbfgs
    optimizer = BurnOptimizer(torch_groups, {"lr": rate, **config._group_keys()})
    optimizer.frozen = FrozenParameters(members, config, model=model)
    optimizer.frozen.watch(optimizer)
    return optimizer


def rate_of(group: Mapping[str, Any]) -> Scalar:
    """Return the group's rate. NaN marks a rate that nothing has set, since it survives any arithmetic."""
    if isinstance(group["lr"], Tensor) and not group["lr"].is_cpu:  # reading it would wait for the device
        return group["lr"]
    rate = float(group["lr"])
    if math.isnan(rate):
        raise ConfigError(
            "the optimizer has no rate yet; add a ScheduleCallback to the Trainer, use a Scheduler, or pass lr= to "
            "init (which is not enough for a group with schedules of its own)"
        )
    return rate


class BurnOptimizer(Optimizer):
    """Updates each parameter group by the rule that the group names."""

    frozen = FrozenParameters()
    _has_updated = False
    _added: Sequence[Mapping[int, torch.Size]] = ()  # the shapes of each group's parameters as it was given them, by id
    # By a group's name. A resume takes these from the program, and a distributed one asks for every key of a group.
    _flags: Mapping[str | None, Mapping[str, bool]] = {}

    def __init__(self, groups: list[dict[str, Any]], defaults: dict[str, Any]) -> None:
        super().__init__(groups, defaults)
        self.register_load_state_dict_pre_hook(_match_loaded_state)
        self._refuse_flat_pieces()

    def __setstate__(self, state: dict[str, Any]) -> None:
        for param, own in state["state"].items():
            for name in [name for name in own or () if isinstance(own[name], _Uncast)]:
                own[name] = own[name].beside(param)
        super().__setstate__(state)
        if "frozen" in state:  # a copy, and not a load
            self.frozen.watch(self)
        if _match_loaded_state not in self._optimizer_load_state_dict_pre_hooks.values():  # pickling drops hooks
            self.register_load_state_dict_pre_hook(_match_loaded_state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_flags": self._flags, "frozen": self.frozen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(_carry_moments):  # last, so that no other hook sees it
            super().load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for part in self.frozen.under_their_rules(param_group):
            self._add(part)

    def _add(self, param_group: dict[str, Any]) -> None:
        if keys.SCHEDULE in param_group:
            param_group["lr"] = math.nan
        elif keys.HYPERPARAMETERS in param_group and "lr" not in param_group:  # it cannot do without a scheduler either
            param_group |= {"lr": math.nan, keys.LR_SCALE: param_group.get(keys.LR_SCALE, 1.0)}
        elif keys.LR_SCALE in param_group:
            param_group.setdefault("lr", self.defaults["lr"] * param_group[keys.LR_SCALE])
        given = set(param_group)
        is_of_another_rule = param_group.get(keys.RULE, self.defaults[keys.RULE]) != self.defaults[keys.RULE]
        super().add_param_group(param_group)
        for key in self.defaults.keys() - given - {"lr"} if is_of_another_rule else ():
            del param_group[key]
        flags = {key: param_group.pop(key) for key in _FLAGS if key in param_group}
        if keys.NAME not in param_group and any(flags[key] != self.defaults[key] for key in flags):
            param_group[keys.NAME] = f"group{len(self.param_groups) - 1}"
        self._flags = {**self._flags, param_group.get(keys.NAME): flags}
        if param_group.get("differentiable"):
            raise ConfigError(
                "our optimizers cannot differentiate through a step; remove it, or use torch's", "differentiable"
            )
        self._has_updated = False  # so the next update looks for flat pieces again
        if not integrations.are_flat_pieces(param_group["params"]):
            RULES[param_group[keys.RULE]].check_group(param_group)
        shapes = {id(each): each.shape for each in param_group["params"]}
        self._added = [*self._added[: len(self.param_groups) - 1], shapes]

    def groups_with_flags(self) -> list[dict[str, Any]]:
        return [{**self._flags.get(group.get(keys.NAME), {}), **group} for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """A distributed checkpoint calls it after its dummy step, and then loads only the state that exists."""
        super().zero_grad(set_to_none)
        if self.frozen.lacks_a_template:
            self.frozen.lacks_a_template = False
            self.frozen.join(self, self.frozen.unfrozen)
            for group in (each for each in self.groups_with_flags() if each.get(keys.UNFROZEN)):
                checked = CheckedGroup(RULES[group[keys.RULE]], group, self.state, {}, {})
                for param in (each for each in group["params"] if each not in self.state):
                    checked.prepare_state(param)

    # In a step that the user compiles, each new rate would compile this again.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _update(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise ConfigError(
                "a CUDA graph would freeze this optimizer's count of updates and its settings; call step() outside "
                "the graph, or use a torch optimizer with capturable=True and a tensor as lr"
            )
        if self._check_replaced_parameters():
            return
        if not self._has_updated:  # the model may have been sharded after the optimizer was built
            self._refuse_flat_pieces()
            self._has_updated = True
        groups = self.groups_with_flags()
        rules, rates = [RULES[group[keys.RULE]] for group in groups], list(map(rate_of, groups))
        by_id, memos = dict(zip(map(id, self.state), self.state.values())), self.__dict__.setdefault("_memos", {})
        checked = [
            CheckedGroup(rule, group, self.state, by_id, memos.setdefault(index, {}))
            for index, (rule, group) in enumerate(zip(rules, groups))
        ]
        # In manual optimization the step runs within the Trainer's autocast.
        with torch._C._DisableAutocast():
            for rule, group, lr, tensors in zip(rules, groups, rates, checked):
                increment_versions(tensors.params)  # the fused kernels do not
                for batch in tensors.count_and_sort():
                    update(rule, batch, group, lr)

    def _refuse_flat_pieces(self) -> None:
        if integrations.are_flat_pieces([each for group in self.param_groups for each in group["params"]]):
            for group in filter(_needs_whole_tensors, self.param_groups):
                raise _flat_pieces_error(group)

    def _check_replaced_parameters(self) -> bool:
        """A sharding wrapper puts copies in their place. Return whether this is its trial step, without a rate."""
        is_a_trial = False
        for group, added in zip(self.param_groups, self._added):
            params = group["params"]
            if not params or not added or id(params[0]) in added:
                continue
            if not integrations.steps_copies(self):  # the whole model has been replaced, so let go of the old one
                self.frozen = FrozenParameters()
            if _needs_whole_tensors(group) and [each.shape for each in params] != list(added.values()):
                raise _flat_pieces_error(group)
            has_no_rate = isinstance(group["lr"], float) and math.isnan(group["lr"])
            is_a_trial |= has_no_rate and not any(each.grad is not None and each.grad.any() for each in params)
        return is_a_trial


def _needs_whole_tensors(group: Mapping[str, Any]) -> bool:
    return group.get("clip_norm") is not None or not RULES[group[keys.RULE]].is_elementwise


def _flat_pieces_error(group: Mapping[str, Any]) -> ConfigError:
    if RULES[group[keys.RULE]].is_elementwise:
        what, other = "clipping by each tensor's norm", "clipping by value, or by the norm of all gradients together"
    else:
        what, other = group[keys.RULE], "an elementwise optimizer, such as AdamWConfig"
    return ConfigError(f"{what} {integrations.FLAT_PIECES}, or choose {other}")


class LBFGS(torch.optim.LBFGS):
    """torch's LBFGS. It is a subclass because Lightning recognises that optimizer by its type."""

    frozen = FrozenParameters()

    def __init__(self, groups: list[dict[str, Any]], lr: float | Tensor, settings: dict[str, Any]) -> None:
        super().__init__([{"lr": lr} | group for group in groups], **settings)
        self.defaults["lr"] = lr  # set afterwards, since the constructor refuses NaN

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        rate_of(self.param_groups[0])
        self.frozen.join(self, self.frozen.unfrozen)
        params = self.param_groups[0]["params"]
        if integrations.is_flattened(params) or any(is_sharded(each) or not each.is_contiguous() for each in params):
            raise ConfigError("lbfgs joins all tensors into one vector, so they cannot be sharded or channels-last")
        return super().step(closure)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Uncast:
    """Carries a moment past torch's `load_state_dict`, which would round it to a 16-bit parameter's dtype.

    That method ends in `__setstate__`, where the moment is taken out again.
    """

    moment: Tensor

    def beside(self, param: Tensor) -> Tensor:
        keeps_its_dtype = param.dtype in HALF or param.is_complex()
        return self.moment.to(param.device, self.moment.dtype if keeps_its_dtype else param.dtype)


def _match_loaded_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    for group in optimizer.param_groups:  # a finetuning callback may have put those of torch's optimizer in their place
        if keys.RULE not in group:
            group |= {key: optimizer.defaults[key] for key in optimizer.defaults.keys() - {*group, *_FLAGS}}
    cast(BurnOptimizer, optimizer).frozen.join_as_saved(optimizer, state_dict["param_groups"])
    return match_state(state_dict, optimizer.param_groups, live_wins_if_regrouped=True)


def _carry_moments(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    def carried(name: str, value: Any) -> Any:
        return _Uncast(value) if isinstance(value, Tensor) and name != "step" else value

    held = {index for group in state_dict["param_groups"] for index in group["params"]}
    state = {
        index: {name: carried(name, value) for name, value in own.items()} if index in held and own else own
        for index, own in state_dict["state"].items()
    }
    return state_dict | {"state": state}
