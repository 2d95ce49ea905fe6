"""`Controller`: the one owner of an optimizer's progress and plan, and the one writer of its values."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

from torch import Tensor
from torch.optim import LBFGS

from lightning_sched.config.errors import ConfigError, Messages, printable, shown, with_details
from lightning_sched.engine import loading
from lightning_sched.engine.groups import (
    Attachment,
    MainRate,
    Snapshot,
    late_parameters,
    plain_settings,
    report_added_group,
    still_frozen,
    with_added_groups,
)
from lightning_sched.engine.optimizers import (
    check_group_keys,
    check_rates,
    live_rates,
    second_scheduler_error,
    type_name,
    why_its_rate_is_fixed,
)
from lightning_sched.engine.values import AttributeWriter, OwnTensors, write_hyperparameters
from lightning_sched.optim import keys
from lightning_sched.plan.end_checks import check_last_update, check_other_clocks
from lightning_sched.plan.guard import GuardProgress
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import BETAS, Plan, Transition, Values, main_peak, peak_rates
from lightning_sched.plan.planner import (
    Lengths,
    check_hyperparameter_names,
    check_plan,
    reentered_phases,
    with_ended_warmups,
    with_finished_warmups,
    with_new_scales,
)
from lightning_sched.plan.plateau import PlateauProgress
from lightning_sched.plan.resume import (
    ResumePoint,
    changed_settings,
    describe_settings,
    history_after,
    if_the_pace_changes,
    length_changes,
    main_rate_of,
    ratio_changes,
    reconcile,
    refuse_a_ramp_past_the_end,
    stay_released,
    with_past_warmups,
    with_saved_scales,
)
from lightning_sched.plan.state import (
    Counts,
    History,
    OptimizerState,
    PerUpdate,
    Release,
    added_up,
    as_metrics,
    counting,
    may_fit,
    on_every_clock,
    paces_of,
    position_at,
    scale_of,
)
from lightning_sched.schedules.durations import TIME, UPDATES, Amount, Clock, Position, name_of
from lightning_sched.schedules.resolved import rises_up_to

_MOST_EMPTY_FIRST_UPDATES, _MOST_EMPTY_UPDATES = 10, 100
_UPDATES_BETWEEN_AUDITS = 100
_RECENT_UPDATES = 5
_FIX = (
    "Remove the code that sets it, or call release() first. To change one group's rate, use its lr_scale or "
    "ParamGroup(schedule=...)."
)


class Controller:
    """Only its engine calls what changes it. It looks the groups up each time, since a load replaces them."""

    def __init__(self, snapshot: Snapshot, attachment: Attachment, plan: Plan, messages: Messages) -> None:
        self.optimizer, self.snapshot, self.attachment = snapshot.optimizer, snapshot, attachment
        self.step = 0  # the number of updates made, which is the index of the coming one
        self.consumed: Counts = {}  # the tokens, samples and time of those updates
        self.plan, self.history, self.plateau_scale = plan, History(), 1.0
        self.values = Values(snapshot.own_rate, snapshot.rates)  # the values that were written last
        self.before_cooldown: OptimizerState | None = None  # as it was when an edit began one
        self.guard_progress = GuardProgress()
        self.is_in_charge = True
        self.released_at: int | None = None  # the step of `release`. Lightning's SWA takes over without it
        self.fixed_because = why_its_rate_is_fixed(self.optimizer)  # the error for any change of the rate
        self._messages, self._wrapper = messages, snapshot.wrapper
        self._constructed: Sequence[Mapping[str, Any]] = snapshot.groups
        self._keys_to_restore: Sequence[Collection[str]] = ()
        self._replaced_plan: Plan | None = None  # by a resume, or by a new length
        self._attributes: AttributeWriter | None = None
        self._consumed_before: Counts | None = None  # the counts before the last update
        self._recent: deque[Position] = deque(maxlen=_RECENT_UPDATES)  # after each, so the slow first is left out
        self.is_on_trial = False  # its new ramp or cooldown is checked once the run's pace is known
        self.growths = {Fraction(1)}  # of an update, by the accumulations that are planned
        self.next_audit = 0  # the step at which the parameters are looked at
        self._empty_updates = 0  # the updates in a row that counted 0
        self._rises_until = 0  # the main schedule is known to rise up to this step
        self._has_searched = self._wrapper is None  # for inner optimizers, after the first update
        self._has_extras = True  # any change sets it, and the next `write` then finds out
        # What the groups are expected to hold.
        self._rates: Sequence[Any] = []
        self._scales = _scales_of(snapshot.groups)
        self._tensors: dict[int, Tensor] = {}  # the rates that are filled in place, by their group's index
        self._settings: OwnTensors = {}  # likewise the hyperparameters
        self._versions: dict[int, int] = {}
        self._note_tensors(snapshot.groups, 0)

    def check(self) -> list[str]:
        """Return the plan's warnings, and raise `ConfigError` if it cannot work."""
        if self.released_at is not None:
            return []
        earlier = self._replaced_plan
        check_hyperparameter_names(self.plan)
        if self._wrapper:
            self._wrapper.refuse_a_hidden_optimizer()
        reentries = reentered_phases(self.plan, earlier, on_every_clock(self.position)) if earlier else []
        if self.plan.values:
            self._attribute_writer().check(self.plan.values)
        as_at_the_start = replace(self.plan, warmup_ends={})  # where a warmup has ended is no mistake of the plan's
        return [*check_plan(as_at_the_start), *check_rates(self.optimizer, self.plan), *reentries]

    def take_charge(self) -> None:
        """Replace any earlier run on this optimizer."""
        self.attachment.take(self.snapshot)
        self.attachment.remove_hooks()
        self._set_plan(self.plan)
        if self._wrapper:
            self.attachment.hooks += self._wrapper.attach()

    def hand_over(self) -> None:
        """Let others set the groups from now on. `values` then only reports their rates."""
        self.is_in_charge, self._has_extras = False, True
        if self._wrapper:
            self._wrapper.is_scheduled = False

    def release(self) -> None:
        if self.released_at is None:
            self.released_at = self.step
        self.hand_over()

    # One update

    def is_intact(self) -> bool:
        """The one comparison: whether the groups are the planned ones, and hold just what was written last."""
        if self._wrapper and (self._wrapper.all or self._wrapper.lookout):
            self.attachment.hooks += self._wrapper.follow(self.step)
        groups, rates, scales = self.optimizer.param_groups, self._rates, self._scales
        if len(groups) != len(rates):
            return False
        index = 0  # `zip` and `enumerate` would each take longer than one group does
        for group in groups:
            now, rate = group["lr"], rates[index]
            if (now is not rate and now != rate) or group.get("lr_scale") != scales[index]:
                return False
            if "initial_lr" in group and not self.snapshot.has_own_mark:
                return False
            index += 1  # noqa: SIM113
        return not ((self._tensors or self.attachment.last_hyperparameters) and self.overwritten())

    def before_update(self) -> None:
        """Write the values of the coming update. Whatever else has written them since the last one is overruled."""
        if not self.is_in_charge:
            with suppress(ConfigError):  # an added group is planned only for its name in the logs
                self.adopt_changes()
        elif not self.is_intact():
            self.adopt_changes()
            self._report_other_writers()
        self.write()

    def verify(self) -> None:
        """Check once more within the update, when the gradients are there."""
        if not self.is_in_charge:
            self.before_update()  # which reads the rates, for the logs
        elif not self.is_intact():
            if isinstance(self.optimizer, LBFGS) or self.snapshot.wraps_others:  # it may have read its rate already
                self.after_update()
            self.before_update()

    def write(self) -> None:
        if self._has_extras:
            self._write_with_extras()
            return
        # Most runs have only a number to write for each group, and this is all that their updates pay for.
        self.values = self.plan.rates_at({UPDATES: self.step}, self.plateau_scale)
        rates = self._rates = self.attachment.last_rates = self.values.groups
        groups, index = self.optimizer.param_groups, 0
        for rate in rates:
            groups[index]["lr"] = rate
            index += 1  # noqa: SIM113

    def set_attributes(self) -> None:
        """Give the module its scheduled values. Call it between batches, and before `write`."""
        self._end_warmups()
        self._attribute_writer().write(self.plan.value_schedules, self.position)

    def put_back_attributes(self) -> None:
        if self._attributes and self.released_at is None:
            self._attributes.put_back()

    def after_update(self) -> None:
        """Raise if the update may have had a value that is not ours. It is too late to put that back."""
        if not self._has_searched and self._wrapper:
            self._has_searched = self._has_extras = True
            self._wrapper.search_all_attributes()
        if self.step >= self.next_audit:
            self._audit()
        may_differ = self._has_extras or [group["lr"] for group in self.optimizer.param_groups] != self._rates
        if may_differ and self.is_in_charge and not self.is_intact():
            for index, key in self.overwritten():
                raise ConfigError(f"{self._describe(index, key)} {_FIX}")

    def check_attributes(self) -> None:
        if self._attributes and self.is_in_charge:
            self._attributes.refuse_another_writer()

    def count(self, clocks: Collection[Clock]) -> None:
        """From now on, count on these clocks and on no others."""
        self.consumed, self._has_extras = counting(self.consumed, clocks, self.step), True
        self._recent.clear()

    def consume(self, amounts: Mapping[Clock, int]) -> None:
        """Add what the last update has consumed over all ranks."""
        self._consumed_before = counting(self.consumed, amounts, self.step - 1)
        self.consumed, self._has_extras = added_up(self.consumed, amounts, self.step - 1), True
        if not self._recent or self._recent[-1][UPDATES] < self.step:  # a batch may step only another optimizer
            self._recent.append(self.position)
        empty = [clock for clock in self.plan.counted_clocks if clock != TIME and amounts[clock] == 0]
        self._empty_updates = self._empty_updates + 1 if empty else 0
        if self._empty_updates == _MOST_EMPTY_FIRST_UPDATES and not self.consumed[empty[0]].amount:
            problem = f"the first {self._empty_updates} updates had 0 {empty[0]}, so the schedule would stand still"
            raise ConfigError(f"{problem}; fix the count")
        if self._empty_updates == _MOST_EMPTY_UPDATES:
            problem = f"The last {_MOST_EMPTY_UPDATES} updates had 0 {empty[0]}, so the schedule stands still"
            self._messages.warn(f"{problem}. Is the count right?")

    @property
    def fills_other_values_on_cuda(self) -> bool:
        """Whether a CUDA graph would follow the scheduled values other than the rate."""
        places = [
            (index, name)
            for name, only in self.plan.hyperparameter_schedules
            for index, group in enumerate(self.optimizer.param_groups)
            if only in (None, index) and (name in group or (name in BETAS and "betas" in group))
        ]
        are_filled = all(place in self._settings and self._settings[place].is_cuda for place in places)
        return are_filled and self._attribute_writer().are_on_cuda(self.plan.values)

    # Where the run is

    @property
    def position(self) -> Position:
        return position_at(self.step, self.consumed) if self.consumed else {UPDATES: self.step}

    @property
    def is_finished(self) -> bool:
        limit = self.plan.limit
        if limit is None:
            return False
        return (self.step if limit.clock == UPDATES else self.consumed[limit.clock].amount) >= limit.size

    @property
    def is_spent(self) -> bool:
        return self.is_finished and not any(self.plan.rates_at(self.position, self.plateau_scale).groups)

    @property
    def has_its_last_values(self) -> bool:
        """Whether every schedule is already where it would be at the last of the planned updates."""
        now, last = self.position, {**self.position, UPDATES: (self.plan.end or self.step + 1) - 1}
        with suppress(ConfigError, LookupError):  # a function need not have a value there
            return all(each.at(now) == each.at(last) for each in self.plan.all_schedules)
        return False

    def is_warming_up(self) -> bool:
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

    def would_rise_again(self) -> bool:
        """Whether the update after the coming one has a higher rate, other than in the opening warmup."""
        later = self.plan.rates_at({**self.position, UPDATES: self.step + 1}, self.plateau_scale)
        return later.main > self.values.main and not self.is_warming_up()

    def is_past(self, share: float) -> bool:
        """Whether more than this share of the run is done."""
        limit = self.plan.limit
        return limit is not None and self.position[limit.clock] > share * limit.size

    @property
    def knows_its_pace(self) -> bool:
        return len(self._recent) == _RECENT_UPDATES

    @property
    def _paces(self) -> list[PerUpdate]:
        return paces_of(self._recent, self.consumed, self.growths)

    def refuse_a_cut_ramp(self) -> None:
        refuse_a_ramp_past_the_end(self.plan, self.position, self._paces)

    def refuse_a_cut_cooldown(self, cooldown: Transition, allowed: float, limits: str) -> None:
        """The Trainer's `limits` allow so many more updates."""
        if allowed == math.inf:
            return
        end, limit = Amount(cooldown.end, cooldown.clock), Amount(self.step + max(int(allowed), 0), UPDATES)
        if not may_fit(end, limit, self.position, self._paces):
            left = Amount(end.size - self.position[end.clock], end.clock)
            needed = f"{left.size} more updates" if end.clock == UPDATES else f"another {left}"
            problem = f"the cooldown needs {needed}, but the Trainer's {limits} allow {limit.size - self.step} updates"
            raise ConfigError(
                f"{problem}; shorten it, or raise them{if_the_pace_changes(cooldown, limit)}", cooldown.key
            )

    def check_at_the_end(self) -> None:
        """Check the plan again when the run is finished. Only then is it known how far each clock has got."""
        if self._consumed_before is not None and self.is_in_charge:
            last = position_at(self.step - 1, self._consumed_before)
            for warning in (*check_other_clocks(self.plan, last), *check_last_update(self.plan, last)):
                self._messages.warn(warning)
            if (ramp := self.plan.transition) and not ramp.is_over(self.position):
                self._messages.warn(f"The ramp did not finish: the run has ended before {ramp.end_place}.")

    def state(self) -> OptimizerState:
        """Return what a checkpoint keeps. This changes nothing."""
        plan = self.plan
        release = None if self.released_at is None else Release(self.released_at, live_rates(self.optimizer))
        with suppress(ConfigError):  # the next update reports it, and a checkpoint must not be lost to it
            plan = self._plan_with_changes() if self.has_changes() else plan
        return OptimizerState(
            step=self.step,
            plan=plan,
            optimizer_type=type_name(self.optimizer),
            defaults=plain_settings(self.snapshot.defaults),
            unfrozen=[name for name, each in late_parameters(plan, self.snapshot).items() if each.requires_grad],
            lengths_used=plan.lengths_used,
            function_values=plan.function_values(release.step if release else self.step),
            consumed=self.consumed,
            history=self.history,
            release=release,
            values=self._attribute_writer().present(plan.values) if plan.values else {},
            guard=self.guard_progress,
            is_on_trial=self.is_on_trial,
        )

    # Changes

    def has_changes(self) -> bool:
        """Whether a group has been added or rescaled since the last update was prepared."""
        return _scales_of(self.optimizer.param_groups) != self._scales

    def new_scales(self) -> dict[int, Any]:
        """The `lr_scale`s that have been set since then, by their group's index."""
        pairs = enumerate(zip(_scales_of(self.optimizer.param_groups), self._scales))
        return {index: now for index, (now, planned) in pairs if now not in (None, planned)}

    def adopt_changes(self) -> None:
        """Plan the groups that have been added or rescaled, and say so."""
        old, groups = self.plan, self.optimizer.param_groups
        if not self.has_changes():
            return
        plan = self._plan_with_changes()
        check_hyperparameter_names(plan)
        self._set_plan(plan)
        self._scales = _scales_of(groups)
        self._note_tensors(groups, len(old.groups))
        if not self.is_in_charge:
            return
        if lines := ratio_changes(old, self.plan):
            self._messages.announce_often(with_details(f"From step {self.step} on:", lines), keys.LR_SCALE)
        for index in range(len(old.groups), len(groups)):
            check_group_keys(groups[index], self.optimizer)
            report_added_group(self.plan, index, groups[index], self.position, self.plateau_scale, self._messages)

    @contextmanager
    def showing_peaks(self) -> Iterator[None]:
        """For a moment between updates, each group holds the highest rate that it gets from now on."""
        peaks = peak_rates(self.plan, self.position, self.plateau_scale) if self.is_in_charge else ()
        shown, known = [], len(self.optimizer.param_groups)
        for group, peak, now in zip(self.optimizer.param_groups, peaks, self.values.groups):
            rate = group["lr"]
            group["lr"] = rate * 0 + max(peak, now)  # a tensor stays one
            shown.append((group, group["lr"], rate))
        try:
            yield
        finally:
            self.snapshot.added_at_peaks.update(range(known, len(self.optimizer.param_groups)))
            for group, peak, rate in shown:
                group["lr"] = rate if group["lr"] is peak else group["lr"]

    def replan(self, lengths: Lengths) -> None:
        """Go on as a resume with these lengths would."""
        before, old, position = self.state(), self.plan, self.position
        plan, kept = with_finished_warmups(replace(old, **lengths), old, position)
        if (ramp := plan.transition) and ramp.clock == UPDATES and ramp.start < (plan.end or 0) < ramp.end:
            plan = replace(plan, transition=replace(ramp, length=(plan.end or 0) - ramp.start))
        if lines := length_changes(before, plan, plan.all_schedules) + kept:
            self._close_stage()
            rates = " -> ".join(f"{each.rates_at(position, self.plateau_scale).main:.6g}" for each in (old, plan))
            heading = f"The run has another length than its data or its limits said. From step {self.step} on:"
            self._messages.announce_often(with_details(heading, [*lines, f"rate: {rates}"]), "the length")
        self._set_plan(plan)
        self._rises_until, self._replaced_plan = 0, old
        for warning in self.check() if lines else ():
            self._messages.warn(warning, warning.partition(":")[0])

    def rescale(self, plateau_scale: float) -> None:
        if plateau_scale != self.plateau_scale:
            self._close_stage()
            self.plateau_scale = plateau_scale

    def apply(self, edited: Plan) -> None:
        """Go on with a plan that has one more edit."""
        if edited.edits[-1].kind == "cooldown":
            self.before_cooldown = self.before_cooldown or self.state()
            self._close_stage()
            # A refusal would end the run, while a request from outside must only be declined.
            self.is_on_trial = bool(self.consumed) and not (self._recent or edited.edits[-1].request_id)
        self.plan = edited

    def resume(self, point: ResumePoint, plan: Plan, options: Options) -> tuple[PlateauProgress | None, list[str]]:
        """Go on from a checkpoint with the configured `plan`. An error changes nothing.

        Return the plateau to go on with, and the lines that say what has changed.
        """
        snapshot, saved, known = self.snapshot, point.saved, len(self.plan.groups)
        if saved:
            plan = with_added_groups(plan, snapshot, point.position, self._main_rate(plan, point.position), saved)
            plan = with_saved_scales(plan, saved.plan)
            changed = changed_settings(saved.plan, plan)
        else:
            rate = main_rate_of(point.loaded_rates, plan)  # that run's groups keep their ratios
            plan = with_added_groups(plan, snapshot, point.position, MainRate(rate, rate))
            changed = loading.settings_unlike_loaded(snapshot, [name for name, _ in plan.hyperparameter_schedules])
        release, settings_lines = saved and saved.release, describe_settings(plan, changed)
        if saved and release:
            (plan, lines), plateau = stay_released(saved, release.step, plan, options, settings_lines), point.plateau
        else:
            plan, plateau, lines = reconcile(point, plan, options, settings_lines)
        to_unfreeze = still_frozen(plan, snapshot, saved.unfrozen if saved else ())
        self._set_plan(plan)
        self.step, self.consumed, self.plateau_scale = point.step, point.consumed, scale_of(plateau)
        self.history, self._rises_until = history_after(point, plan, plateau), 0
        self._replaced_plan = saved.plan if saved else None
        is_new = plan.transition and (plan.transition.starts_at(point.position) or (saved and saved.is_on_trial))
        self.is_on_trial = bool(is_new and plan.counted_clocks)
        self.guard_progress = saved.guard if saved else GuardProgress()
        self._attributes = None  # the checkpoint may have set them
        self.is_in_charge, self.released_at = not release, release.step if release else None
        if self._wrapper:
            self._wrapper.is_scheduled = self.is_in_charge
        if saved and release:
            self._attribute_writer().restore(saved.values, plan.values)
        self._note_tensors(self.optimizer.param_groups, known)
        for tensor in to_unfreeze.values():  # the program may have done that only once
            tensor.requires_grad_()
        if to_unfreeze:
            others = f" and {len(to_unfreeze) - 1} more" if len(to_unfreeze) > 1 else ""
            lines = [*lines, f"unfrozen, as in the saved run: {printable(min(to_unfreeze))}{others}"]

        added = zip(self.optimizer.param_groups[len(snapshot.groups) :], plan.groups[len(snapshot.groups) :])
        constructed = [*snapshot.groups, *({**live, **group.settings} for live, group in added)]
        self._constructed = [
            settings if group.constructed_ratio is None else {**settings, keys.LR_SCALE: group.ratio}
            for settings, group in zip(constructed, plan.groups)
        ]
        # The loaded groups also hold the last values of the hyperparameters that the saved plan scheduled.
        stale = saved.plan.scheduled_keys if saved else set()
        keeps_saved = options.on_resume == "checkpoint"
        self._keys_to_restore = [stale if keeps_saved else {*stale, *settings} for settings in changed]
        return plateau, lines

    def restore_settings(self) -> None:
        """Loading the optimizer overwrites its settings. Put back those that the resume has decided on."""
        self.snapshot.reconnect()
        restored = self._keys_to_restore if self.is_in_charge else [()] * len(self._constructed)
        loading.overwrite_settings(self.optimizer, self._constructed, restored)
        if self._wrapper:
            self._wrapper.copy({key for each in restored for key in each})
            self._wrapper.refuse_a_hidden_optimizer()
        self._scales, self.attachment.last_hyperparameters = _scales_of(self._constructed), ()

    def _audit(self) -> None:
        """Look at the parameters after the first two updates, and then now and again, or for as long as none trains."""
        self.next_audit = self.step + (_UPDATES_BETWEEN_AUDITS if self.next_audit else 1)
        if self.is_in_charge:
            self.snapshot.check_parameters(self._messages)
            self.next_audit = self.step + 1 if self.snapshot.idle_updates else self.next_audit

    def _set_plan(self, plan: Plan) -> None:
        self.plan, self.attachment.ratios, self._has_extras = plan, [group.ratio for group in plan.groups], True

    def _close_stage(self) -> None:
        self.history = self.history.closed_at(self.position, self.plan, self.plateau_scale)

    def _write_with_extras(self) -> None:
        if self.plan.warming_up:
            self._end_warmups()
        plan, groups = self.plan, self.optimizer.param_groups
        if self.is_in_charge:
            self.values = plan.rates_at(self.position, self.plateau_scale)
            self._rates = self.attachment.last_rates = self.values.groups
            if self._tensors:
                self._fill_tensors()
            for group, rate in zip(groups, self._rates):
                group["lr"] = rate
            if plan.scheduled_keys:
                self.values.hyperparameters = write_hyperparameters(plan, groups, self.position, self._settings)
                written = [{key: group.get(key) for key in plan.scheduled_keys} for group in groups]
                self.attachment.last_hyperparameters = written
            if self._wrapper:
                self._wrapper.copy({"lr", *plan.scheduled_keys})
        else:
            rates = live_rates(self.optimizer)
            self.values = Values(max(rates), rates)
        self.values.attributes = self._attributes.written if self._attributes else ()
        self.values.consumed = as_metrics(self.consumed) if self.consumed else ()
        extras = (self._tensors, plan.scheduled_keys, plan.values, self.consumed, self._wrapper and self._wrapper.all)
        self._has_extras = any(extras) or not self.is_in_charge

    def _plan_with_changes(self) -> Plan:
        position = self.position
        plan = with_added_groups(
            self.plan, self.snapshot, on_every_clock(position), self._main_rate(self.plan, position)
        )
        for clock in plan.clocks - {UPDATES}:
            if clock not in self.consumed or self.consumed[clock].since:
                raise ConfigError(f"an added group has a schedule in {name_of(clock)}, which this run has not counted")
        plan, _ = with_past_warmups(plan, position, self.plan)
        return with_new_scales(plan, self._scales, _scales_of(self.optimizer.param_groups), position)

    def _main_rate(self, plan: Plan, position: Position) -> MainRate:
        now, has_grown = self.values.main, len(self.optimizer.param_groups) > len(plan.groups)
        return MainRate(now, max(now, main_peak(plan, position, self.plateau_scale)) if has_grown else now)

    def _end_warmups(self) -> None:
        if not self.is_finished:
            self.plan, news = with_ended_warmups(self.plan, self.position)
            for line in news:
                self._messages.announce(line)

    def _attribute_writer(self) -> AttributeWriter:
        self._attributes = self._attributes or AttributeWriter(self.snapshot.module, self._messages)
        return self._attributes

    def _note_tensors(self, groups: Sequence[Mapping[str, Any]], start: int) -> None:
        """Each group whose rate is a tensor gets its own, since a shared one would give them all one value."""
        taken = set(map(id, self._tensors.values()))
        for index, group in enumerate(groups[start:], start):
            if isinstance(rate := group["lr"], Tensor):
                self._tensors[index] = rate.clone() if id(rate) in taken else rate
                taken.add(id(rate))

    def _fill_tensors(self) -> None:
        filled = {index: tensor.fill_(self._rates[index]) for index, tensor in self._tensors.items()}
        self._versions = {index: tensor._version for index, tensor in filled.items()}
        self._rates = [filled.get(index, rate) for index, rate in enumerate(self._rates)]

    def overwritten(self) -> list[tuple[int, str]]:
        """The groups and keys that do not hold what was written. Our tensors are not read: that would sync."""
        groups = self.optimizer.param_groups
        written = [{"lr": rate} for rate in self._rates]
        for own, hyperparameters in zip(written, self.attachment.last_hyperparameters):
            own.update(hyperparameters)
        filled = [(index, "lr") for index, seen in self._versions.items() if self._tensors[index]._version != seen]
        return filled + [
            (index, key)
            for index, (group, own) in enumerate(zip(groups, written))
            for key, value in own.items()
            if group.get(key) is not value and group.get(key) != value
        ]

    def _report_other_writers(self) -> None:
        if self.snapshot.has_a_scheduler:
            raise second_scheduler_error(self._messages)
        for index, key in self.overwritten():
            group = self.plan.groups[index]
            if key == "lr" and self.snapshot.follows_added_groups and group.added and self.values.main:
                ratio = float(self.optimizer.param_groups[index]["lr"]) / self.values.main
                self._set_plan(self.plan.with_group(index, replace(group, ratio=ratio), self.position))
            else:
                notice = f"{self._describe(index, key)} The scheduled value is put back. {_FIX}"
                self._messages.warn(notice, f"overwritten values of {id(self)}")

    def _describe(self, index: int, key: str) -> str:
        now, name = self.optimizer.param_groups[index][key], self.plan.groups[index].name
        if key == "lr":
            change = f"overwrote the rate of group {name}: {self.values.groups[index]:g} became {float(now):g}"
        else:
            written = self.attachment.last_hyperparameters[index][key]
            change = f"overwrote the {key} of group {name}: {written} became {shown(now)}"
        return f"At step {self.step} something other than {self._messages.owner} {change}."


def _scales_of(groups: Sequence[Mapping[str, Any]]) -> list[Any]:
    return [group.get(keys.LR_SCALE) for group in groups]
