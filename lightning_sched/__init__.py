"""Learning-rate schedules and optimizers for PyTorch Lightning, as typed configs that mirror Burn's."""

import pkgutil as _pkgutil
import typing as _typing

from lightning_sched.config.errors import ConfigError, ScheduleWarning
from lightning_sched.optim.configs import (
    AdafactorConfig,
    AdaGradConfig,
    AdamConfig,
    AdamWConfig,
    AdanConfig,
    LambConfig,
    LBFGSConfig,
    LionConfig,
    MuonConfig,
    OptimizerConfig,
    RmsPropConfig,
    SgdConfig,
)
from lightning_sched.optim.groups.assignment import param_groups
from lightning_sched.optim.groups.burn import ModuleLrSchedulerConfig
from lightning_sched.optim.groups.rules import LayerDecay, ParamGroup
from lightning_sched.optim.parts import GradientClippingConfig, MomentumConfig, RmsPropMomentum, WeightDecayConfig
from lightning_sched.plan.guard import GradientGuard
from lightning_sched.plan.plateau import Plateau
from lightning_sched.schedules.base import Constant, LrSchedulerConfig
from lightning_sched.schedules.combinators import Composed, Cooldown, Repeat, Sequential, Warmup
from lightning_sched.schedules.durations import Duration, Phase
from lightning_sched.schedules.resolved import LearningRate
from lightning_sched.schedules.shapes import (
    Anneal,
    Cosine,
    Exponential,
    InverseSqrt,
    Linear,
    MultiStep,
    Noam,
    OneCycle,
    Piecewise,
    Polynomial,
    Step,
)

__version__ = "0.1.0"

# In a checkout `conf/` lies beside this folder, so `lightning_sched.conf` comes from the installed copy.
__path__ = _pkgutil.extend_path(__path__, __name__)

# The names of Burn's structs.
LinearLrSchedulerConfig = Linear
CosineAnnealingLrSchedulerConfig = Cosine
ExponentialLrSchedulerConfig = Exponential
NoamLrSchedulerConfig = Noam
StepLrSchedulerConfig = Step
ComposedLrSchedulerConfig = Composed
SequentialLrSchedulerConfig = Sequential

if _typing.TYPE_CHECKING:
    from lightning_sched.callback.hooks import ScheduleCallback
    from lightning_sched.scheduler.scheduler import Scheduler
else:

    def __getattr__(name):
        # torch and Lightning take seconds to import, so they wait until these are asked for.
        modules = {"ScheduleCallback": "callback.hooks", "Scheduler": "scheduler.scheduler"}
        if name not in modules:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _pkgutil.resolve_name(f"{__name__}.{modules[name]}:{name}")


__all__ = [
    "AdaGradConfig",
    "AdafactorConfig",
    "AdamConfig",
    "AdamWConfig",
    "AdanConfig",
    "Anneal",
    "Composed",
    "ComposedLrSchedulerConfig",
    "ConfigError",
    "Constant",
    "Cooldown",
    "Cosine",
    "CosineAnnealingLrSchedulerConfig",
    "Duration",
    "Exponential",
    "ExponentialLrSchedulerConfig",
    "GradientClippingConfig",
    "GradientGuard",
    "InverseSqrt",
    "LBFGSConfig",
    "LambConfig",
    "LayerDecay",
    "LearningRate",
    "Linear",
    "LinearLrSchedulerConfig",
    "LionConfig",
    "LrSchedulerConfig",
    "ModuleLrSchedulerConfig",
    "MomentumConfig",
    "MultiStep",
    "MuonConfig",
    "Noam",
    "NoamLrSchedulerConfig",
    "OneCycle",
    "OptimizerConfig",
    "ParamGroup",
    "Phase",
    "Piecewise",
    "Plateau",
    "Polynomial",
    "Repeat",
    "RmsPropConfig",
    "RmsPropMomentum",
    "ScheduleCallback",
    "ScheduleWarning",
    "Scheduler",
    "Sequential",
    "SequentialLrSchedulerConfig",
    "SgdConfig",
    "Step",
    "StepLrSchedulerConfig",
    "Warmup",
    "WeightDecayConfig",
    "param_groups",
]
