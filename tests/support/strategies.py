"""Hypothesis strategies for configs."""

from hypothesis import strategies as st

import lightning_sched as ls

rates = st.floats(1e-6, 1.0)
shares = st.floats(0.01, 0.99)
durations = st.one_of(
    st.integers(1, 30), st.integers(1, 100).map("{}%".format), st.sampled_from(["1ep", "0.5ep", "2ep"])
)
lengths = st.none() | durations


def milestones(count):
    numbers = st.lists(st.integers(1, 60), min_size=count, max_size=count, unique=True).map(sorted)
    return numbers | numbers.map(lambda all: [f"{n}%" for n in all]) | numbers.map(lambda all: [-n for n in all[::-1]])


shapes = st.one_of(
    st.builds(ls.Constant, rates),
    st.builds(ls.Linear, rates, rates, lengths),
    st.builds(ls.Cosine, rates, lengths, hold=st.booleans()),
    st.builds(ls.Exponential, rates, shares),
    st.builds(ls.Noam, rates, durations, st.integers(1, 512)),
    st.builds(ls.Step, rates, durations, shares),
    st.builds(ls.Polynomial, rates, st.floats(0.5, 3), lengths, rates),
    st.builds(ls.InverseSqrt, rates, durations),
    st.builds(ls.MultiStep, rates, milestones(2), shares),
    st.builds(ls.OneCycle, rates, lengths, shares),
    st.builds(ls.Piecewise, milestones(3), st.tuples(rates, rates, rates)),
)


def _combinators(children):
    cold = children.filter(lambda child: not child._warms_up())
    reductions = st.sampled_from(["prod", "sum", "avg", "min", "max"])
    return st.one_of(
        st.builds(ls.Composed, st.lists(children, min_size=1, max_size=3), reductions),
        st.builds(ls.Sequential, st.tuples(children, children, children), milestones(2)),
        st.builds(ls.Warmup, cold, durations, st.none() | rates),
        st.builds(ls.Cooldown, children, durations, rates, st.sampled_from(["linear", "cosine", "sqrt"])),
        st.builds(ls.Repeat, children, durations, st.integers(1, 3), shares),
    )


schedules = st.recursive(shapes, _combinators, max_leaves=6)

_clipping = (
    st.none() | st.builds(ls.GradientClippingConfig.Value, rates) | st.builds(ls.GradientClippingConfig.Norm, rates)
)
_decay = st.none() | rates
_momentum = st.builds(ls.MomentumConfig, shares, shares, st.booleans())

optimizers = st.one_of(
    st.builds(ls.AdaGradConfig, weight_decay=_decay, grad_clipping=_clipping, lr_decay=rates),
    st.builds(ls.RmsPropConfig, weight_decay=_decay, grad_clipping=_clipping, momentum=shares, centered=st.booleans()),
    st.builds(ls.SgdConfig, weight_decay=_decay, gradient_clipping=_clipping, momentum=st.none() | _momentum),
    st.builds(ls.AdamConfig, weight_decay=_decay, beta_1=shares, amsgrad=st.booleans()),
    st.builds(ls.AdamWConfig, weight_decay=rates, cautious_weight_decay=st.booleans()),
    st.builds(ls.LionConfig, beta_2=shares, compensated=st.booleans()),
    st.builds(ls.LambConfig, use_trust_ratio=st.booleans(), compiled=st.booleans()),
    st.builds(ls.AdafactorConfig, relative_step=st.booleans()),
    st.builds(ls.AdanConfig, beta_3=shares, no_prox=st.booleans()),
    st.builds(ls.MuonConfig, momentum=_momentum, ns_dtype=st.sampled_from(["float32", "bfloat16"])),
)

others = st.one_of(
    st.builds(
        ls.LBFGSConfig, max_eval=st.none() | st.integers(1, 9), line_search_fn=st.sampled_from(["None", "StrongWolfe"])
    ),
    st.builds(
        ls.ParamGroup, name=st.none() | st.text(), match=st.text(), schedule=st.none() | shapes, optimizer=optimizers
    ),
    st.builds(ls.LayerDecay, shares, st.text()),
    st.builds(ls.Plateau, st.text(), shares),
    st.builds(ls.ModuleLrSchedulerConfig, shapes),
    st.builds(ls.RmsPropMomentum, shares, rates),
)
