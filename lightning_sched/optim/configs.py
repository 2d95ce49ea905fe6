"""Burn's optimizers as configs, with Burn's field names and defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from lightning_sched.config.base import NOT_IN_BURN, Config, is_ours
from lightning_sched.config.errors import ConfigError, shown
from lightning_sched.config.readers import BelowOne, Count, Negative, NonNegative, Positive, PositiveCount
from lightning_sched.optim import keys
from lightning_sched.optim.parts import (
    MUON_MOMENTUM,
    ClippingLike,
    MomentumConfig,
    MomentumLike,
    MuonMomentumLike,
    WeightDecayConfig,
    WeightDecayLike,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer
    from typing_extensions import Self

    from lightning_sched.optim.groups.assignment import Parameters
    from lightning_sched.optim.groups.rules import Groups


# Our config for each of torch's optimizers, with the fields that give torch's defaults.
_LIKE_TORCHS = {
    "SGD": "SgdConfig(momentum=...), where a bare number has no dampening",
    "Adagrad": "AdaGradConfig(epsilon=1e-10)",
    "RMSprop": "RmsPropConfig(momentum=0, epsilon=1e-8)",
    "Adam": "AdamConfig(epsilon=1e-8)",
    "AdamW": "AdamWConfig(epsilon=1e-8, weight_decay=0.01)",
    "Muon": 'MuonConfig(weight_decay=0.1, ns_dtype="bfloat16")',
    "LBFGS": "LBFGSConfig()",
}


def _in_place_of(target: str) -> str:
    name = target.rpartition(".")[2]
    if target.startswith("torch.optim.") and name in _LIKE_TORCHS:
        ours = f"lightning_sched.{_LIKE_TORCHS[name]}"
        return f"name {ours} instead, or write type: {name.lower()}. Without those fields it has Burn's defaults"
    return "instantiate it first, or write its key type; docs/optimizers.md lists ours"


class OptimizerConfig(Config, family="optimizer", union=True):
    """The base class of all optimizer configs. As in Burn, the rate is not a setting: it belongs to the schedule.

    Fields are given by keyword. In the formulas, `w` is a weight, `g` its gradient, and `n` the number of updates
    including this one. Averages start at 0.

    Example:
        >>> OptimizerConfig.parse({"type": "adamw", "weight_decay": 0.1}) == AdamWConfig(weight_decay=0.1)
        True
    """

    _takes_groups: ClassVar[bool] = True

    def init(
        self, module_or_parameters: Parameters, lr: float | Tensor | None = None, groups: Groups = ()
    ) -> Optimizer:
        """Build a torch optimizer.

        Args:
            module_or_parameters: A module, its parameters with or without names, or torch's list of group dicts.
            lr: A fixed rate. Leave it out if a `ScheduleCallback` or a `Scheduler` sets the rate.
            groups: Rules that give some parameters other settings: `ParamGroup`s, `LayerDecay`s, or the presets
                `"no_decay"` and `"muon"`.

        Example:
            >>> import torch
            >>> optimizer = AdamWConfig().init(torch.nn.Linear(2, 2), groups="no_decay")
            >>> [group["name"] for group in optimizer.param_groups]
            ['default', 'no_decay']
        """
        from lightning_sched.optim.optimizer import build_optimizer  # which imports torch

        return build_optimizer(self, module_or_parameters, lr, groups)

    @classmethod
    def _untagged_variant(cls, data: Mapping[Any, Any]) -> type[Self]:
        if target := data.get("_target_") or data.get("class_path"):
            raise ConfigError(f"{shown(target)} is not one of our optimizer configs; {_in_place_of(str(target))}")
        return super()._untagged_variant(data)

    def _settings(self) -> dict[str, Any]:
        """The keys of a parameter group, named as in torch so that its checkpoints and tools fit."""
        raise NotImplementedError

    def _group_keys(self) -> dict[str, Any]:
        """The settings, and the rule. A user's subclass has that of the config that it inherits from."""
        ours = next(cls for cls in type(self).__mro__ if is_ours(cls) and issubclass(cls, OptimizerConfig))
        return {keys.RULE: ours._tag, **self._settings()}


@dataclass(frozen=True, kw_only=True)
class _RuleConfig(OptimizerConfig, union=True):
    """An optimizer whose update rule is in `optim/rules`."""

    compensated: bool = field(default=True, metadata=NOT_IN_BURN)
    compiled: bool | None = field(default=None, metadata=NOT_IN_BURN)

    def _group_keys(self) -> dict[str, Any]:
        return super()._group_keys() | {keys.COMPENSATED: self.compensated, keys.COMPILED: self.compiled}


def _shared(decay: WeightDecayLike, clipping: ClippingLike = None) -> dict[str, Any]:
    return {
        "weight_decay": 0.0 if decay is None else WeightDecayConfig._read(decay).penalty,
        "clip_value": clipping.value if clipping else None,
        "clip_norm": clipping.norm if clipping else None,
    }


def _momentum(momentum: MomentumLike) -> dict[str, Any]:
    settings: dict[str, Any] = MomentumConfig._read(momentum or 0.0)._body(burn=False)
    return settings


@dataclass(frozen=True, kw_only=True)
class AdaGradConfig(_RuleConfig, tag="adagrad"):
    """AdaGrad divides the gradient by the root of its summed squares.

    One update is::

        sum += g ** 2
        w -= lr / (1 + (n - 1) * lr_decay) * g / (sqrt(sum) + epsilon)

    Args:
        weight_decay: L2 decay: this times `w` is added to `g`.
        grad_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        lr_decay: Slows the updates down over time, on top of the schedule.
        epsilon: Keeps the division finite. torch's default is 1e-10.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> AdaGradConfig().init([weight], lr=0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    weight_decay: WeightDecayLike = None
    grad_clipping: ClippingLike = None
    lr_decay: NonNegative = 0.0
    epsilon: NonNegative = 1e-5

    def _settings(self) -> dict[str, Any]:
        return {"lr_decay": self.lr_decay, "eps": self.epsilon} | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class RmsPropConfig(_RuleConfig, tag="rmsprop"):
    """RmsProp divides the gradient by the root of a moving average of its squares.

    One update is::

        v = alpha * v + (1 - alpha) * g ** 2
        buffer = momentum * buffer + g / (sqrt(v) + epsilon)
        w -= lr * buffer

    Args:
        weight_decay: L2 decay: this times `w` is added to `g`.
        grad_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        alpha: The decay of the moving average.
        momentum: The decay of the buffer. torch's default is 0.
        epsilon: Keeps the division finite. torch's default is 1e-8.
        centered: Subtract the square of the average gradient from `v`.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> RmsPropConfig().init([weight], lr=0.01).step()
        >>> weight.data
        tensor([0.9000])
    """

    weight_decay: WeightDecayLike = None
    grad_clipping: ClippingLike = None
    alpha: BelowOne = 0.99
    momentum: BelowOne = 0.9
    epsilon: NonNegative = 1e-5
    centered: bool = False

    def _settings(self) -> dict[str, Any]:
        own = {"alpha": self.alpha, "momentum": self.momentum, "eps": self.epsilon, "centered": self.centered}
        return own | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class SgdConfig(_RuleConfig):
    """Gradient descent, with optional momentum.

    One update is::

        w -= lr * g        # without momentum
        w -= lr * buffer   # with it: see MomentumConfig

    Args:
        weight_decay: L2 decay: this times `w` is added to `g`.
        momentum: A `MomentumConfig`, or a number for momentum without dampening.
        gradient_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> SgdConfig(momentum=0.9).init([weight], lr=0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    weight_decay: WeightDecayLike = None
    momentum: MomentumLike = None
    gradient_clipping: ClippingLike = None

    def _settings(self) -> dict[str, Any]:
        return _momentum(self.momentum) | _shared(self.weight_decay, self.gradient_clipping)


@dataclass(frozen=True, kw_only=True)
class AdamConfig(_RuleConfig):
    """Adam, with L2 weight decay.

    One update is::

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g ** 2
        u = m / (1 - beta_1 ** n) / (sqrt(v / (1 - beta_2 ** n)) + epsilon)
        w -= lr * u

    Args:
        weight_decay: L2 decay: this times `w` is added to `g`.
        grad_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        beta_1: The decay of the average gradient.
        beta_2: The decay of the average squared gradient.
        epsilon: Keeps the division finite. torch's default is 1e-8.
        amsgrad: Divide by the largest `v` so far.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> AdamConfig().init([weight], lr=0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    weight_decay: WeightDecayLike = None
    grad_clipping: ClippingLike = None
    beta_1: BelowOne = 0.9
    beta_2: BelowOne = 0.999
    epsilon: NonNegative = 1e-5
    amsgrad: bool = False

    def _settings(self) -> dict[str, Any]:
        own = {"betas": (self.beta_1, self.beta_2), "eps": self.epsilon, "amsgrad": self.amsgrad}
        return own | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class AdamWConfig(_RuleConfig, tag="adamw"):
    """Adam, with decoupled weight decay.

    One update is::

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g ** 2
        u = m / (1 - beta_1 ** n) / (sqrt(v / (1 - beta_2 ** n)) + epsilon)
        w -= lr * (u + weight_decay * w)

    Args:
        grad_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        beta_1: The decay of the average gradient.
        beta_2: The decay of the average squared gradient.
        epsilon: Keeps the division finite. torch's default is 1e-8.
        weight_decay: Decoupled decay. torch's default is 1e-2.
        cautious_weight_decay: Decay only the weights that have the same sign as their `m`.
        amsgrad: Divide by the largest `v` so far.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> AdamWConfig(weight_decay=0.1).init([weight], lr=0.1).step()
        >>> weight.data
        tensor([0.8900])
    """

    grad_clipping: ClippingLike = None
    beta_1: BelowOne = 0.9
    beta_2: BelowOne = 0.999
    epsilon: NonNegative = 1e-5
    weight_decay: NonNegative = 1e-4
    cautious_weight_decay: bool = False
    amsgrad: bool = False

    def _settings(self) -> dict[str, Any]:
        return {
            "betas": (self.beta_1, self.beta_2),
            "eps": self.epsilon,
            "amsgrad": self.amsgrad,
            "cautious_weight_decay": self.cautious_weight_decay,
        } | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class AdanConfig(_RuleConfig):
    """Adan (adaptive Nesterov momentum) also averages `d`, the change of the gradient since the last update.

    One update is as follows, with each average corrected for its bias as in Adam::

        m = beta_1 * m + (1 - beta_1) * g
        c = beta_2 * c + (1 - beta_2) * d
        v = beta_3 * v + (1 - beta_3) * (g + beta_2 * d) ** 2
        w = (w - lr * (m + beta_2 * c) / (sqrt(v) + epsilon)) / (1 + lr * weight_decay)

    Args:
        grad_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        beta_1: The decay of the average gradient.
        beta_2: The decay of the average change.
        beta_3: The decay of the average square.
        epsilon: Keeps the division finite.
        weight_decay: Decoupled decay.
        no_prox: Decay as AdamW does, in the place of the last division.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> AdanConfig().init([weight], lr=0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    grad_clipping: ClippingLike = None
    beta_1: BelowOne = 0.98
    beta_2: BelowOne = 0.92
    beta_3: BelowOne = 0.99
    epsilon: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    no_prox: bool = False

    def _settings(self) -> dict[str, Any]:
        own = {"betas": (self.beta_1, self.beta_2, self.beta_3), "eps": self.epsilon, "no_prox": self.no_prox}
        return own | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class MuonConfig(_RuleConfig):
    """Muon makes the momentum nearly orthogonal, by a Newton-Schulz iteration. It takes matrices only.

    One update is::

        w = (1 - lr * weight_decay) * w - lr * adjustment * orthogonalize(momentum of g)

    Args:
        weight_decay: Decoupled decay. torch's default is 0.1.
        momentum: A `MomentumConfig` or a number. By default 0.95, with Nesterov and without dampening.
        ns_coefficients: The three coefficients of the iteration.
        epsilon: The least norm that the momentum is divided by before the iteration.
        ns_steps: The number of iterations.
        adjust_lr_fn: The adjustment. `"Original"` is `sqrt(max(1, rows / columns))`. `"MatchRmsAdamW"` is
            `0.2 * sqrt(max(rows, columns))`, with which Muon can share a rate with AdamW.
        ns_dtype: The precision of the iteration, `"float32"` or `"bfloat16"`. torch uses bfloat16.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        >>> optimizer = AdamWConfig().init(model, groups="muon")  # the hidden matrices get a MuonConfig
        >>> [group["name"] for group in optimizer.param_groups]
        ['muon', 'default']
    """

    weight_decay: WeightDecayLike = None
    momentum: MuonMomentumLike = MUON_MOMENTUM
    ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315)
    epsilon: NonNegative = 1e-7
    ns_steps: Count = 5
    adjust_lr_fn: Literal["Original", "MatchRmsAdamW"] = "Original"
    ns_dtype: Literal["float32", "bfloat16"] = field(default="float32", metadata=NOT_IN_BURN)

    def validate(self) -> None:
        if len(self.ns_coefficients) != 3:
            raise ConfigError(f"needs three numbers, got {len(self.ns_coefficients)}", "ns_coefficients")

    def _settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("ns_coefficients", "ns_steps", "adjust_lr_fn", "ns_dtype")}
        return own | {"eps": self.epsilon} | _momentum(self.momentum) | _shared(self.weight_decay)


@dataclass(frozen=True, kw_only=True)
class LionConfig(_RuleConfig):
    """Lion moves each weight by the rate, along the sign of its momentum.

    One update is::

        w -= lr * (sign(beta_1 * m + (1 - beta_1) * g) + weight_decay * w)
        m = beta_2 * m + (1 - beta_2) * g

    Args:
        grad_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        beta_1: The weight of the momentum in the update's direction.
        beta_2: The decay of the momentum.
        weight_decay: Decoupled decay.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> LionConfig().init([weight], lr=0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    grad_clipping: ClippingLike = None
    beta_1: BelowOne = 0.9
    beta_2: BelowOne = 0.99
    weight_decay: NonNegative = 0.0

    def _settings(self) -> dict[str, Any]:
        return {"betas": (self.beta_1, self.beta_2)} | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class LambConfig(_RuleConfig):
    """Lamb scales AdamW's update so that each tensor moves by the rate times its own norm.

    With Adam's `u`, one update is::

        d = u + weight_decay * w
        w -= lr * norm(w) / norm(d) * d

    Args:
        grad_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        beta_1: The decay of the average gradient.
        beta_2: The decay of the average squared gradient.
        epsilon: Keeps the division finite.
        weight_decay: Decay, which is part of the update that is scaled.
        use_trust_ratio: Multiply by `norm(w) / norm(d)`. That ratio is 1 if either norm is 0.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> LambConfig().init([weight], lr=0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    grad_clipping: ClippingLike = None
    beta_1: BelowOne = 0.9
    beta_2: BelowOne = 0.999
    epsilon: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    use_trust_ratio: bool = True

    def _settings(self) -> dict[str, Any]:
        own = {"betas": (self.beta_1, self.beta_2), "eps": self.epsilon, "use_trust_ratio": self.use_trust_ratio}
        return own | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class AdafactorConfig(_RuleConfig):
    """Adafactor saves memory: for a matrix, it keeps the average squared gradient only by row and by column.

    One update is::

        v += n ** decay_rate * (g ** 2 + epsilon_1 - v)
        u = g / sqrt(v)
        step = min(lr, 1 / sqrt(n)) * max(rms(w), epsilon_2)
        w = (1 - lr * weight_decay) * w - step * u / max(1, rms(u) / clip_threshold)

    Args:
        grad_clipping: A `GradientClippingConfig`, which clips each tensor on its own.
        epsilon_1: Keeps the division finite.
        epsilon_2: The least size that a tensor is taken to have.
        clip_threshold: The largest root mean square of an update.
        decay_rate: The negative exponent that gives the newest gradient its share of the average.
        relative_step: Cap the rate at `1 / sqrt(n)`. There is a warning when the cap first applies.
        scale_parameter: Multiply the rate by the root mean square of the tensor.
        weight_decay: Decoupled decay.
        compensated: Keep what rounding drops from a 16-bit weight, so that small updates add up.
        compiled: Whether to use our kernels. By default they are used where they can be; `True` requires them.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> weight.grad = torch.ones(1)
        >>> AdafactorConfig().init([weight], lr=0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    grad_clipping: ClippingLike = None
    epsilon_1: Positive = 1e-30
    epsilon_2: Positive = 1e-3
    clip_threshold: Positive = 1.0
    decay_rate: Negative = -0.8
    relative_step: bool = True
    scale_parameter: bool = True
    weight_decay: NonNegative = 0.0

    def _settings(self) -> dict[str, Any]:
        names = ("epsilon_1", "epsilon_2", "clip_threshold", "decay_rate", "relative_step", "scale_parameter")
        return {name: getattr(self, name) for name in names} | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class LBFGSConfig(OptimizerConfig):
    """torch's L-BFGS. It treats all parameters as one vector, so it takes no groups, and its `step` needs a closure.

    Args:
        max_iter: The most iterations in one step.
        history_size: How many past iterations estimate the curvature.
        tolerance_grad: A step ends when no element of the gradient is larger than this.
        tolerance_change: A step ends when the loss or the weights change by less than this.
        max_eval: The most calls of the closure in one step. By default `max_iter * 5 // 4`.
        line_search_fn: `"None"` or `"StrongWolfe"`.

    Example:
        >>> import torch
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = LBFGSConfig().init([weight], lr=1.0)
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (weight - 3).square().sum()
        ...     loss.backward()
        ...     return loss
        >>> loss = optimizer.step(closure)
        >>> weight.item()
        3.0
    """

    max_iter: PositiveCount = 20
    history_size: PositiveCount = 100
    tolerance_grad: NonNegative = 1e-7
    tolerance_change: NonNegative = 1e-9
    max_eval: PositiveCount | None = None
    line_search_fn: Literal["None", "StrongWolfe"] = "None"

    _takes_groups = False

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = self._body(burn=False)
        return settings | {
            "max_eval": self.max_eval or self.max_iter * 5 // 4,
            "line_search_fn": None if self.line_search_fn == "None" else "strong_wolfe",
        }
