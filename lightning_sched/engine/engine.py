"""`Engine`: the one owner of a run. An adapter says when things happen, and supplies the `Ranks`."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, get_args

from torch.nn import Module
from torch.optim import Optimizer

from lightning_sched import integrations
from lightning_sched.config.errors import ConfigError, Key, Messages, Phrase, as_table, with_details
from lightning_sched.engine import loading
from lightning_sched.engine.control import Control, RequestReader
from lightning_sched.engine.controller import Controller
from lightning_sched.engine.groups import GROUP_COLUMNS, Attachment, Snapshot
from lightning_sched.engine.meter import Meter
from lightning_sched.engine.monitor import Monitor
from lightning_sched.engine.optimizers import check_optimizer, frozen_of, join_through_wrappers, second_scheduler_error
from lightning_sched.engine.ranks import Ranks
from lightning_sched.engine.ratios import check_ratios, multiplies_two_rates
from lightning_sched.plan.edits import Request, with_edit
from lightning_sched.plan.options import Options
from lightning_sched.plan.plan import Edit, Plan, Transition, Values
from lightning_sched.plan.planner import (
    DRIFT,
    Epochs,
    Lengths,
    RemainingRun,
    for_each_optimizer,
    given_lengths,
    make_plan,
    options_for,
    run_lengths,
)
from lightning_sched.plan.plateau import PlateauProgress, resume_plateau
from lightning_sched.plan.resume import ResumePoint
from lightning_sched.plan.state import OptimizerState, State, added_up, as_data, scale_of
from lightning_sched.schedules.base import Constant
from lightning_sched.schedules.durations import UPDATES, Amount, Clock
from lightning_sched.schedules.resolved import LENGTHS

# The lengths that an adapter derives for a run which has made so many updates.
DeriveLengths = Callable[[int], Lengths]

RANKS_DIFFER = (
    "the ranks have different schedules, run lengths or group ratios, so their weights would drift apart; give every "
    "rank the same settings"
)
_WHY_IT_FELL_SHORT = {  # by the limit that has ended the run
    None: "It was stopped early, as by a callback.",
    "max_time": "Its max_time is used up; resume it with a larger one.",
}


class Engine:
    """Construct it while the optimizers are as they were built. Then `start` or `resume` it, and `take_charge`.

    Around each update, an adapter calls `before_update`, `count_update` and `after_update`.
    """

    def __init__(
        self,
        messages: Messages,
        options: Options,
        schedules: Any,
        optimizers: Sequence[Optimizer],
        module: Module | None,
        ranks: Ranks,
        holder: object = None,
    ) -> None:
        """`schedules` is one for all optimizers, or a tuple. For `holder`, see `Snapshot`."""
        self.messages, self.options, self.ranks = messages, options, ranks
        self._schedules = for_each_optimizer(schedules, len(optimizers), "schedule")
        self._is_listed = isinstance(schedules, tuple)
        self._refuse_unused_hyperparameters()
        self.snapshots: dict[int, Snapshot] = {}  # these three by the index of each optimizer that has a schedule
        self.attachments: dict[int, Attachment] = {}
        self.controllers: dict[int, Controller] = {}
        for index, optimizer in enumerate(optimizers):
            if self._schedules[index] is not None:
                groups = integrations.with_the_models_parameters(holder or optimizer, optimizer.param_groups)
                check_optimizer(optimizer, messages, [each for group in groups for each in group["params"]])
                self.snapshots[index], self.attachments[index] = Snapshot(optimizer, module, holder), Attachment()
                if self.snapshots[index].has_a_scheduler:
                    raise second_scheduler_error(messages)
                self.snapshots[index].run_optimizers = optimizers
                join_through_wrappers(self.snapshots[index].sharing_its_groups)
            if frozen := frozen_of(optimizer):
                frozen.siblings = list(map(weakref.ref, optimizers))
        self.plateau: PlateauProgress | None = None
        self.epochs = Epochs()
        self.meter: Meter | None = None
        self.monitors: dict[int, Monitor] = {}  # if there is a guard, or diagnostics
        # Raises for a cooldown that the loop would cut short or prolong.
        self.check_cooldown: Callable[[Controller, Transition], None] | None = None
        # Has a checkpoint saved after this update, and returns its path.
        self.promise_checkpoint: Callable[[], Path] | None = None
        self._postponed: list[Request] = []  # until the update that is under way has been counted
        self._latest: list[tuple[Edit, Request]] = []  # the edits of one step
        self._reader: RequestReader | None = None
        self.compares_edits = True  # with those of the other ranks, if they are known to be in step
        self._to_compare: list[tuple[int, Request]] = []  # the edits from code, each with its step
        self.resumed_at: int | None = None
        self.has_stopped = False  # whether `should_stop` has stopped the loop

    # Before the first update

    def start(self, derive: DeriveLengths, counted: Collection[Clock] = ()) -> None:
        """Plan a new run. It counts the clocks that its schedules need, and those that are `counted` anyway."""
        for index in self.snapshots:
            plan = self._configured(index, derive(0), None)
            self._check_ratios(index, plan)
            controller = self._add_controller(index, plan)
            controller.count(get_args(Clock))  # nothing is consumed yet, so a group added by now may use any clock
            controller.adopt_changes()
        self.restart_plateau()
        self._start_counting(counted, {})

    def resume(
        self, state: State, points: Mapping[int, ResumePoint], derive: DeriveLengths, counted: Collection[Clock] = ()
    ) -> list[str]:
        """Go on from a checkpoint, and return what to announce."""
        news: list[str] = []
        self.epochs.real, self.epochs.last = state.real_epoch, state.latest_epoch
        for index, point in points.items():
            plan = self._configured(index, derive(point.step), point.saved)
            if index not in self.controllers and not (point.saved and _keeps_the_ratios(plan, point.saved.plan)):
                self._check_ratios(index, plan)
            controller = self.controllers.get(index) or self._add_controller(index, plan)
            self.plateau, lines = controller.resume(point, plan, self._options_for(index))
            controller.restore_settings()
            if lines:
                which = f" optimizer {index}" if len(self._schedules) > 1 else ""
                news.append(with_details(f"{self.messages.owner} resumes{which} at step {point.step}:", lines))
        self.resumed_at = self.first.step
        self._latest = [each for each in self._latest if each[0] in self.first.plan.edits]
        self._postponed, self._to_compare = [], []
        self.stop_watching()
        self._start_counting(counted, state.uncounted)
        return news

    def fitted(self, index: int, saved: OptimizerState, obstacle: str | None = None) -> OptimizerState:
        """Refuse a saved state that this optimizer cannot load. See `loading.fitted`."""
        keeps_saved_groups = self.options.on_resume == "checkpoint"
        return loading.fitted(
            saved, self.snapshots[index], 'on_resume="checkpoint"' if keeps_saved_groups else obstacle
        )

    def check(self) -> list[str]:
        """Return the warnings about the plans, and raise `ConfigError` if one cannot work."""
        self.refuse_to_move_fixed_rates()
        return [warning for controller in self.controllers.values() for warning in controller.check()]

    def refuse_to_move_fixed_rates(self) -> None:
        """An optimizer that no longer reads its rate is right only for as long as nothing changes that rate."""
        for controller in self.controllers.values():
            if controller.fixed_because and controller.is_in_charge:
                plan, has_changed = controller.plan, controller.history.stages
                is_constant = all(isinstance(each.schedule, Constant) for each in plan.rate_schedules)
                if not is_constant or has_changed or plan.transition or plan.edits or self.plateau:
                    raise ConfigError(controller.fixed_because)

    def in_agreement(self, begin: Callable[[], None]) -> None:
        """Call `begin`, which starts or resumes. If it fails on any rank, or their plans differ, fail on all."""
        if self.ranks.size == 1:
            return begin()
        try:
            begin()
            summary = self.summary()
        except ConfigError as error:
            self.ranks.agree(str(error))  # the other ranks are waiting in it
            raise
        if not self.ranks.agree(summary):
            raise ConfigError(RANKS_DIFFER)
        return None

    def summary(self) -> Any:
        """Everything that decides a rate, for comparing the ranks."""
        shared = [self.plateau, self.options.guard, self.options.diagnostics_every]
        return [*map(_summary, self.controllers.values()), as_data(shared)]

    def take_charge(self) -> None:
        """Replace any earlier run on these optimizers, and write the values of the first update."""
        for index, controller in self.controllers.items():
            controller.take_charge()
            if index in self.monitors:
                controller.attachment.hooks += self.monitors[index].attach()
        self.write()

    def watch(self, control: Control | None = None) -> None:
        """Take requests from this folder, or else from that of the options, if there is one."""
        if control or self.options.control:
            self._reader = RequestReader(control or Control(str(self.options.control)), self)

    # One update

    def set_attributes(self) -> None:
        """Give the module its scheduled values, between batches."""
        if self.first.plan.values and not self.is_released:
            self.first.set_attributes()

    def before_update(self, index: int | None = None) -> None:
        """Check and write the values of every optimizer, or of one."""
        for controller in self.controllers.values() if index is None else [self.controllers[index]]:
            controller.before_update()

    def count_update(self, index: int, step: int | None = None) -> None:
        """One optimizer has made an update. A loop that counts them itself gives its count as `step`."""
        controller = self.controllers[index]
        controller.step = controller.step + 1 if step is None else step

    def after_update(self, totals: Mapping[Clock, int | None] | None = None, is_the_last: bool = False) -> None:
        """Add up what the update has consumed, and make the edits that are due.

        `totals` are the amounts that the loop gives, and so are not measured. `None` means that it has none.
        """
        if self.first.consumed or totals:
            self._consume(totals or {})
            for each in self.controllers.values():
                if each.is_on_trial and (each.knows_its_pace or each.is_finished or is_the_last):
                    self._end_the_trial(each)
        while self._postponed:
            self.apply_edit(self._postponed.pop(0))
        # Two updates later, every rank has been through the code that made the edit.
        if self._to_compare and self._to_compare[0][0] + 2 <= self.first.step:
            self._compare(self._to_compare.pop(0))
        if self._reader:
            self._reader.after_update(self, takes_requests=not (is_the_last or self.is_over))

    def write(self) -> None:
        """Write without checking, as after a load. Past the run's end a function may have no value, and need not."""
        try:
            self.set_attributes()
            for controller in self.controllers.values():
                controller.write()
        except (ConfigError, IndexError):
            if not self.first.is_finished:
                raise

    def metrics(self, index: int, used: Values | None = None) -> dict[str, float]:
        """What an optimizer's last update has `used`, by default the values that were written last."""
        controller, monitor, name = self.controllers[index], self.monitors.get(index), self.options.log_name
        if name is None:
            return {}
        metrics = (used or controller.values).metrics(name, controller.plan.group_names, index)
        return metrics | monitor.logged(index) if monitor else metrics

    @property
    def is_in_charge(self) -> bool:
        return all(controller.is_in_charge for controller in self.controllers.values())

    @property
    def is_released(self) -> bool:
        return self.first.released_at is not None

    # Where the run ends

    @property
    def is_over(self) -> bool:
        """Whether the run must stop. In a cooldown every optimizer must reach its end, while a budget is shared."""
        if self.first.plan.cooldown:
            return all(each.is_finished for each in self.controllers.values())
        return any(each.plan.budget and each.is_finished for each in self.controllers.values())

    def should_stop(self, is_stopping: bool) -> bool:
        """The new value of a loop's flag for stopping. A later cooldown can undo our own stop, and no other."""
        if (is_over := self.is_over) or self.has_stopped:
            self.has_stopped = is_stopping = is_over
        return is_stopping

    def announce_a_spent_budget(self) -> None:
        if (plan := self.first.plan).budget and not plan.cooldown and self.first.is_finished:
            self.messages.announce(
                f"The budget of {plan.budget} was used up by step {self.first.step}, so no update is left. Raise it "
                "to go on, or set cooldown_from_checkpoint."
            )

    def look_ahead(self, remaining: RemainingRun, is_exact: bool = True) -> None:
        """Let each schedule end with the run. If it keeps another length and the loop's `is_exact`, give a notice."""
        if (left := remaining.updates_left) == 0:
            return
        for index, controller in self.controllers.items():
            self.set_lengths(index, remaining.lengths(controller.step))
            if controller.consumed:  # a run that counts only updates has no pace
                controller.growths = remaining.growths
        if self.first.step == self.resumed_at and left != 1:  # Lightning can add a stray batch to a finished run
            self.refuse_a_spent_schedule()
        for index, controller in self.controllers.items():
            if is_exact and controller.is_in_charge and not controller.plan.cooldown:
                self._compare_lengths(index, remaining)

    def _compare_lengths(self, index: int, remaining: RemainingRun) -> None:
        """A given length gets a notice once it is known to be wrong. Until then, a difference is announced."""
        step, plan, left = self.controllers[index].step, self.controllers[index].plan, remaining.updates_left
        has_own_epochs = "steps_per_epoch" in self.given_lengths(index)
        is_unproven = (remaining.is_a_stream or has_own_epochs) and not self.epochs.last
        real = None if remaining.may_vary or remaining.is_a_stream else remaining.steps_per_epoch
        counts_epochs = self.options.steps_per_epoch and "steps_per_epoch" in plan.lengths_used
        if counts_epochs and real not in (None, plan.steps_per_epoch):
            news = f"steps_per_epoch={plan.steps_per_epoch}, while the run makes {real} updates in an epoch"
            self.messages.announce_once(f"The schedule keeps {news}.", "steps_per_epoch")
        if left is None or not (total := plan.total_steps) or step + left == total:
            return
        is_a_guess = remaining.epochs_left is not None and (is_unproven or remaining.may_vary or self.epochs.real)
        if not is_a_guess or (remaining.steps_left is not None and step + remaining.steps_left < total):
            self._notice_length(index, f"was planned for {total} updates, but the run is now set to make {step + left}")
        elif self.options.total_steps:
            news = f"total_steps={total}. With epochs like this one, the run would make {step + left}"
            self.messages.announce_once(f"The schedule keeps {news}.", "total_steps")

    def refuse_a_spent_schedule(self) -> None:
        """Call it before the first update, since the start or a resume."""
        if self.is_in_charge and all(each.is_spent for each in self.controllers.values()):
            raise ConfigError(
                f"the schedule is at step {self.first.step}, and has ended at the rate 0, so no update would train. "
                "To go on, give the length of the whole run, with what is done. To start over, use a new schedule, "
                "and load only the weights"
            )

    def set_lengths(self, index: int, derived: Lengths) -> None:
        """Plan again if a length that the adapter has derived turns out otherwise. One that is given stays."""
        controller, given = self.controllers[index], self.given_lengths(index)
        plan, lengths = controller.plan, {}
        if plan.total_steps and derived["total_steps"] and "total_steps" not in given:
            lengths["total_steps"] = derived["total_steps"]
        if derived["steps_per_epoch"] and "steps_per_epoch" not in given:
            lengths["steps_per_epoch"] = derived["steps_per_epoch"]
            lengths["shift"] = derived["shift"] if "steps_per_epoch" in plan.lengths_used else plan.shift
        is_new = any(getattr(plan, name) != length for name, length in lengths.items())
        if is_new and controller.is_in_charge and not plan.cooldown:
            controller.replan(lengths)

    def given_lengths(self, index: int) -> Collection[str]:
        """The names of the lengths that the user has set, or has asked to keep from the checkpoint."""
        if self.resumed_at is not None and self.options.on_resume == "checkpoint":
            return LENGTHS
        return given_lengths(self.options, index, len(self._schedules))

    def notice_an_overrun(self, index: int) -> None:
        """Call it after an update. In a cooldown there is none, since a faster optimizer waits at rate 0."""
        controller = self.controllers[index]
        if (end := controller.plan.end) and controller.step > end and not controller.plan.cooldown:
            self._notice_length(index, f"was planned for {end} updates, and the run has gone past them")

    def finish(self, limit: str | None = None, fix: str = "") -> None:
        """The loop has ended, by a `limit` of that name. `fix` is said if the schedule has not finished."""
        uncounted = self.meter.uncounted() if self.meter else {}  # time can run out after the last update
        fix = fix or _WHY_IT_FELL_SHORT.get(limit, "")
        cause = f"The Trainer's {limit} has ended it." if limit else fix
        problem = "did not finish: the run ended after"
        for index, controller in self.controllers.items():
            plan = controller.plan
            if (end := plan.limit) is None:
                continue
            if controller.is_finished:
                controller.check_at_the_end()
                continue
            reached = Amount(controller.position[end.clock] + uncounted.get(end.clock, 0), end.clock)
            if plan.cooldown or plan.budget:
                lasting = f"its {'cooldown' if plan.cooldown else 'budget'} lasts until {end}"
                if reached.size < end.size and controller.is_in_charge:
                    self.messages.warn(f"The schedule {problem} {reached}, and {lasting}. {cause}", "length")
            elif reached.size < end.size * (1 - DRIFT if self.epochs.real else 1):
                if not self.options.total_steps and controller.has_its_last_values:  # as after a warmup in `%`
                    continue
                self._notice_length(index, f"{problem} {reached.size} of its {end.size} updates", fix)

    def _notice_length(self, index: int, problem: str, fix: str = "") -> None:
        """A run gets one such notice, and only if its number of updates was given or shapes a schedule."""
        controller, messages = self.controllers[index], self.messages
        is_given = "total_steps" in self.given_lengths(index) and self.options.total_steps
        matters = is_given or "total_steps" in controller.plan.lengths_used
        if matters and controller.is_in_charge:
            to_give = Phrase(messages.pass_argument("total_steps"), " with the real count")
            advice = Phrase("correct or remove ", Key(("total_steps",))) if is_given else to_give
            fix = fix or Phrase("If that is not meant, ", advice, ".")
            messages.warn(Phrase(f"The schedule {problem}. ", fix), "length")

    # The plateau

    def observe(self, metric: float) -> None:
        """Give the plateau a value that all ranks share. It ignores those from the opening warmup and a cooldown."""
        if self.plateau and self.is_in_charge and not self.first.plan.cooldown and not self.first.is_warming_up():
            self._set_plateau(self.plateau.after(metric))

    def restart_plateau(self) -> None:
        self._set_plateau(resume_plateau(self.options.plateau, None) if self.options.plateau else None)

    # Edits

    def edit(self, request: Request, is_too_late: bool = False) -> None:
        """Make an edit on all optimizers, or on none. If it `is_too_late` for this update, it waits for the next."""
        self.check_edit(request)
        if self.compares_edits:
            self._to_compare.append((self.first.step + is_too_late, request))
            self.ranks.sign(self._to_compare[-1])
        if is_too_late:
            self._postponed.append(request)
        else:
            self.apply_edit(request)

    def check_edit(self, request: Request) -> Edit:
        """Return the edit that the first optimizer would get. It changes nothing."""
        if not self.is_in_charge:
            cause = "release() has handed over" if self.is_released else "another scheduler has taken over"
            raise ConfigError(f"{cause} the rates, so they cannot be steered")
        plans = [self._edited(controller, request) for controller in self.controllers.values()]
        for controller, plan in zip(self.controllers.values(), plans):
            if controller.fixed_because:
                raise ConfigError(controller.fixed_because)
            if request.cooldown and plan.cooldown and self.check_cooldown:
                self.check_cooldown(controller, plan.cooldown)
        return plans[0].edits[-1]

    def apply_edit(self, request: Request, request_id: str | None = None) -> None:
        """Apply a request that has passed `check_edit`."""
        for controller in self.controllers.values():
            controller.apply(self._edited(controller, request, request_id))
        edit = self.first.plan.edits[-1]
        self._latest = [*(each for each in self._latest if each[0].step == edit.step), (edit, request)]
        self.messages.announce(f"The run is steered: {edit}.")

    def unused_edits(self, has_updated: bool) -> list[tuple[Edit | None, Request]]:
        """The edits that no update has used yet. One that is postponed is only a request so far."""
        latest = [each for each in self._latest if each[0].step == self.first.step and not has_updated]
        return [*latest, *((None, request) for request in self._postponed)]

    def release(self) -> None:
        self._postponed.clear()
        for controller in self.controllers.values():
            controller.release()

    # Saving and ending

    def state(self) -> State:
        """What a checkpoint keeps."""
        controllers = map(self.controllers.get, range(max(self.controllers) + 1))
        optimizers = [controller.state() if controller else None for controller in controllers]
        uncounted = self.meter.uncounted() if self.meter else {}
        return State(optimizers, self.plateau, uncounted, real_epoch=self.epochs.real, latest_epoch=self.epochs.last)

    def state_after_update(self, is_counted: bool, totals: Mapping[Clock, int] | None = None) -> State:
        """The state as it will be, for a checkpoint from between an update and `after_update`."""
        measured = self.meter.uncounted(with_this_batch=True) if self.meter else {}
        ahead, amounts = copy(self), {**measured, **(totals or {})}
        ahead.controllers, ahead.meter = {index: copy(each) for index, each in self.controllers.items()}, None
        for controller in ahead.controllers.values():
            controller.step += not is_counted
            known = {clock: amounts.get(clock, 0) for clock in controller.consumed}
            controller.consumed = added_up(controller.consumed, known, controller.step - 1)
            for request in self._postponed:
                controller.apply(self._edited(controller, request))
        return ahead.state()

    def note_checkpoint(self, step: int | None = None) -> None:
        if self._reader:
            self._reader.saved_at = self.first.step if step is None else step

    def group_table(self) -> str:
        rows = [GROUP_COLUMNS]
        for index, each in self.controllers.items():
            rows += each.snapshot.table_rows(each.plan, each.values.groups, index)
        return f"Parameter groups:\n{as_table(rows)}"  # the title takes a logger's prefix, so the columns stay aligned

    def stop_watching(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def detach(self) -> None:
        """Remove our hooks from the optimizers, and free the control folder."""
        self.stop_watching()
        for index, attachment in self.attachments.items():
            attachment.end(self.snapshots[index].optimizer)

    def _options_for(self, index: int) -> Options:
        return options_for(self.options, index, len(self._schedules), sets_values=index == min(self.snapshots))

    def _configured(self, index: int, derived: Lengths, saved: OptimizerState | None) -> Plan:
        options, snapshot = self._options_for(index), self.snapshots[index]
        lengths = run_lengths(derived, given_lengths(options, index, len(self._schedules)), saved, options)
        key = f"schedule.{index}" if self._is_listed else "schedule"
        return make_plan(self._schedules[index], options, lengths, snapshot.plan_groups(), snapshot.own_rate, key)

    def _check_ratios(self, index: int, plan: Plan) -> None:
        sharing = [] if self._is_listed else [each.top_rate for each in self.snapshots.values()]
        check_ratios(self.snapshots[index], plan, sharing, self.options.relative, self.messages)

    def _add_controller(self, index: int, plan: Plan) -> Controller:
        self.controllers[index] = Controller(self.snapshots[index], self.attachments[index], plan, self.messages)
        self.first: Controller = self.controllers[min(self.controllers)]
        if self.options.guard or self.options.diagnostics_every:
            self.monitors[index] = Monitor(self.controllers[index], self.options, self.ranks, self.messages)
        return self.controllers[index]

    def _start_counting(self, counted: Collection[Clock], uncounted: Mapping[Clock, int]) -> None:
        clocks = set(counted).union(*(each.plan.counted_clocks for each in self.controllers.values()))
        for controller in self.controllers.values():
            controller.count(clocks)
        self.meter = Meter(self.ranks, clocks, uncounted) if clocks else None

    def _compare(self, edit: tuple[int, Request]) -> None:
        if not self.ranks.have_all_signed(edit):
            problem = f"not every rank has been steered in the same way at step {edit[0]}"
            raise ConfigError(f"{problem}, so their weights drift apart; call scale and cool_down on every rank")

    def _consume(self, totals: Mapping[Clock, int | None]) -> None:
        amounts = {clock: amount for clock, amount in totals.items() if amount is not None}
        if self.meter and (measured := [clock for clock in self.first.consumed if clock not in totals]):
            amounts |= self.meter.take(measured)
        for controller in self.controllers.values():
            controller.consume(amounts)

    def _end_the_trial(self, controller: Controller) -> None:
        if controller.is_in_charge:
            controller.refuse_a_cut_ramp()
            if (cooldown := controller.plan.cooldown) and cooldown.clock != UPDATES and self.check_cooldown:
                self.check_cooldown(controller, cooldown)
        controller.is_on_trial = False

    def _set_plateau(self, plateau: PlateauProgress | None) -> None:
        self.plateau = plateau
        for controller in self.controllers.values():
            controller.rescale(scale_of(plateau))

    def _edited(self, controller: Controller, request: Request, request_id: str | None = None) -> Plan:
        overrides = self.options.cooldown_from_checkpoint
        return with_edit(controller.plan, request, controller.position, controller.plateau_scale, request_id, overrides)

    def _refuse_unused_hyperparameters(self) -> None:
        if isinstance(listed := self.options.hyperparameters, tuple):
            for index, entry in enumerate(for_each_optimizer(listed, len(self._schedules), "hyperparameters")):
                if entry and self._schedules[index] is None:
                    problem = "has no effect, since that optimizer's schedule is None; give it one, such as its rate"
                    raise ConfigError(problem, "hyperparameters", index)


def _keeps_the_ratios(plan: Plan, saved: Plan) -> bool:
    """A run that keeps its ratios, and the rate that its schedule multiplies, may go on with any likely peak."""
    known = {group.constructed_ratio or group.ratio for group in saved.groups}
    is_alike = saved.base_rate == plan.base_rate and known >= {group.ratio for group in plan.groups}
    return is_alike and (plan.schedule == saved.schedule or not multiplies_two_rates(plan))


def _summary(controller: Controller) -> Any:
    """A function is represented by some of its values."""
    plan, step = controller.plan, controller.step
    last = max((plan.total_steps or step + 2) - 1, step)
    steps = (step, min(step + 1, last), (step + last) // 2)
    samples = [plan.rates_at({**controller.position, UPDATES: t}) for t in steps if controller.is_in_charge]
    schedules = [each.schedule for each in plan.all_schedules]
    lengths = [getattr(plan, name) for name in plan.lengths_used]
    ratios = [(group.ratio, group.peak) for group in plan.groups]
    counting = [plan.budget, controller.consumed]
    return as_data([schedules, lengths, counting, ratios, plan.base_rate, plan.transition, samples])
