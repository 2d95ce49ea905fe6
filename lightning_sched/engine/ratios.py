"""The groups as constructed and the schedule both ask for values. This refuses them where they clearly disagree."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_sched.config.errors import ConfigError, Messages
from lightning_sched.config.readers import leaves
from lightning_sched.engine.groups import Snapshot, rate_sets_ratio
from lightning_sched.engine.optimizers import is_plain, was_given_a_rate
from lightning_sched.optim import keys
from lightning_sched.plan.plan import Plan, main_peak, rate_meant
from lightning_sched.plan.state import as_data
from lightning_sched.schedules.checks import written_rates
from lightning_sched.schedules.combinators import Warmup

_TOLERANCE = 0.01
_LOW_RATE = 0.01  # a lower one is never meant as a factor, and an optimizer that has it is not meant to run at 1


def check_ratios(
    snapshot: Snapshot, plan: Plan, others: Sequence[float], is_relative: bool, messages: Messages
) -> None:
    """`others` are the top rates of the optimizers that share the schedule."""
    if is_relative:
        _refuse_a_wrong_base(snapshot, plan)
    else:
        _refuse_another_groups_peak(snapshot, plan, others)
        _check_for_a_factor(snapshot, plan, messages)
    _refuse_another_groups_decay(plan)


def multiplies_two_rates(plan: Plan) -> bool:
    """A short run may end before its factor has risen, so this goes by the numbers that the schedule is written in."""
    if plan.base_rate >= _LOW_RATE:
        return False
    resolved, alone = plan.main.resolved, replace(plan, base_rate=1.0)
    written = max((rate for each, _ in resolved.nodes for rate in written_rates(each).values()), default=0)
    is_low = not resolved.holds_callable and written > 0 and max(written, main_peak(alone)) < _LOW_RATE
    return is_low or bool(rate_meant(alone, [plan.base_rate]))


def _refuse_a_wrong_base(snapshot: Snapshot, plan: Plan) -> None:
    top = snapshot.top_rate
    if _scales_another_rate(snapshot, plan):
        problem = f"an lr_scale would multiply another group's rate, {top:g}, and not the optimizer's"
        raise ConfigError(f"{problem}, {snapshot.default_rate:g}. Give that group an lr_scale too", "relative")
    if any(multiplies_two_rates(replace(plan, base_rate=rate)) for rate in {plan.base_rate, top}):  # a finder's too
        problem = f"peaks at a rate, and would multiply that by the optimizer's {plan.base_rate:g}"
        fix = "Leave relative=True out, or let the schedule peak at 1"
        raise ConfigError(f"{problem}, to {main_peak(plan):.3g}. {fix}", plan.key)


def _check_for_a_factor(snapshot: Snapshot, plan: Plan, messages: Messages) -> None:
    top = snapshot.top_rate
    if not (top < 1 and snapshot.has_the_users_rate and rate_meant(plan, [1.0])) or _is_a_range_test(plan, top):
        return
    if top < _LOW_RATE:
        problem = f"peaks at 1, as a factor does, and would replace the optimizer's rate of {top:g}"
        fix = "Pass relative=True. For a range test, or to train at 1, give the optimizer that lr instead"
        raise ConfigError(f"{problem}. {fix}", plan.key)
    if plan.main.resolved.holds_callable and main_peak(plan) >= 1 - _TOLERANCE:
        messages.warn(
            f"The function gives the rate itself, and peaks at 1. If it is a factor of the optimizer's {top:g}, as "
            "for LambdaLR, pass relative=True."
        )


def _is_a_range_test(plan: Plan, top: float) -> bool:
    """It starts at a real rate, as a factor with a long warmup does too. But it still rises as the run ends."""
    rate, total = plan.main.resolved.rate, plan.main.resolved.total_steps
    if not total or not 0 < rate.at(0) <= top or any(isinstance(each, Warmup) for each, _ in plan.main.resolved.nodes):
        return False
    return rate.at(total - 1) > max(rate.at((total - 1) * 3 // 4), main_peak(plan) * (1 - _TOLERANCE))


def _refuse_another_groups_peak(snapshot: Snapshot, plan: Plan, others: Sequence[float]) -> None:
    """The schedule is the highest group's. One that peaks at another constructed rate was meant for that one."""
    top, default, optimizer = snapshot.top_rate, snapshot.default_rate, snapshot.optimizer
    candidates = (*snapshot.deciding_rates, *others, default if _scales_another_rate(snapshot, plan) else top)
    rates = [rate for rate in candidates if abs(rate - top) > top * _TOLERANCE]
    if not rates or top in (0, 1):  # rates such as 1 and 0.1 are written as ratios
        return
    peak = rate_meant(plan, [top, *filter(None, rates)])
    if peak and peak != top:
        change = f"{top / peak:.3g} times lower" if top > peak else f"{peak / top:.3g} times higher"
        fix = "each optimizer its own schedule" if peak in others else "each group its ratio to it as lr_scale"
        raise ConfigError(
            f"peaks at {peak:g}, which is one of the constructed rates, while a group of the rate {top:g} would "
            f"follow it, and run {change} than constructed. To keep the constructed rates, pass relative=True "
            f"with a schedule that peaks at 1. Or give {fix}",
            plan.key,
        )
    # torch's own default is known by its identity, since a group may have been given the same number.
    inherits = any(group["lr"] is snapshot.defaults.get("lr") for group in filter(rate_sets_ratio, snapshot.groups))
    own = set(snapshot.deciding_rates) - {0, default}
    if not peak and own and inherits and is_plain(optimizer) and not was_given_a_rate(optimizer):
        raise ConfigError(
            f"a group has the rate {min(own):g} and another has none, so its ratio would rest on "
            f"{type(optimizer).__name__}'s default of {default:g}. Construct the optimizer with an lr, or give each "
            "group its ratio to the schedule as lr_scale"
        )


def _refuse_another_groups_decay(plan: Plan) -> None:
    """Likewise, the shared schedule of the weight decay is that of the highest one."""
    if schedule := plan.hyperparameter_schedules.get(("weight_decay", None)):
        first = schedule.at(dict.fromkeys(schedule.clocks, 0))
        names_the_highest = plan.top_decay in dict(leaves(as_data(schedule.schedule))).values()
        if 0 < first < plan.top_decay and first in plan.shared_decays and not names_the_highest:
            raise ConfigError(
                f"starts at one group's decay, {first:g}, while the group of the highest, {plan.top_decay:g}, would "
                "follow it and lower all others. Start at the highest, or use ParamGroup(hyperparameters=...)",
                *schedule.path,
            )


def _scales_another_rate(snapshot: Snapshot, plan: Plan) -> bool:
    """Whether a group with an `lr_scale` has taken its rate from the optimizer's, which is not the top one."""
    default, top, groups = snapshot.default_rate, snapshot.top_rate, zip(snapshot.groups, snapshot.rates, plan.groups)
    scaled = [(rate, own.ratio) for group, rate, own in groups if keys.LR_SCALE in group and rate != top]
    is_taken = any(rate in (default, default * scale) for rate, scale in scaled)
    return is_taken and abs(default - top) > top * _TOLERANCE and was_given_a_rate(snapshot.optimizer)
