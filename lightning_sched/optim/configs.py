"""Burn's optimizers as configs, with Burn's field names and defaults."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from lightning_sched.config.base import NOT_IN_BURN, Config
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.readers import BelowOne, Count, Negative, NonNegative, Positive, PositiveCount
from lightning_sched.config.registry import is_ours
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

    from lightning_sched.optim.assignment import Parameters
    from lightning_sched.optim.groups import Groups


class OptimizerConfig(Config, family="optimizer", union=True):
    """An optimizer's settings. As in Burn, the rate is not among them: it belongs to the schedule."""

    def init(
        self, module_or_parameters: Parameters, lr: float | Tensor | None = None, groups: Groups = ()
    ) -> Optimizer:
        """Build a torch optimizer. Without `lr` it needs a `ScheduleCallback` to give it a rate."""
        from lightning_sched.optim.build import build_optimizer

        return build_optimizer(self, module_or_parameters, lr, groups)

    def __call__(self, params: Parameters, lr: float | Tensor | None = None) -> Optimizer:
        """`init`, for a module that expects `functools.partial(torch.optim.Adam, ...)`."""
        return self.init(params, lr)

    def _settings(self) -> dict[str, Any]:
        """The keys of a parameter group, named as in torch so that its checkpoints and tools fit."""
        raise NotImplementedError

    def _group_keys(self) -> dict[str, Any]:
        """The settings, and the rule. A user's subclass has that of the config that it inherits from."""
        ours = next(cls for cls in type(self).__mro__ if is_ours(cls) and issubclass(cls, OptimizerConfig))
        return {keys.RULE: ours._tag, **self._settings()}


@dataclass(frozen=True, kw_only=True)
class _RuleConfig(OptimizerConfig, union=True):
    """An optimizer whose rule is in `optim/rules`.

    Attributes:
        compensated: A 16-bit parameter keeps what rounding drops, so that small updates add up.
        compiled: Run the rule through `torch.compile`.
    """

    compensated: bool = field(default=True, metadata=NOT_IN_BURN)
    compiled: bool = field(default=False, metadata=NOT_IN_BURN)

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
    """Divides by the root of the summed squared gradients. `weight_decay` is L2."""

    weight_decay: WeightDecayLike = None
    grad_clipping: ClippingLike = None
    lr_decay: NonNegative = 0.0
    epsilon: NonNegative = 1e-5

    def _settings(self) -> dict[str, Any]:
        return {"lr_decay": self.lr_decay, "eps": self.epsilon} | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class RmsPropConfig(_RuleConfig, tag="rmsprop"):
    """Divides by the root of a moving average of squared gradients. `weight_decay` is L2."""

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
    """Gradient descent, with optional momentum. `weight_decay` is L2."""

    weight_decay: WeightDecayLike = None
    momentum: MomentumLike = None
    gradient_clipping: ClippingLike = None

    def _settings(self) -> dict[str, Any]:
        return _momentum(self.momentum) | _shared(self.weight_decay, self.gradient_clipping)


@dataclass(frozen=True, kw_only=True)
class AdamConfig(_RuleConfig):
    """Adam. `weight_decay` is L2."""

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
    """Adam with decoupled decay. The cautious form decays only where weight and momentum agree in sign."""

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
    """Adaptive Nesterov momentum, which also averages the change of the gradient."""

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
    """Momentum made nearly orthogonal by a Newton-Schulz iteration. For matrices only."""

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
    """Moves each weight by the rate, along the sign of its momentum. `weight_decay` is decoupled."""

    grad_clipping: ClippingLike = None
    beta_1: BelowOne = 0.9
    beta_2: BelowOne = 0.99
    weight_decay: NonNegative = 0.0

    def _settings(self) -> dict[str, Any]:
        return {"betas": (self.beta_1, self.beta_2)} | _shared(self.weight_decay, self.grad_clipping)


@dataclass(frozen=True, kw_only=True)
class LambConfig(_RuleConfig):
    """AdamW's update, scaled for each tensor to the rate times that tensor's norm."""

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
    """Keeps a matrix's mean squares by row and column. `relative_step` caps the rate at 1 / sqrt(updates)."""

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
    """torch's L-BFGS, which treats all parameters as one vector and so takes no groups."""

    max_iter: PositiveCount = 20
    history_size: PositiveCount = 100
    tolerance_grad: NonNegative = 1e-7
    tolerance_change: NonNegative = 1e-9
    max_eval: PositiveCount | None = None
    line_search_fn: Literal["None", "StrongWolfe"] = "None"

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = self._body(burn=False)
        return settings | {
            "max_eval": self.max_eval or self.max_iter * 5 // 4,
            "line_search_fn": None if self.line_search_fn == "None" else "strong_wolfe",
        }
