"""The parts that optimizer configs are made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from lightning_sched.config.base import Config, field_values
from lightning_sched.config.errors import ConfigError, shown
from lightning_sched.config.readers import BelowOne, NonNegative, Positive, Share, read_number

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import Self


@dataclass(frozen=True)
class WeightDecayConfig(Config, family="weight_decay"):
    """Weight decay, for the optimizers in which Burn makes it optional. A bare number means this.

    Args:
        penalty: The strength of the decay.

    Example:
        >>> from lightning_sched import SgdConfig
        >>> SgdConfig(weight_decay=0.01).weight_decay
        WeightDecayConfig(penalty=0.01)
    """

    penalty: NonNegative

    _number_field = "penalty"


@dataclass(frozen=True)
class MomentumConfig(Config, family="momentum"):
    """Momentum for Sgd and Muon: `buffer = momentum * buffer + (1 - dampening) * g`. The first buffer is the gradient.

    Args:
        momentum: The decay of the buffer.
        dampening: The share of the gradient that is left out. Burn's default is 0.1, and torch's is 0.
        nesterov: Step along `g + momentum * buffer`, in the place of the buffer.

    Example:
        A bare number means momentum without dampening, as in torch.

        >>> from lightning_sched import SgdConfig
        >>> SgdConfig(momentum=0.9).momentum
        MomentumConfig(momentum=0.9, dampening=0.0, nesterov=False)
    """

    momentum: BelowOne = 0.9
    dampening: Share = 0.1
    nesterov: bool = False

    @classmethod
    def _read(cls, value: Any) -> Self:
        return super()._read(value) if isinstance(value, Config | Mapping) else cls(value, dampening=0.0)


@dataclass(frozen=True)
class GradientClippingConfig(Config, family="grad_clipping"):
    """Clips the gradient of each tensor on its own, and leaves `.grad` as it is. Make one with `Value` or `Norm`.

    Args:
        value: The limit for each element.
        norm: The limit for each tensor's norm. Give only one of the two.

    Example:
        >>> GradientClippingConfig.Norm(1.0)
        GradientClippingConfig(value=None, norm=1.0)
    """

    value: Positive | None = None
    norm: Positive | None = None

    @classmethod
    def Value(cls, limit: float) -> Self:
        """Clamp each element to `[-limit, limit]`."""
        return cls(value=limit)

    @classmethod
    def Norm(cls, limit: float) -> Self:
        """Scale each gradient down to a norm of at most `limit`."""
        return cls(norm=limit)

    def validate(self) -> None:
        if (self.value is None) == (self.norm is None):
            raise ConfigError("set either value or norm")

    @classmethod
    def _read(cls, value: Any) -> Self:
        if isinstance(value, Mapping):
            folded = {str(key).lower(): limit for key, limit in value.items()}
            if len(folded) < len(value):
                raise ConfigError("set either value or norm, once")
            return super()._read(folded)
        if not isinstance(value, Config):
            raise ConfigError(f"say what to clip: {{norm: {shown(value)}}} or {{value: {shown(value)}}}")
        return super()._read(value)

    def _body(self, burn: bool) -> Any:
        limits = {kind: limit for kind, limit in field_values(self).items() if limit is not None}
        return {kind.capitalize(): limit for kind, limit in limits.items()} if burn else limits


@dataclass(frozen=True)
class RmsPropMomentum(Config, family="rmsprop_momentum"):
    """Burn's name for the last stage of RmsProp. To train with it, set these two fields on `RmsPropConfig`.

    Args:
        momentum: The decay of the buffer.
        epsilon: Keeps the division finite.

    Example:
        >>> import torch
        >>> RmsPropMomentum(0.0, 0.0).transform([torch.tensor(1.0)], [torch.tensor(4.0)], [])
        [tensor(0.5000)]
    """

    momentum: BelowOne
    epsilon: NonNegative

    def transform(self, grads: list[Tensor], variances: list[Tensor], buffers: list[Tensor]) -> list[Tensor]:
        """Return the directions to step against: `buffer = momentum * buffer + g / (sqrt(variance) + epsilon)`.

        Args:
            grads: The gradients.
            variances: The average squares of the gradients.
            buffers: They are updated in place. At momentum 0 the list is empty.
        """
        import torch

        scales = torch._foreach_sqrt(variances)
        torch._foreach_add_(scales, self.epsilon)
        if not self.momentum:
            return list(torch._foreach_div(grads, scales))
        torch._foreach_mul_(buffers, self.momentum)
        torch._foreach_addcdiv_(buffers, grads, scales)
        return buffers


def _without_blanks(value: Any) -> Any:
    """Hydra's schemas spell out a part that is unset as a mapping of nulls, so that it takes overrides."""
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if item is not None} or None
    return value


def _read_optional(part: type[Config], value: Any) -> Config | None:
    value = _without_blanks(value)
    return None if value is None else part._read(value)


MUON_MOMENTUM = MomentumConfig(0.95, dampening=0.0, nesterov=True)


def _read_muon_momentum(value: Any) -> MomentumConfig:
    """What is not given keeps Muon's default, not Sgd's."""
    if isinstance(value, Config):
        return MomentumConfig._read(value)
    given = (_without_blanks(value) or {}) if isinstance(value, Mapping) else {"momentum": read_number(value)}
    return MomentumConfig._read(field_values(MUON_MOMENTUM) | given)


if TYPE_CHECKING:
    WeightDecayLike = WeightDecayConfig | float | None
    MomentumLike = MomentumConfig | float | None
    MuonMomentumLike = MomentumConfig | float
    ClippingLike = GradientClippingConfig | None
else:  # `Any` for the reason given at `ScheduleLike`; the last item is the part's class
    WeightDecayLike = Annotated[Any, partial(_read_optional, WeightDecayConfig), WeightDecayConfig]
    MomentumLike = Annotated[Any, partial(_read_optional, MomentumConfig), MomentumConfig]
    MuonMomentumLike = Annotated[Any, _read_muon_momentum, MomentumConfig]
    ClippingLike = Annotated[Any, partial(_read_optional, GradientClippingConfig), GradientClippingConfig]
