"""`Start`: everything from `on_fit_start` to the first update, at which the run is right or refused."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sched.callback import internals, restore
from lightning_sched.callback.cooldown import refuse_hindered_cooldown
from lightning_sched.callback.lane import Lane, Saved
from lightning_sched.callback.length import Outlook, look_ahead
from lightning_sched.callback.manual import takes_hooks
from lightning_sched.callback.messages import announce, warn
from lightning_sched.callback.neighbours import check_optimizer, find_callback, inner_optimizer
from lightning_sched.callback.options import Options, PerOptimizer, for_each_optimizer
from lightning_sched.callback.plateau import PlateauWatch
from lightning_sched.callback.ranks import plan_in_agreement
from lightning_sched.callback.sharded import ask_only_for_saved_keys, loads_shards
from lightning_sched.callback.state import State
from lightning_sched.config.base import to_data
from lightning_sched.config.errors import ConfigError
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.phase import MissingLength
from lightning_sched.schedules.plan import LENGTHS, changes
from lightning_sched.schedules.plateau import Plateau


class Start:
    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        schedules: PerOptimizer[LrSchedulerConfig],
        options: Options,
        state: Callable[[], State | None],
    ) -> None:
        """`state` gives the saved state. Sharded strategies load it only after `on_fit_start`."""
        self.trainer, self.module, self.options, self._state = trainer, module, options, state
        self._is_listed = isinstance(schedules, tuple)
        self._warnings: list[str] = []
        self._news: list[str] = []
        self.plateau: PlateauWatch | None = None
        self.swa_is_in_charge = False
        self.lanes: dict[int, Lane] = {}

        count = len(trainer.optimizers)
        lengths = {name: for_each_optimizer(getattr(options, name), count, name) for name in LENGTHS}
        for index, schedule in enumerate(for_each_optimizer(schedules, count, "schedule")):
            if schedule is not None:
                optimizer = trainer.optimizers[index]
                check_optimizer(trainer, optimizer)
                given = {name: length for name, values in lengths.items() if (length := values[index])}
                self.lanes[index] = Lane(optimizer, module, options, schedule, given, partial(self._saved, index))
        self._hooks = [
            lane.optimizer.register_state_dict_post_hook(partial(ask_only_for_saved_keys, trainer, index))
            for index, lane in self.lanes.items()
            if loads_shards(trainer) and takes_hooks(lane.optimizer)
        ]
        self._refuse_what_cannot_load()

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for lane in self.lanes.values():
            lane.detach()

    def plan(self, has_checkpoint: bool) -> None:
        """Give every lane its driver, or refuse the run."""
        self.detach()
        plan_in_agreement(self.trainer, partial(self._plan, has_checkpoint), self._summary)
        for warning in dict.fromkeys([] if internals.is_dev_run(self.trainer) else self._warnings):
            warn(warning)
        if self._news:
            announce("\n".join(self._news))

    def _saved(self, index: int) -> Saved | None:
        saved = (self._state() or {}).get("optimizers", [])
        return saved[index] if index < len(saved) else None

    def _refuse_what_cannot_load(self) -> None:
        is_rigid = self.options.on_resume == "checkpoint" or find_callback(self.trainer, "BaseFinetuning")
        for lane in self.lanes.values():
            if saved := lane.saved():
                optimizer = lane.optimizer
                is_plain = takes_hooks(optimizer) and optimizer is inner_optimizer(optimizer)
                restore.refuse_what_cannot_load(optimizer, lane.blueprint, saved, is_plain and not is_rigid)

    def _plan(self, has_checkpoint: bool) -> None:
        trainer, options = self.trainer, self.options
        resumes = trainer.fit_loop.total_batch_idx >= 0
        if options.cooldown_from_checkpoint and not (resumes and has_checkpoint):
            raise ConfigError("there is no checkpoint to cool down from; pass ckpt_path", "cooldown_from_checkpoint")
        if resumes:
            self._refuse_what_cannot_load()
            internals.mend_resumed_loops(trainer)
            had_stood_down = has_checkpoint and (self._state() or {}).get("stood_down")
            self.swa_is_in_charge = bool(had_stood_down and find_callback(trainer, "StochasticWeightAveraging"))
        if options.cooldown_from_checkpoint and self.swa_is_in_charge:
            raise ConfigError("SWA sets the rate from this checkpoint on; remove it", "cooldown_from_checkpoint")
        old_scale, plateau_changes = self._watch_plateau(resumes)
        outlook = look_ahead(trainer, internals.first_batch(trainer))
        for index, lane in self.lanes.items():
            if not resumes:
                self._accept_early_writes(lane, has_checkpoint)
            saved = lane.saved() if resumes else None
            step = self._first_step(lane, saved) if resumes else 0
            try:
                lane.plan(
                    step,
                    *self._lengths(lane, step, saved, outlook),
                    f"schedule.{index}" if self._is_listed else "schedule",
                )
                lane.driver.scale = self.plateau.progress.scale if self.plateau else 1.0
                lines = lane.resume(old_scale, plateau_changes) if resumes else []
                lane.driver.adopt_new_groups(lane.own_rate)  # those from `on_fit_start`
            except MissingLength as error:
                error.problem += (
                    f", but {outlook.why_unknown(error.argument)}; pass {error.argument} to ScheduleCallback"
                )
                raise
            if lines:
                which = f" optimizer {index}" if len(trainer.optimizers) > 1 else ""
                self._news.append("\n  ".join([f"ScheduleCallback resumes{which} at step {step}:", *lines]))
            refuse_hindered_cooldown(trainer, lane.driver, outlook)
            self._warnings += lane.check()

    def _watch_plateau(self, resumes: bool) -> tuple[float, list[str]]:
        """Return the saved multiplier, and how the plateau's settings have changed."""
        state = (self._state() if resumes else None) or {}
        saved, plateau = state.get("plateau"), self.options.plateau
        lines = changes(saved and saved["config"], to_data(plateau), "plateau") if state.get("optimizers") else []
        if self.options.on_resume == "checkpoint" and state:
            plateau = saved and Plateau.parse(saved["config"])
        self.plateau = PlateauWatch(self.trainer, plateau, saved) if plateau else None
        return saved["progress"]["scale"] if saved else 1.0, lines

    def _accept_early_writes(self, lane: Lane, has_checkpoint: bool) -> None:
        """Deal with what has written to the groups since `on_fit_start`, in a run that starts at step 0."""
        rates = lane.live_rates()[: len(lane.rates_at_fit_start)]
        is_tuned = find_callback(self.trainer, "LearningRateFinder") is not None
        if has_checkpoint:
            lane.forget_loaded_settings()
        if rates == lane.rates_at_fit_start or (has_checkpoint and not is_tuned):
            return
        constructed = lane.own_rate
        if not is_tuned:  # the finder gives all groups one rate, which says nothing of their ratios
            lane.blueprint.rates = rates
        lane.own_rate = max(rates) if is_tuned else lane.blueprint.top_rate
        if not (self.options.relative or is_tuned or lane.own_rate == constructed):
            self._warnings.append(
                f"Something set the optimizer's rate to {max(rates):g} before training, and the schedule overwrites "
                "it. With relative=True the schedule multiplies that rate."
            )

    def _first_step(self, lane: Lane, saved: Saved | None) -> int:
        if self.module.automatic_optimization:
            return self.trainer.global_step
        if saved:
            return int(saved["step"])
        counts = [int(state["step"]) for state in lane.optimizer.state.values() if state and "step" in state]
        return max(counts, default=self.trainer.global_step // len(self.trainer.optimizers))

    def _lengths(self, lane: Lane, step: int, saved: Saved | None, outlook: Outlook) -> tuple[Any, Any]:
        left, per_epoch = outlook.updates_left, outlook.steps_per_epoch
        total = None if left is None else max(step + left, 1)
        if saved:
            past_differs = per_epoch != saved["main"]["steps_per_epoch"]
        else:  # a resume can shift Lightning's count of epochs by one
            past_differs = per_epoch is not None and abs(step - outlook.epoch * per_epoch) > per_epoch
        per_epoch = None if past_differs else per_epoch
        if saved and (self.options.cooldown_from_checkpoint or self.options.on_resume == "checkpoint"):
            total = saved["main"]["total_steps"] or total
            per_epoch = saved["main"]["steps_per_epoch"] or per_epoch
        return lane.given.get("total_steps", total), lane.given.get("steps_per_epoch", per_epoch)

    def _summary(self) -> list[Any]:
        """All that decides a rate, for the ranks to compare. A callable is known only by its values."""
        summary: list[Any] = [to_data(self.options.plateau), self.options.resume_ramp]
        for lane in self.lanes.values():
            plan, step = lane.driver.plan, lane.driver.step
            last = (plan.main.total_steps or step + 2) - 1
            summary += [(each.to_state()["schedule"], each.lengths_used) for each in plan.plans()]
            summary += [[group.ratio for group in plan.groups], plan.own_rate]
            summary += [plan.at(min(t, max(last, step)), 1.0) for t in (step, step + 1, (step + last) // 2)]
        return summary
