"""Decides the plan that a resumed optimizer goes on with. It is pure, and needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_sched.callback.options import Options
from lightning_sched.callback.rates import Bridge, RatePlan, Rates, hyperparameter_changes, rate_changes, sources
from lightning_sched.config.errors import ConfigError


@dataclass
class Resume:
    """One optimizer at the step of its checkpoint."""

    options: Options
    plan: RatePlan  # as it is configured now
    step: int
    saved: Mapping[str, Any] | None  # `None` for a checkpoint from a run without the callback
    loaded: Rates  # what the checkpoint's optimizer holds
    old_scale: float  # the plateau multiplier
    new_scale: float

    def decide(self, setting_changes: list[str]) -> tuple[RatePlan, list[str]]:
        """Return the plan, and what the user must be told."""
        options, plan = self.options, self.plan
        if options.on_resume != "config":
            self._saved_plan(f'on_resume="{options.on_resume}"')
        if options.ramps and self.saved:
            self._saved_plan("resume_ramp")
        moving = self._rate_changes()
        if options.cooldown_from_checkpoint:
            moving = [f"without effect on the cooldown: {line}" for line in moving if self.saved]
        lines = list(dict.fromkeys([*moving, *setting_changes, *self._other_changes()]))
        if lines and options.on_resume == "error":
            raise ConfigError('the run differs from its checkpoint, and on_resume is "error":\n  ' + "\n  ".join(lines))
        if options.on_resume == "checkpoint":
            self.plan = plan = self._saved_plan("")
            moving, lines = [], [f'ignored, since on_resume is "checkpoint": {line}' for line in lines]
        plan.bridge, note = self._bridge(rates_have_changed=bool(moving))
        lines += note
        if lines:
            lines.append(f"rate: {self._before()[0]:.6g} -> {plan.at(self.step, self.new_scale)[0]:.6g}")
        return plan, lines

    def _saved_plan(self, needed_by: str) -> RatePlan:
        if self.saved is None:
            raise ConfigError(
                f"{needed_by} needs the saved plan, and the checkpoint is from a run without the callback"
            )
        try:
            return RatePlan.from_state(self.saved)
        except ConfigError as error:
            raise ConfigError(f"{needed_by} needs the saved plan, but {error}") from None

    def _before(self) -> Rates:
        """The rates that the checkpoint's run would have used now, for the live groups."""
        if self.saved is None:
            return self.loaded
        try:
            main, rates = RatePlan.from_state(self.saved).at(self.step, self.old_scale)
        except ConfigError:  # a callable: its last rate is the nearest that there is
            return self.loaded
        origins = sources(self.saved, self.plan.groups)
        return main, [
            rates[found[0]] if found else main * group.ratio for group, found in zip(self.plan.groups, origins)
        ]

    def _rate_changes(self) -> list[str]:
        if self.saved is None:
            return ["the checkpoint is from a run without the callback, so the schedule takes over here"]
        lines = rate_changes(self.saved, self.plan)
        if self.old_scale != self.new_scale:
            lines.append(f"plateau multiplier: {self.old_scale:g} -> {self.new_scale:g}")
        if not lines and self.saved["samples"] != last_values(self.plan, self.step):
            lines.append("a callable gives other values than it did")
        return lines

    def _other_changes(self) -> list[str]:
        if self.saved is None:
            return []
        lines = hyperparameter_changes(self.saved, self.plan.hyperparameters)
        old = {name for group in self.saved["groups"] for name in group["parameters"]}
        new = {name for group in self.plan.groups for name in group.parameters}
        for verb, names in (("left", old - new), ("joined", new - old)):
            lines += [f"{len(names)} parameters have {verb} the optimizer, such as {min(names)!r}"] if names else []
        return lines

    def _bridge(self, rates_have_changed: bool) -> tuple[Bridge | None, list[str]]:
        """Go on with the checkpoint's ramp or cooldown, start a new one, or have none."""
        options, phase = self.options, self.plan.main.phase
        saved = Bridge(**self.saved["bridge"]) if self.saved and self.saved["bridge"] else None
        if saved and self.saved:
            origins = sources(self.saved, self.plan.groups)
            saved = replace(saved, groups=[saved.groups[found[0]] if found else saved.main for found in origins])
        was_cooling = saved is not None and saved.kind == "cooldown"

        if options.cooldown_from_checkpoint:
            length = phase.steps(options.cooldown_from_checkpoint, "cooldown_from_checkpoint")
            if saved and was_cooling and saved.length == length:
                return saved, []
            if self.saved:
                self._saved_plan("cooldown_from_checkpoint")
            bridge = Bridge("cooldown", self.step, length, *self._before(), self.new_scale)
            return bridge, [f"cooling down to 0 over {length} updates; the run stops at step {bridge.end}"]
        if saved and self.step < saved.end and not rates_have_changed:
            return saved, [f"going on with the cooldown; the run stops at step {saved.end}"] * was_cooling
        if options.ramps and (rates_have_changed or was_cooling):
            bridge = Bridge(
                "ramp", self.step, phase.steps(options.resume_ramp, "resume_ramp"), *self._before(), self.new_scale
            )
            return bridge, [f"ramping to the new schedule, which is reached at step {bridge.end}"]
        return None, ["leaving the checkpoint's cooldown for the schedule"] * was_cooling


def last_values(plan: RatePlan, step: int) -> list[float]:
    """What the callables gave for the last update: all that a checkpoint can keep of them."""
    return sorted({each.rate.at(max(step - 1, 0)) for each in plan.plans() if each.holds_callable})
