"""Checks one schedule against the length of its run, before the first update."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile

from lightning_sched.config.errors import ConfigError, Key, Phrase, about
from lightning_sched.schedules.base import Constant, LrSchedulerConfig
from lightning_sched.schedules.combinators import Composed, Cooldown, Repeat, Sequential, Warmup
from lightning_sched.schedules.durations import Phase, split
from lightning_sched.schedules.resolved import LearningRate, Node, ResolvedSchedule, sample_steps
from lightning_sched.schedules.shapes import Anneal, Cosine, Exponential, Linear, MultiStep, Noam, Piecewise, Step

_LARGEST_FLOAT32 = 3.4e38
_ABSOLUTE_BELOW = 0.1  # a factor that never reaches this is taken to be a rate, not a multiplier
_IMPLAUSIBLE = 100  # LARS and linear probes have rates of up to about 30
_MISSING_MINUS = "is the minus sign of an exponent missing, as in 1e3 for 1e-3?"
_NEGLIGIBLE = 1e-8  # of the peak
_MOST_EPOCHS, _FEWEST_UPDATES_IN_AN_EPOCH = 500, 20  # of a run whose milestones may be meant as epochs
_ENDLESS_HORIZON = 10_000  # the updates that are checked in a run of unknown length


class MisplacedMilestone(ConfigError):
    """Milestones in mixed units are out of order in a run of this length."""


def check_schedule(resolved: ResolvedSchedule, scale: float | None = 1.0) -> list[str]:
    """Return the warnings, and raise `ConfigError` for a schedule that cannot work.

    The schedule's values times `scale` are rates. `None` says that they are something else, like a momentum.
    """
    resolved.rate  # noqa: B018 (names the length that is missing, if one is)
    warnings = [warning for node in resolved.nodes for warning in _check_structure(*node)]
    if not resolved.holds_callable:  # which is first called for the update that needs it
        warnings += _check_values(resolved, scale)
    return list(dict.fromkeys(warnings))


def check_peak(rate: float, key: Key) -> list[str]:
    return [about(key, f"the rate reaches {rate:g}; {_MISSING_MINUS}")] if rate >= _IMPLAUSIBLE else []


def check_ends(resolved: ResolvedSchedule) -> Iterator[str]:
    """Other libraries give the start of a warmup and the end of a cooldown as factors of the peak."""
    wrappers = list(takewhile(lambda node: isinstance(node[0], Warmup | Cooldown), resolved.nodes))
    peak = max(written_rates(resolved.nodes[len(wrappers)][0]).values(), default=math.inf)
    for schedule, phase in wrappers:
        for name, rate in written_rates(schedule).items():
            if rate > peak and not _growing(resolved):
                yield about(_key(phase, name), f"{rate:g} lies above the peak of {peak:g}; it is a rate, and no factor")


def _key(phase: Phase, *field: object) -> Key:
    return Key((*phase._key, *field))


def _check_structure(schedule: LrSchedulerConfig, phase: Phase) -> Iterator[str]:
    if isinstance(schedule, Composed) and not schedule.schedulers:
        value = schedule.curve(phase)(0)
        raise ConfigError(f"is empty, so it would train at {value}; add schedules", *phase._key, "schedulers")
    if phase._stop is None or phase._stop <= phase._start:
        return
    reach = phase._stop - phase._start
    match schedule:
        case Cosine() if schedule._swings and schedule.min_lr < schedule.initial_lr:
            n = phase.steps(schedule.num_iters, "num_iters")
            if reach > n + 1:
                yield about(
                    _key(phase, "num_iters"),
                    f"the cosine ends at {phase._place(phase._start + n)} and will rise "
                    "again; leave num_iters out, or set hold to true",
                )
        case Warmup() if phase._stop < (phase.total_steps or 0):  # another phase follows, and two shares may round up
            leeway = 2 if isinstance(schedule.scheduler, Constant) else 0  # which only gives the peak
            if schedule._length(phase) >= reach + leeway:
                end, stop = phase._place(phase._start + schedule._length(phase)), phase._place(phase._stop)
                problem = f"the warmup lasts until {end}, so the schedule within it is never reached: it ends at {stop}"
                yield about(_key(phase, "num_iters"), problem)
        case Warmup() if schedule._length(phase) >= reach:
            yield about(
                _key(phase, "num_iters"),
                f"the warmup lasts until {phase._place(phase._start + schedule._length(phase))}, "
                f"so the whole run is warmup: it ends at {phase._place(phase._stop)}",
            )
        case Noam() if phase.steps(schedule.warmup_steps, "warmup_steps") >= reach > 1:
            end = phase._place(phase._start + phase.steps(schedule.warmup_steps, "warmup_steps"))
            yield about(
                _key(phase, "warmup_steps"),
                f"the warmup lasts until {end}, so the whole run is warmup: it ends at {phase._place(phase._stop)}",
            )
        case Cooldown() if (schedule._span(phase) or (1,))[0] == 0 and not isinstance(schedule.scheduler, Constant):
            yield about(
                _key(phase, "num_iters"),
                f"the cooldown starts at {phase._place(phase._start)}, so the schedule within it is never reached",
            )
        case Sequential():
            for _, inner in schedule._parts(phase):
                if inner._stop is not None and inner._stop <= inner._start:
                    yield about(
                        _key(inner),
                        f"this phase is never reached; it would start at {phase._place(inner._start)}, "
                        f"and the schedule around it ends at {phase._place(inner._stop)}",
                    )
        case MultiStep() | Piecewise():
            yield from list(_check_milestones(schedule, phase, reach))[:1]


def _check_milestones(schedule: MultiStep | Piecewise, phase: Phase, reach: int) -> Iterator[str]:
    steps, is_points = phase._milestones(schedule.milestones), isinstance(schedule, Piecewise)
    for index, (before, step) in enumerate(zip([*steps[:1], *steps], steps)):
        place = about(_key(phase, "milestones", index), f"{phase._place(phase._start + step)}")
        if is_points and step < before:
            problem = f"{phase._place(phase._start + step)} lies before the previous point, at"
            raise MisplacedMilestone(
                f"{problem} {phase._place(phase._start + before)}; write the milestones in one unit",
                *_key(phase, "milestones", index).path,
            )
        if step >= reach + is_points and step != phase.length:  # a point is approached, so it may lie at the end
            yield Phrase(place, f" is never reached, since this schedule ends at {phase._place(phase._start + reach)}")
        elif not is_points and -phase._warmed < step <= 0:
            yield Phrase(place, " lies within the warmup, so the rate before it is never reached")
    last = schedule.milestones[-1] if len(schedule.milestones) > 1 else None
    is_early = isinstance(last, int) and 0 < last <= min(_MOST_EPOCHS, reach // _FEWEST_UPDATES_IN_AN_EPOCH)
    if is_early and isinstance(schedule, MultiStep) and schedule.gamma < 1 and steps[-1] > 0:
        problem = f"the last drop is at step {last} of {phase._stop}"
        epochs = [f"{each}ep" if isinstance(each, int) else each for each in schedule.milestones]
        yield about(_key(phase, "milestones"), f"{problem}. If they were meant as epochs, write {epochs}")


def _check_values(resolved: ResolvedSchedule, scale: float | None) -> Iterator[str]:
    endless = resolved.total_steps is None
    if endless:
        resolved = replace(resolved, total_steps=_ENDLESS_HORIZON)
    steps, at, place = sample_steps(resolved), resolved.rate.at, resolved.phase._place

    def overflows(step: int) -> bool:
        try:
            return at(step) > _LARGEST_FLOAT32
        except ConfigError:
            return True

    # A run of unknown length may well end before a growing rate is a problem.
    span = steps[:1] if endless and _growing(resolved) else steps
    if (step := _first(span, overflows)) is not None:
        raise ConfigError(
            f"the value would overflow at {place(step)}", *(_growing(resolved) or _key(resolved.phase)).path
        )
    if scale is None:
        return
    if (step := _first(span, lambda step: at(step) * scale >= _IMPLAUSIBLE)) is not None:
        yield about(
            _blame_for_size(resolved, step),
            f"the rate is {_IMPLAUSIBLE} or more from {place(step)}, and reaches {max(map(at, span)) * scale:g}; "
            + _MISSING_MINUS,
        )
    decayed = [] if endless else list(_check_decay(resolved, steps))
    yield from decayed
    if not (endless or decayed) and at(steps[-1]) == 0:
        last_moving = next((step for step in reversed(steps) if at(step) > 0), None)
        step = 0 if last_moving is None else _first([last_moving, steps[-1]], lambda step: at(step) == 0) or 0
        if step < steps[-1] or step == 0:  # some recipes spend just their last update at 0
            key = _key(_in_use(resolved, step)[-1][1])
            yield about(
                key, f"the rate is 0 from {place(step)} for the rest of the run, which ends at {place(steps[-1] + 1)}"
            )
    for schedule, phase in resolved.nodes:
        if isinstance(schedule, Composed) and schedule.reduction == "prod":
            yield from _check_product(schedule, phase)


def _check_decay(resolved: ResolvedSchedule, steps: list[int]) -> Iterator[str]:
    """A factor that was meant for each epoch, and is applied at each update, soon leaves nothing of the rate."""
    at = resolved.rate.at
    least = _NEGLIGIBLE * max(map(at, steps))
    last_moving = next(step for step in reversed(steps) if at(step) >= least)
    if 2 * last_moving < steps[-1] and (step := _first([last_moving, steps[-1]], lambda step: at(step) < least)):
        for _, phase in [node for node in _in_use(resolved, step) if _has_decayed_by_updates(*node, step)][:1]:
            yield about(
                _key(phase),
                f"the rate is below {least:.1g} from {phase._place(step)} for the rest of the run. Was it meant to "
                'fall once in so many epochs, and not updates? That is Step, with a step_size like "1ep"',
            )


def _has_decayed_by_updates(schedule: LrSchedulerConfig, phase: Phase, step: int) -> bool:
    if isinstance(schedule, Exponential) or (isinstance(schedule, Step) and not split(schedule.step_size)[1]):
        return schedule.curve(phase)(step - phase._start) < math.sqrt(_NEGLIGIBLE) * schedule.initial_lr
    return False


def _first(steps: list[int], test: Callable[[int], bool]) -> int | None:
    """The first step that passes: found among the samples, then narrowed down since the one before."""
    for before, step in zip([steps[0], *steps], steps):
        if test(step):
            return before + bisect_left(range(before, min(step, before + 2**62)), True, key=test)
    return None


def _in_use(resolved: ResolvedSchedule, step: int) -> list[Node]:
    """The schedules that give `step` its value, outermost first."""
    return [node for node in resolved.nodes if node[1]._start <= step < (node[1]._stop or 0)] or resolved.nodes[:1]


def _growing(resolved: ResolvedSchedule) -> Key | None:
    for schedule, phase in resolved.nodes:
        if isinstance(schedule, Step | MultiStep | Repeat) and schedule.gamma > 1:
            return _key(phase, "gamma")
    return None


def written_rates(schedule: LrSchedulerConfig) -> dict[str, float]:
    """The rates that stand in a schedule's own fields."""
    if isinstance(schedule, Piecewise):
        return {f"lrs.{index}": lr for index, lr in enumerate(schedule.lrs)}
    end_fields = {Linear: "final_lr", Cooldown: "final_lr", Warmup: "initial_lr", Anneal: "end"}
    names = [schedule._peak_field, *(name for shape, name in end_fields.items() if isinstance(schedule, shape))]
    return {name: getattr(schedule, name) or 0.0 for name in names if name}


def _blame_for_size(resolved: ResolvedSchedule, step: int) -> Key:
    written = {_key(phase, name): rate for each, phase in resolved.nodes for name, rate in written_rates(each).items()}
    too_large = next((key for key, rate in written.items() if rate >= _IMPLAUSIBLE), None)
    return too_large or _growing(resolved) or _key(_in_use(resolved, step)[-1][1])


def _check_product(schedule: Composed, phase: Phase) -> Iterator[str]:
    if phase._stop is None or phase._stop <= phase._start:
        return
    reach = phase._stop - phase._start
    peaks = []
    for child, inner in schedule._parts(phase):
        at = LearningRate(child.curve(inner)).at
        peaks.append(max([*written_rates(child).values(), *(at((reach - 1) * i // 16) for i in range(17))]))
    small = [peak for peak in peaks if 0 < peak < _ABSOLUTE_BELOW]
    if len(small) > 1:
        yield about(
            _key(phase, "schedulers"),
            f"a product of several absolute rates ({small[0]:g} x {small[1]:g}) "
            f"gives {schedule.curve(phase)(0):g} at {phase._place(phase._start)}; let all but one peak at 1",
        )
