"""A config or two for each rule, with most of its settings in use."""

from lightning_sched import (
    AdafactorConfig,
    AdaGradConfig,
    AdamConfig,
    AdamWConfig,
    AdanConfig,
    GradientClippingConfig,
    LambConfig,
    LionConfig,
    MomentumConfig,
    MuonConfig,
    RmsPropConfig,
    SgdConfig,
)

NORM = GradientClippingConfig.Norm(0.5)

ELEMENTWISE = [
    AdaGradConfig(lr_decay=0.1, weight_decay=0.1),
    RmsPropConfig(),
    RmsPropConfig(momentum=0, weight_decay=0.1),
    RmsPropConfig(centered=True, alpha=0.9, grad_clipping=NORM),
    SgdConfig(),
    SgdConfig(momentum=MomentumConfig(nesterov=True), weight_decay=0.1),
    AdamConfig(amsgrad=True, weight_decay=0.1),
    AdamWConfig(weight_decay=0.3, cautious_weight_decay=True),
    AdanConfig(weight_decay=0.1),
    LionConfig(weight_decay=0.1),
]
ANY_SHAPE = [*ELEMENTWISE, LambConfig(weight_decay=0.1), AdafactorConfig(weight_decay=0.1)]
ALL = [*ANY_SHAPE, MuonConfig(weight_decay=0.1)]


def name(config):
    return type(config).__name__
