"""`Controller`: the one owner of an optimizer's progress and plan."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import with_details
from lightning_sched.engine import loading
from lightning_sched.engine.added_groups import report_added_group, unfrozen_parameters, with_added_groups
from lightning_sched.engine.attributes import AttributeWriter
from lightning_sched.engine.changes import changed_settings, describe_settings, ratio_changes
from lightning_sched.engine.counts import Counts, added_up, as_metrics, counting, on_every_clock, position_at
from lightning_sched.engine.edits import Request
from lightning_sched.engine.groups import Snapshot, plain_settings
from lightning_sched.engine.hindsight import check_last_update, check_other_clocks
from lightning_sched.engine.history import History
from lightning_sched.engine.hyperparameters import check_hyperparameter_names, scheduled_keys, write_hyperparameters
from lightning_sched.engine.messages import Messages
from lightning_sched.engine.optimizer_checks import check_rates
from lightning_sched.engine.optimizers import live_rates, type_name
from lightning_sched.engine.options import Options
from lightning_sched.engine.plan import Plan
from lightning_sched.engine.planner import check_plan
from lightning_sched.engine.plateau import PlateauProgress, resume_plateau, scale_of
from lightning_sched.engine.reentry import reentered_phases
from lightning_sched.engine.resume import ResumePoint, history_after, main_rate_of, reconcile
from lightning_sched.engine.scales import with_new_scales, with_saved_scales
from lightning_sched.engine.state import OptimizerState
from lightning_sched.engine.steering import with_edit
from lightning_sched.engine.unreached import UnreachedWatch
from lightning_sched.engine.values import Values
from lightning_sched.engine.warmups import with_ended_warmups, with_past_warmups
from lightning_sched.engine.writer import RateWriter
from lightning_sched.optim import keys
from lightning_sched.schedules.clocks import TIME, UPDATES, Clock, Position, name_of
from lightning_sched.schedules.outline import rises_up_to

_MOST_EMPTY_UPDATES = 100
_FIX = "Remove the code that sets it. To change one group's rate, use its lr_scale or ParamGroup(schedule=...)."


class Controller:
    """A loop calls `before_update`, makes the update, and calls `advance`. Others only read the attributes."""

    def __init__(self, snapshot: Snapshot, plan: Plan, options: Options, messages: Messages) -> None:
        self.optimizer, self.inner = snapshot.optimizer, snapshot.inner
        self.step = 0  # the number of updates made, which is the index of the coming one
        self.consumed: Counts = counting({}, plan.counted_clocks, 0)  # the tokens, samples and time of those updates
        self.plan, self.history = plan, History()
        self.plateau: PlateauProgress | None = resume_plateau(options.plateau, None)
        self.values = Values(snapshot.own_rate, snapshot.rates)  # the values that were written last
        self.is_in_charge = True
        self.claim = snapshot.new_claim()
        self._snapshot, self._configured, self._options, self._messages = snapshot, plan, options, messages
        self._writer = RateWriter(self.optimizer, [group["lr"] for group in snapshot.groups])
        self._constructed: Sequence[Mapping[str, Any]] = snapshot.groups
        self._keys_to_restore: Sequence[Collection[str]] = ()
        self._scales = _scales_of(snapshot.groups)  # the groups' `lr_scale`s that the plan has taken in
        self._resumed_from: ResumePoint | None = None
        self._unreached = UnreachedWatch(self.optimizer, self.inner, messages)
        self._has_updated = False
        self._attributes = AttributeWriter(snapshot.module, messages)
        self._consumed_before: Counts | None = None  # the counts before the last update
        self._empty_updates = 0  # the updates in a row that counted 0
        self._rises_until = 0  # the main schedule is known to rise up to this step

    def check(self) -> list[str]:
        """Return the plan's warnings, and raise `ConfigError` if it cannot work."""
        check_hyperparameter_names(self.plan)
        reentries = reentered_phases(self._resumed_from, self.plan) if self._resumed_from else []
        attributes = self._attributes.check(self.plan.values)
        as_at_the_start = replace(self.plan, warmup_ends={})  # where a warmup has ended is no mistake of the plan's
        return [*check_plan(as_at_the_start), *check_rates(self.optimizer, self.plan), *reentries, *attributes]

    def take_charge(self) -> None:
        """Replace any earlier run on this optimizer. `claim.release` undoes it."""
        self.claim.take(self.optimizer)
        self._unreached = UnreachedWatch(self.optimizer, self.inner, self._messages)
        self.claim.hooks += self._unreached.new_hooks()

    def before_update(self, follow_added_groups: bool = False) -> None:
        """Write the values of the coming update. A rate that was overwritten since the last one is put back.

        With `follow_added_groups`, the overwritten rate of an added group becomes its new ratio instead.
        """
        if not self.is_intact():
            self.adopt_changes()
            for index in self._writer.overwritten():
                self._handle_overwrite(index, follow_added_groups)
        self.write()

    def verify(self) -> None:
        """Check the rates during an update.

        An overwritten rate is now an error, since the optimizer may have read it.
        """
        if self.is_in_charge and not self.is_intact():
            self.after_update()
            self.before_update()

    def after_update(self) -> None:
        """Raise if the update may have had a rate that is not ours."""
        if not self._has_updated:
            self._has_updated = True
            self.inner.search_all_attributes()
        if self.is_in_charge and not self._writer.is_intact() and (overwritten := self._writer.overwritten()):
            raise ConfigError(f"{self._describe(overwritten[0])} {_FIX}")

    def advance(self) -> None:
        self.step += 1

    def move_to(self, step: int) -> None:
        """Set the step, for a loop that counts the updates itself."""
        self.step = step

    def count(self, clocks: Collection[Clock]) -> None:
        """From now on, count on these clocks and those that the plan needs, and on no others."""
        self.consumed = counting(self.consumed, {*self.plan.counted_clocks, *clocks}, self.step)

    def consume(self, amounts: Mapping[Clock, int]) -> None:
        """Add what an update has consumed over all ranks."""
        self._consumed_before = counting(self.consumed, amounts, self.step)
        self.consumed = added_up(self.consumed, amounts, self.step)
        empty = [clock for clock in self.plan.counted_clocks if clock != TIME and amounts[clock] == 0]
        self._empty_updates = self._empty_updates + 1 if empty else 0
        if self._empty_updates == _MOST_EMPTY_UPDATES:
            problem = f"The last {_MOST_EMPTY_UPDATES} updates had 0 {empty[0]}, so the schedule stands still"
            self._messages.warn(f"{problem}. Is the count right?")

    @property
    def position(self) -> Position:
        return position_at(self.step, self.consumed) if self.consumed else {UPDATES: self.step}

    def set_attributes(self) -> None:
        """Give the module its scheduled values. Call it between batches, and before `write`."""
        self._end_warmups()
        self._attributes.write(self.plan.value_schedules, self.position)

    def observe(self, metric: float) -> None:
        """Give the plateau a value. It ignores those from the opening warmup and from a cooldown."""
        if self.plateau and not self.plan.cooldown and not self._is_warming_up():
            self._set_plateau(self.plateau.after(metric))

    def restart_plateau(self) -> None:
        self._set_plateau(resume_plateau(self.plateau.config if self.plateau else None, None))

    def share_plateau_of(self, other: "Controller") -> None:
        self._set_plateau(other.plateau)

    def plan_with(self, request: Request, request_id: str | None = None) -> Plan:
        """The plan with this edit from the coming update on. Raise `ConfigError` if there can be none."""
        overrides = self._options.cooldown_from_checkpoint
        return with_edit(self.plan, request, self.position, scale_of(self.plateau), request_id, overrides)

    def apply(self, request: Request, request_id: str | None = None) -> None:
        plan = self.plan_with(request, request_id)
        if request.cooldown:
            self.history = self.history.closed_at(self.position, self.plan, scale_of(self.plateau))
        self.plan = plan

    def hand_over(self) -> None:
        """Let another scheduler set the rates from now on. `values` then only reports them."""
        self.is_in_charge = False
        self._writer.forget()

    def write(self) -> None:
        if self.plan.warming_up:
            self._end_warmups()
        plan = self.plan
        if self.is_in_charge:
            position = self.position
            values = plan.rates_at(position, self.plateau.scale if self.plateau else 1.0)
            if plan.hyperparameter_schedules:
                groups, scheduled = self.optimizer.param_groups, scheduled_keys(plan)
                values.hyperparameters = write_hyperparameters(plan, groups, position)
                self.claim.last_hyperparameters = [{key: group.get(key) for key in scheduled} for group in groups]
            self._writer.write(values.groups)
            if self.inner.all:
                self.inner.copy({"lr", *scheduled_keys(plan)})
        else:
            rates = live_rates(self.optimizer)
            values = Values(max(rates), rates)
        if plan.values or self.consumed:
            values.attributes, values.consumed = self._attributes.written, as_metrics(self.consumed)
        self.values = values
        self.claim.groups, self.claim.last_rates = plan.groups, values.groups

    def is_intact(self) -> bool:
        """Whether the optimizer that steps has the planned groups and scales, and the rates that were last written."""
        if self.inner.all:
            self.inner.reconnect()
            self.claim.hooks += self._unreached.new_hooks()
        return self._writer.is_intact() and not self.has_changes()

    def has_changes(self) -> bool:
        """Whether a group has been added or rescaled since the last update was prepared."""
        return _scales_of(self.optimizer.param_groups) != self._scales

    @property
    def is_finished(self) -> bool:
        limit = self.plan.limit
        if limit is None:
            return False
        return (self.step if limit.clock == UPDATES else self.consumed[limit.clock].amount) >= limit.size

    def is_past(self, share: float) -> bool:
        """Whether more than this share of the run is done."""
        limit = self.plan.limit
        return limit is not None and self.position[limit.clock] > share * limit.size

    def check_in_hindsight(self) -> None:
        """Check the plan again when the run is finished. Only then is it known how far each clock has got."""
        if self._consumed_before is not None and self.is_in_charge:
            last = position_at(self.step - 1, self._consumed_before)
            for warning in (*check_other_clocks(self.plan, last), *check_last_update(self.plan, last)):
                self._messages.warn(warning)

    def adopt_changes(self) -> None:
        """Plan the groups that have been added or rescaled, and say so."""
        old, groups = self.plan, self.optimizer.param_groups
        if not self.has_changes():
            return
        plan = self._plan_with_changes()
        check_hyperparameter_names(plan)
        self.plan, self._scales = plan, _scales_of(groups)
        if not self.is_in_charge:
            return
        if lines := ratio_changes(old, self.plan):
            self._messages.announce_often(with_details(f"From step {self.step} on:", lines), keys.LR_SCALE)
        for index in range(len(old.groups), len(groups)):
            report_added_group(self.plan, index, groups[index], self.position, scale_of(self.plateau), self._messages)

    def state(self) -> OptimizerState:
        """Return what a checkpoint keeps. This changes nothing."""
        plan = self.plan
        with suppress(ConfigError):  # the next update reports it, and a checkpoint must not be lost to it
            plan = self._plan_with_changes() if self.has_changes() else plan
        return OptimizerState(
            step=self.step,
            plan=plan,
            optimizer_type=type_name(self.optimizer),
            defaults=plain_settings(self._snapshot.defaults),
            unfrozen=unfrozen_parameters(plan, self.optimizer),
            lengths_used=plan.lengths_used,
            function_values=plan.function_values(self.step),
            consumed=self.consumed,
            history=self.history,
        )

    def resume(self, point: ResumePoint) -> list[str]:
        """Go on from a checkpoint, and return the lines that say what has changed. An error changes nothing."""
        plan, snapshot, saved = self._configured, self._snapshot, point.saved
        if saved:
            plan = with_added_groups(plan, snapshot, point.position, self.values.main, saved)
            plan = with_saved_scales(plan, saved.plan)
            changed = changed_settings(saved.plan, plan)
        else:
            plan = with_added_groups(plan, snapshot, point.position, main_rate_of(point.loaded_rates, plan))
            changed = loading.settings_unlike_loaded(snapshot, [name for name, _ in plan.hyperparameter_schedules])
        self.plan, self.plateau, lines = reconcile(point, plan, self._options, describe_settings(plan, changed))
        self.step, self._rises_until, self._resumed_from = point.step, 0, point
        self.history = history_after(point, self.plan, self.plateau)
        self.consumed = counting(point.consumed, {*self.plan.counted_clocks, *point.consumed}, point.step)

        added = zip(self.optimizer.param_groups[len(snapshot.groups) :], plan.groups[len(snapshot.groups) :])
        self._constructed = [*snapshot.groups, *({**live, **group.settings} for live, group in added)]
        self._constructed = [
            settings if group.constructed_ratio is None else {**settings, keys.LR_SCALE: group.ratio}
            for settings, group in zip(self._constructed, self.plan.groups)
        ]
        # The loaded groups also hold the last values of the hyperparameters that the saved plan scheduled.
        stale = scheduled_keys(saved.plan) if saved else set()
        keeps_saved = self._options.on_resume == "checkpoint"
        self._keys_to_restore = [stale if keeps_saved else {*stale, *settings} for settings in changed]
        self._attributes.forget()
        self.restore_settings()
        return lines

    def restore_settings(self) -> None:
        """Loading the optimizer overwrites its settings. Put back those that the resume has decided on."""
        self.inner.reconnect()
        loading.overwrite_settings(self.optimizer, self._constructed, self._keys_to_restore)
        self.inner.copy({key for restored in self._keys_to_restore for key in restored})
        self._scales = _scales_of(self._constructed)

    def _set_plateau(self, plateau: PlateauProgress | None) -> None:
        if scale_of(plateau) != scale_of(self.plateau):
            self.history = self.history.closed_at(self.position, self.plan, scale_of(self.plateau))
        self.plateau = plateau

    def _plan_with_changes(self) -> Plan:
        position = self.position
        plan = with_added_groups(self.plan, self._snapshot, on_every_clock(position), self.values.main)
        for clock in plan.clocks - {UPDATES}:
            if clock not in self.consumed or self.consumed[clock].since:
                raise ConfigError(f"an added group has a schedule in {name_of(clock)}, which this run has not counted")
        plan, _ = with_past_warmups(plan, position, self.plan)
        return with_new_scales(plan, self._scales, _scales_of(self.optimizer.param_groups), position)

    def _end_warmups(self) -> None:
        if not self.is_finished:
            self.plan, news = with_ended_warmups(self.plan, self.position)
            for line in news:
                self._messages.announce(line)

    def _handle_overwrite(self, index: int, follow_added_groups: bool) -> None:
        group = self.plan.groups[index]
        if follow_added_groups and group.added and self.values.main:
            ratio = float(self.optimizer.param_groups[index]["lr"]) / self.values.main
            self.plan = self.plan.with_group(index, replace(group, ratio=ratio), self.position)
        else:
            topic = f"overwritten rates of {id(self)}"
            self._messages.warn(f"{self._describe(index)} The schedule's rate is put back. {_FIX}", topic)

    def _describe(self, index: int) -> str:
        return (
            f"At step {self.step} something other than {self._messages.owner} overwrote the rate of group "
            f"{self.plan.groups[index].name}: {self.values.groups[index]:g} became "
            f"{float(self.optimizer.param_groups[index]['lr']):g}."
        )

    def _is_warming_up(self) -> bool:
        """Whether every update so far, and the coming one, has a higher rate than the one before it."""
        main, position = self.plan.main, self.position
        if main.opening and main.warmup_end is None and not main.opening.is_over(position):
            return True
        resolved = main.opening.ended_at(position) if main.opening and main.warmup_end is None else main.resolved
        if main.clock != UPDATES:
            return rises_up_to(resolved, position[main.clock])
        rate, total = resolved.rate, resolved.total_steps
        step = min(self.step, total - 1) if total else self.step
        while self._rises_until < step and rate.at(self._rises_until + 1) > rate.at(self._rises_until):
            self._rises_until += 1
        return self._rises_until == step > 0


def _scales_of(groups: Sequence[Mapping[str, Any]]) -> list[Any]:
    return [group.get(keys.LR_SCALE) for group in groups]
