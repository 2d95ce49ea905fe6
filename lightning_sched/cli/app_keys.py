"""Reads our keys from a user's Hydra app.

The composed config alone decides the run, so the one that Hydra saves reproduces it. The command line and the app's
files are looked at only to refuse a setting that would be lost.
"""

from collections.abc import Mapping
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from lightning_sched.cli.hydra_job import merged_layers, overridden_keys, overrides
from lightning_sched.cli.overrides import key_of
from lightning_sched.cli.schemas import STAND_IN_PEAK
from lightning_sched.cli.selection import (
    WRAPPERS,
    WSD_LENGTHS,
    fields_of,
    given_under,
    peak_key_in,
    peak_of,
    rate_beside_the_optimizer,
    read_preset,
    refuse_a_peak_at_the_floor,
    refuse_two_peaks,
    select_groups,
    select_optimizer,
    select_options,
    select_schedule,
    with_peak,
    with_wsd_unwrapped,
    wrap_schedule,
)
from lightning_sched.config.base import field_names, variants_of
from lightning_sched.config.errors import ConfigError, printable
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.optim.groups.rules import MUON_PRESET
from lightning_sched.schedules.base import LrSchedulerConfig

MODEL_LR = "model.optimizer.lr"
_KEYS_ENTRY = "lightning_sched_keys"
_PARTS_ARE_MERGED = ". Hydra merges a part into the preset's, so to replace one, write a file in configs/schedule/"
_FIELDS_OF_PRESET_CHILDREN = ("lr", "initial_lr", "final_lr", "min_lr", "num_iters", "hold")


class AppKeys:
    """What the keys in `config` select. `model` holds the app's `lr` and `scheduler`, and `preset` is `schedule=`."""

    def __init__(self, config: Mapping[str, Any], model: Mapping[str, Any], preset: str | None) -> None:
        self.typed_keys = overridden_keys() if HydraConfig.initialized() else []
        self.notes: list[str] = []  # to announce at the start of a fit
        self.model_rate: float | None = model["lr"]
        self._inherited_peak = STAND_IN_PEAK if self.model_rate is None else self.model_rate
        self._config = {**config, "schedule": self._without_leftovers(config["schedule"])}
        self._preset, self._peak_key = preset, peak_key_in(self._config["schedule"])
        _refuse_lost_settings(config, self._peak_key if preset else None)
        refuse_two_peaks(self._config, self.typed_keys)
        own_peak = self._peak_key and _value_at(self._config, self._peak_key)
        if config["lr"] is not None and own_peak not in (None, self._inherited_peak, config["lr"]):
            self.notes.append(f"{self._peak_key} is unused, since lr sets the rate.")
        if config["schedule_file"] and preset:
            self.notes.append(f"schedule={preset} is unused, since schedule_file= replaces it.")
        elif preset == "wsd":
            self._unwrap_wsd()
        try:
            self._selected, file_groups = select_schedule(self._config, self.typed_keys)
        except ConfigError as error:
            if any(key.endswith((".scheduler", ".scheduler.type")) for key in given_under("schedule", self.typed_keys)):
                error._extend(_PARTS_ARE_MERGED)
            raise
        self.optimizer = self._select_optimizer()
        self.groups = (*file_groups, *select_groups(config["groups"]))
        self.options = select_options(config["callback"], config["budget"])
        self._rate_key = self._key_that_sets_the_rate()
        self._check(has_a_scheduler=model["scheduler"] is not None)

    @property
    def inherits_its_peak(self) -> bool:
        """Whether none of our keys sets the rate, so that the app's optimizer does."""
        return self._rate_key is None

    def schedule(self, peak: float | None = None) -> LrSchedulerConfig:
        selected = self._selected if peak is None else with_peak(self._selected, peak)
        if self._rate_key in (None, "lr"):
            refuse_a_peak_at_the_floor(selected, self._preset, self.typed_keys)
        return wrap_schedule(selected, self._config)[0]

    def _without_leftovers(self, node: Any) -> Any:
        """Hydra merges a child of another type into the preset's. Drop the preset's fields that this type lacks."""
        if not isinstance(node, Mapping) or not isinstance(node.get("scheduler"), Mapping):
            return node
        child = self._without_leftovers(node["scheduler"])
        shapes = (each for each in variants_of(LrSchedulerConfig) if each._tag == child.get("type"))
        foreign = set(_FIELDS_OF_PRESET_CHILDREN).difference(*map(field_names, shapes))
        leftovers = {name for name in foreign if child.get(name) in (None, 0, self._inherited_peak)}
        return {**node, "scheduler": {name: value for name, value in child.items() if name not in leftovers}}

    def _unwrap_wsd(self) -> None:
        given = [key for key in WRAPPERS if self._config[key] is not None]
        for key in set(WRAPPERS).intersection(self.typed_keys).difference(given):
            raise ConfigError(f"is not set, so wsd keeps its own; to have none, write {key}=0", key)
        with_a_length = [key for key in given if "num_iters" in fields_of(self._config[key])]
        preset = read_preset("wsd")
        for key in with_a_length:
            if (fields := fields_of(self._config[key])).keys() == {"num_iters"}:
                self._config[key] = fields["num_iters"]  # so that a length of 0 removes that part
            if _value_at(self._config, WSD_LENGTHS[key]) != _value_at({"schedule": preset}, WSD_LENGTHS[key]):
                self.notes.append(f"{WSD_LENGTHS[key]} is unused, since {key} sets that length.")
        self._config = with_wsd_unwrapped(self._config, [*with_a_length, *self.typed_keys])

    def _select_optimizer(self) -> OptimizerConfig | None:
        """`None` if the app keeps its own."""
        config, node = self._config, self._config["optimizer"]
        if node is None and config["optimizer_file"] is None:
            return None
        if isinstance(node, str):
            raise ConfigError(printable(f"is a group; in a file, list `override /optimizer: {node}`"), "optimizer")
        if isinstance(node, Mapping) and not {"type", "_target_"} & node.keys():
            fix = "select one, as with optimizer=adamw, or change the app's own with model.optimizer.FIELD="
            raise ConfigError(f"none of ours is selected; {fix}", "optimizer")
        if node is None:  # as in the command, a file without a tag is AdamW's
            optimizer = select_optimizer({**config, "optimizer": {"type": "adamw"}}, self.typed_keys)
        else:  # an experiment may have selected it
            optimizer = select_optimizer(config, [*self.typed_keys, "optimizer"])
        if not isinstance(optimizer, OptimizerConfig):
            raise ConfigError("takes one of ours; for another class, set model.optimizer._target_", "optimizer")
        return optimizer

    def _key_that_sets_the_rate(self) -> str | None:
        for key in ("lr", "schedule_file"):
            if self._config[key] is not None:
                return key
        return None if peak_of(self._selected) == self._inherited_peak else self._peak_key or "schedule"

    def _check(self, has_a_scheduler: bool) -> None:
        if self.options.relative:
            raise ConfigError(f"is not needed, since {MODEL_LR} sets the peak; remove it", "callback.relative")
        if "callback.guard" in self.typed_keys and self._config["callback"]["guard"] and not self.options.guard:
            raise ConfigError("sets no field; for the default guard, write callback.guard=true", "callback.guard")
        if has_a_scheduler and given_under("model.scheduler", self.typed_keys):
            fix = "remove it, and use schedule= or callback.plateau.monitor="
            raise ConfigError(f"has no effect, since lightning_sched sets the rate; {fix}", "model.scheduler")
        if has_a_scheduler:
            self.notes.append("model.scheduler is unused, since lightning_sched sets the rate.")
        mixes_optimizers = any(rule == MUON_PRESET or getattr(rule, "optimizer", None) for rule in self.groups)
        if self.optimizer is None and mixes_optimizers:
            raise ConfigError("the app's own optimizer cannot be mixed with another; add optimizer=adamw", "groups")
        if self.optimizer and self.inherits_its_peak and self.model_rate is None:
            raise ConfigError("is needed, since model.optimizer has no lr", "lr")
        is_typed = {MODEL_LR, self._peak_key}.intersection(self.typed_keys)
        rate = rate_beside_the_optimizer(self._config) if self.inherits_its_peak and not is_typed else None
        if rate not in (None, self.model_rate):
            problem = f"has the rate {rate:g}, and {MODEL_LR} has another; choose one with lr="
            raise ConfigError(problem, "optimizer_file")
        if self.optimizer:
            rival = "optimizer_file" if self._config["optimizer_file"] else "optimizer"
            for key in set(given_under("model.optimizer", self.typed_keys)) - {MODEL_LR}:
                raise ConfigError(f"has no effect, since {rival}= replaces it; remove one of the two", key)
            exception = " apart from its lr" if self.inherits_its_peak else ""
            self.notes.append(f"model.optimizer is unused{exception}, since {rival}= replaces it.")
        if not self.inherits_its_peak and self.model_rate not in (None, peak_of(self._selected)):
            if MODEL_LR in self.typed_keys:
                raise ConfigError(f"has no effect, since {self._rate_key} sets the rate; change that", MODEL_LR)
            self.notes.append(f"{MODEL_LR} is unused, since {self._rate_key} sets the rate.")


def _value_at(config: Mapping[str, Any], key: str) -> Any:
    return OmegaConf.select(OmegaConf.create(dict(config)), key, default=None)


def _refuse_lost_settings(config: Mapping[str, Any], preset_peak: str | None) -> None:
    """Hydra's merge can drop a setting of the user's, which leaves no trace in the config."""
    layers = list(merged_layers())
    names = [name for name, _ in layers]
    if _KEYS_ENTRY not in names:  # it is a config that Hydra has saved
        return
    for name, content in layers[: names.index(_KEYS_ENTRY)]:
        for key in (key for key in config if content.get(key) is not None):
            problem = f"is set in {name}.yaml, and {_KEYS_ENTRY} resets it, since it comes later in the defaults"
            is_a_preset = name.startswith(("schedule/", "optimizer/"))
            if not is_a_preset:
                raise ConfigError(printable(f"{problem}; list {_KEYS_ENTRY} before _self_ and experiment"), key)
            if preset_peak and _value_at(content, preset_peak) is not None:
                problem = f"is set in {name}.yaml, but that is our preset's name, so {MODEL_LR} replaces it"
                raise ConfigError(printable(f"{problem}; rename the file, or remove that line"), preset_peak)
    deleted = [key_of(each) for each in overrides() if each.startswith("~")]
    for key in WRAPPERS:  # a length and a mapping of fields replace each other
        given: set[str] = set()
        for value in (content[key] for _, content in layers if key in content):
            given = given.union(fields_of(value)) if value else set()
        lost = {name for name in given.difference(fields_of(config[key])) if f"{key}.{name}" not in deleted}
        if lost and config[key] and key not in deleted:
            problem = f"is lost, since a length and a mapping replace each other; write the length as {key}.num_iters"
            raise ConfigError(printable(problem), key, min(lost))
