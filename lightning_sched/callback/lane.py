"""`Lane`: one optimizer from the start of a fit until it has its plan and its driver."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from lightning_sched.callback import restore
from lightning_sched.callback.driver import Driver
from lightning_sched.callback.groups import Blueprint, Group, parameter_names, plain_settings
from lightning_sched.callback.hyperparameters import check_hyperparameters
from lightning_sched.callback.manual import takes_hooks
from lightning_sched.callback.options import Options
from lightning_sched.callback.rates import GroupPlan, RatePlan, Rates
from lightning_sched.callback.resume import Resume, last_values
from lightning_sched.config.errors import ConfigError
from lightning_sched.schedules.base import LrSchedulerConfig
from lightning_sched.schedules.checks import check_plan
from lightning_sched.schedules.plan import Plan

Saved = dict[str, Any]


class Lane:
    driver: Driver

    def __init__(
        self,
        optimizer: Optimizer,
        module: LightningModule,
        options: Options,
        schedule: LrSchedulerConfig,
        given: dict[str, int],
        saved: Callable[[], Saved | None],
    ) -> None:
        """`given` holds the lengths that the user set. `saved` gives our state once it is loaded."""
        self.optimizer, self.given, self.saved = optimizer, given, saved
        self._module, self._options, self._schedule = module, options, schedule
        self.blueprint = Blueprint(optimizer, module)
        self.own_rate = self.blueprint.top_rate
        self._hook = (
            optimizer.register_load_state_dict_pre_hook(self._before_load, True) if takes_hooks(optimizer) else None
        )
        for group, rate in zip(optimizer.param_groups, self.blueprint.rates):
            if math.isnan(rate):
                group["lr"] = 0.0  # a tuner's trial steps run without any callback
        self.rates_at_fit_start = self.live_rates()

    def live_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def detach(self) -> None:
        if self._hook:
            self._hook.remove()
        self.blueprint.leave_note(self.optimizer)

    def _before_load(self, optimizer: Optimizer, state: Saved) -> Saved:
        return restore.fit_to_optimizer(optimizer, self._module, self.saved(), state)

    def plan(self, step: int, total_steps: int | None, steps_per_epoch: int | None, key: str) -> None:
        """Lay the configured schedules over the run."""
        options = self._options
        if options.relative and not self.own_rate > 0:
            raise ConfigError(
                "multiplies the optimizer's own rate, and it has none above 0; construct the optimizer with lr=",
                "relative",
            )
        main = Plan(self._schedule, total_steps, steps_per_epoch, key)
        hyperparameters = {
            name: replace(main, schedule=schedule, key=f"hyperparameters.{name}")
            for name, schedule in options.hyperparameters.items()
        }
        plan = RatePlan(
            main, self.blueprint.plan_groups(main), self.own_rate if options.relative else 1.0, hyperparameters
        )
        for each in plan.plans():
            each.rate  # noqa: B018 (a missing length is an error now)
        self.driver = Driver(self.optimizer, self._module, plan, step, self.blueprint.groups)

    def forget_loaded_settings(self) -> None:
        """For a checkpoint from before the first batch, which has nothing to resume."""
        found = restore.settings_unlike_loaded(self.optimizer, self.blueprint)
        restore.apply_settings(self.optimizer, self.blueprint.groups, found, ())

    def resume(self, old_scale: float, plateau_changes: list[str]) -> list[str]:
        """Reconcile the plan and the loaded optimizer with the checkpoint. Return what to tell the user."""
        driver, saved = self.driver, self.saved()
        built = self.blueprint.groups
        if saved:
            built = built + self._take_back_added_groups(saved)
            found = restore.changed_settings(driver.plan, saved)
        else:
            found = restore.settings_unlike_loaded(self.optimizer, self.blueprint)
        driver.adopt_new_groups(self._loaded_rates()[0])
        resume = Resume(self._options, driver.plan, driver.step, saved, self._loaded_rates(), old_scale, driver.scale)
        driver.plan, lines = resume.decide(restore.describe_changes(driver.plan, found) + plateau_changes)
        if self._options.on_resume == "checkpoint":
            found = [{} for _ in found]
        restore.apply_settings(self.optimizer, built, found, saved["hyperparameters"] if saved else ())
        return lines

    def _loaded_rates(self) -> Rates:
        rates = self.live_rates()
        following = [(group.ratio, rate) for group, rate in zip(self.driver.plan.groups, rates) if not group.own]
        ratio, rate = max(following, default=(1.0, rates[0]))
        return rate / (ratio or 1), rates

    def _take_back_added_groups(self, saved: Saved) -> list[Group]:
        """Return them as they would be added now: what they had inherited follows the optimizer's defaults."""
        plan = self.driver.plan
        added = {tuple(group["parameters"]): group for group in saved["groups"] if group["added"]}
        live = parameter_names(self._module, self.optimizer.param_groups)
        if lost := {name for names in added for name in names}.difference(*live):
            raise ConfigError(
                f"the checkpoint's optimizer gained a group mid-run, with {min(lost)!r}, which cannot be put back "
                "here; add it in configure_optimizers"
            )
        self.driver.adopt_new_groups(1.0)
        built = []
        for group, loaded in list(zip(plan.groups, self.optimizer.param_groups))[len(self.blueprint.groups) :]:
            settings = {}
            if before := added.get(tuple(group.parameters)):
                inherited = [key for key, value in saved["defaults"].items() if before["settings"].get(key) == value]
                settings = before["settings"] | {k: v for k, v in self.blueprint.defaults.items() if k in inherited}
                group.name, group.ratio, group.settings = before["name"], before["ratio"], plain_settings(settings)
            built.append(loaded | settings)
        restore.thaw_added_groups(self._module, saved)
        return built

    def check(self) -> list[str]:
        """Return the plan's warnings."""
        plan = self.driver.plan
        check_hyperparameters(plan)
        if plan.cooldown:
            return []
        warnings = check_plan(plan.main, plan.own_rate)
        if plan.bridge and plan.bridge.end > (plan.main.total_steps or math.inf):
            warnings.append(f"resume_ramp: the ramp lasts until step {plan.bridge.end}, past the end of the run")
        warnings += [warning for group in plan.groups if group.own for warning in check_plan(group.own)]
        return warnings + [warning for each in plan.hyperparameters.values() for warning in check_plan(each, None)]

    def to_state(self) -> Saved:
        plan, step = self.driver.plan, self.driver.step
        pairs: list[tuple[GroupPlan, Any]] = list(zip(plan.groups, self.optimizer.param_groups))
        thawed = [
            name
            for group, live in pairs
            for name, tensor in zip(group.parameters, live["params"])
            if group.added and tensor.requires_grad
        ]
        own = {
            "step": step,
            "type": restore.type_name(self.optimizer),
            "thawed": thawed,
            "defaults": plain_settings(self.blueprint.defaults),
        }
        return own | {"samples": last_values(plan, step)} | plan.to_state()
