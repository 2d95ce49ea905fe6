"""Reads our keys from a user's Hydra app, and makes sure that no setting is lost on the way."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from lightning_sched.cli.hydra_glue.origins import KEYS_ENTRY, Origins, Setting
from lightning_sched.cli.hydra_glue.peaks import STAND_IN_PEAK
from lightning_sched.cli.job.selection import (
    WSD_LENGTHS,
    peak_key_in,
    peak_of,
    refuse_two_peaks,
    select_groups,
    select_optimizer,
    select_options,
    select_schedule,
    with_peak,
    with_wsd_unwrapped,
    wrap_schedule,
)
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable
from lightning_sched.optim.configs import OptimizerConfig
from lightning_sched.optim.groups import ParamGroup
from lightning_sched.schedules.base import LrSchedulerConfig

MODEL_LR = "model.optimizer.lr"
_WRAPPERS = ("warmup", "cooldown")


class AppKeys:
    """What the keys in `config` select. `model` holds the app's `lr` and `scheduler`, and `preset` is `schedule=`."""

    def __init__(
        self, config: Mapping[str, Any], model: Mapping[str, Any], preset: str | None, origins: Origins
    ) -> None:
        self.typed_keys = origins.typed_keys
        self.notes: list[str] = []  # to announce at the start of a fit
        self._origins, self._model = origins, model
        self._refuse_overwritten_defaults(config)
        self._config = self._as_in_the_command(config)
        self._peak_key = peak_key_in(self._config["schedule"])
        self._check_preset(preset)
        refuse_two_peaks(self._config, self.typed_keys)
        if preset == "wsd" and not self._config["schedule_file"]:
            self._unwrap_wsd()

        self._selected, file_groups = select_schedule(self._config, self.typed_keys)
        self.optimizer = self._select_optimizer()
        self.groups = (*file_groups, *select_groups(config["groups"]))
        self.options = select_options(config["callback"], config["budget"])
        self.model_rate: float | None = model["lr"]
        self._rate_key = self._key_that_sets_the_rate()
        self._check()

    @property
    def inherits_its_peak(self) -> bool:
        """Whether none of our keys sets the rate, so that the app's optimizer does."""
        return self._rate_key is None

    def schedule(self, peak: float | None = None) -> LrSchedulerConfig:
        selected = self._selected if peak is None else with_peak(self._selected, peak)
        return wrap_schedule(selected, self._config)[0]

    def _refuse_overwritten_defaults(self, config: Mapping[str, Any]) -> None:
        for setting in self._origins.defaults:
            if setting.value is not None and any(setting.is_under(key) for key in config):
                problem = f"is set in {setting.file}, and {KEYS_ENTRY} resets it, since it comes later in the defaults"
                raise ConfigError(printable(f"{problem}; list {KEYS_ENTRY} before _self_ and experiment"), setting.key)

    def _as_in_the_command(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Undo two of Hydra's ways of merging that our command does not have."""
        merged = deepcopy(dict(config))
        for key in _WRAPPERS:
            if merged[key]:
                merged[key] = self._with_replaced_fields(key, merged[key])
        for setting in self._origins.under("schedule"):  # a child with a type is merged into the preset's child
            path, _, name = setting.key.rpartition(".")
            if name == "type" and path != "schedule":
                self._keep_only_given_fields(merged, path)
        return merged

    def _with_replaced_fields(self, key: str, value: Any) -> Any:
        """In Hydra, a length and a mapping of other fields replace each other. We keep both."""
        settings: dict[str, Setting] = {}
        for setting in self._origins.under(key):
            if setting.key == key and not setting.value:  # switched off, so what came before is gone
                settings.clear()
            else:
                settings[setting.key.partition(".")[2] or "num_iters"] = setting
        fields = dict(value) if isinstance(value, Mapping) else {"num_iters": value}
        for name in settings.keys() - fields.keys():
            if "${" in str(settings[name].value):  # we have only its text
                problem = "is an interpolation that a later setting has replaced"
                raise ConfigError(f"{problem}; give the length as {key}.num_iters", settings[name].key)
            fields[name] = settings[name].value
        return fields["num_iters"] if fields.keys() == {"num_iters"} else fields

    def _check_preset(self, preset: str | None) -> None:
        """`preset` is `None` unless `schedule=` has the name of one of ours."""
        for setting in self._origins.presets:
            if preset and setting.key == self._peak_key:
                problem = f"is set in {setting.file}, but that is our preset's name, so {MODEL_LR} replaces it"
                raise ConfigError(printable(f"{problem}; rename the file, or remove that line"), setting.key)
        if self._config["schedule_file"] and preset not in (None, "cosine") and "schedule" not in self.typed_keys:
            self.notes.append(f"schedule={preset} is unused, since schedule_file= replaces it.")

    def _unwrap_wsd(self) -> None:
        given = {key: self._config[key] for key in _WRAPPERS if self._config[key] is not None}
        with_a_length = [key for key, value in given.items() if not isinstance(value, Mapping) or "num_iters" in value]
        self._config = with_wsd_unwrapped(self._config, [*with_a_length, *self.typed_keys])
        for key in with_a_length:
            self._report_unused(self._origins.under(WSD_LENGTHS[key]), key)

    def _keep_only_given_fields(self, config: dict[str, Any], path: str) -> None:
        node: Any = config
        for name in path.split("."):
            node = node.get(name) if isinstance(node, dict) else None
        for name in list(node or ()):
            if not self._origins.under(f"{path}.{name}"):
                del node[name]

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
        if self._peak_key and self._origins.under(self._peak_key):
            return self._peak_key
        inherited = STAND_IN_PEAK if self.model_rate is None else self.model_rate
        return None if peak_of(self._selected) == inherited else "schedule"

    def _check(self) -> None:
        under = self._origins.under
        if self.options.relative:
            raise ConfigError(f"is not needed, since {MODEL_LR} sets the peak; remove it", "callback.relative")
        if self._model["scheduler"] is not None and under("model.scheduler"):
            fix = "remove it, and use schedule= or callback.plateau.monitor="
            raise ConfigError(f"has no effect, since lightning_sched sets the rate; {fix}", "model.scheduler")
        if self.optimizer is None and any(isinstance(rule, ParamGroup) and rule.optimizer for rule in self.groups):
            raise ConfigError("the app's own optimizer cannot be mixed with another; add optimizer=adamw", "groups")
        if self.optimizer and self.inherits_its_peak and self.model_rate is None:
            raise ConfigError("is needed, since model.optimizer has no lr", "lr")
        if self.optimizer:
            fields = [each for each in under("model.optimizer") if each.key != MODEL_LR]
            self._report_unused(fields, "optimizer_file" if self._config["optimizer_file"] else "optimizer")
        for key in ("schedule", "optimizer"):
            if self._config[f"{key}_file"]:
                self._report_unused([each for each in under(key) if each.key != key], f"{key}_file")
        if self._config["lr"] is not None and self._peak_key:
            self._report_unused(under(self._peak_key), "lr")
        self._check_model_rate()

    def _report_unused(self, settings: Sequence[Setting], rival: str) -> None:
        """The command line or a later file may replace a file's setting. Any other unused setting is a mistake."""
        for setting in settings:
            if not self._origins.is_overridden(setting, by=rival):
                raise ConfigError(f"has no effect, since {rival}= replaces it; remove one of the two", setting.key)
            self.notes.append(printable(f"{setting.key} from {setting.file} is unused, since {rival}= replaces it."))

    def _check_model_rate(self) -> None:
        if self.inherits_its_peak or self.model_rate in (None, peak_of(self._selected)):
            return
        if MODEL_LR in self.typed_keys:
            files = [each.file for each in self._origins.choices if each.key == self._rate_key]
            where = printable(f" in {files[-1]}") if files and files[-1] else ""
            raise ConfigError(f"has no effect, since {self._rate_key}{where} sets the rate; change that", MODEL_LR)
        if self._rate_key == "schedule" or peak_of(self._selected) is None or self._origins.under(MODEL_LR):
            self.notes.append(f"{MODEL_LR} is unused, since {self._rate_key} sets the rate.")
