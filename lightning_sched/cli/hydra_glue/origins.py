"""Where the values of an app's config come from. The composed config does not show that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from lightning_sched.cli.hydra_glue.running import overrides

KEYS_ENTRY = "lightning_sched_keys"


@dataclass(frozen=True)
class Setting:
    key: str  # the dotted path of one value
    value: Any
    file: str | None = None  # `None` for the command line

    def is_under(self, node: str) -> bool:
        return self.key == node or self.key.startswith(f"{node}.")


@dataclass(frozen=True)
class Origins:
    """The settings of the running job, in the order in which Hydra has applied them."""

    defaults: list[Setting] = field(default_factory=list)  # of the app's files that come before our keys
    choices: list[Setting] = field(default_factory=list)  # of later files, such as an experiment, and the command line
    presets: list[Setting] = field(default_factory=list)  # of the app's own files in the groups schedule and optimizer

    @classmethod
    def of_this_job(cls) -> "Origins":
        origins = cls()
        if not HydraConfig.initialized():
            return origins
        settings: list[Setting] = []
        for file, package, content in _files():
            if file == KEYS_ENTRY:  # a config that Hydra has saved lacks it, and then tells us nothing
                origins.defaults.extend(settings)
                settings = origins.choices
            elif content:
                target = origins.presets if package in ("schedule", "optimizer") else settings
                target.extend(_flatten(package, content, f"{file}.yaml"))
        for override in OverridesParser.create().parse_overrides(overrides()):
            key = override.key_or_group
            if override.is_delete():
                origins.choices[:] = [each for each in origins.choices if not each.is_under(key)]
            else:
                origins.choices.extend(_flatten(key, override.value(), None))
        return origins

    @property
    def typed_keys(self) -> list[str]:
        return [each.key for each in self.choices if each.file is None]

    def under(self, node: str) -> list[Setting]:
        return [each for each in self.choices if each.is_under(node)]

    def is_overridden(self, setting: Setting, by: str) -> bool:
        """Whether a later file, or the command line after a file, sets something under the key `by`."""
        later = self.choices[self.choices.index(setting) :]
        return any(each.is_under(by) and each.file != setting.file for each in later)


def _files() -> Iterator[tuple[str, str, Any]]:
    """Each entry of the defaults list: its name, its package, and its content if it is one of the app's files."""
    hydra = GlobalHydra.instance()
    if not hydra.is_initialized():  # a test has composed the config and left Hydra
        return
    loader, job = hydra.config_loader(), HydraConfig.get()
    search_paths = [each for each in job.overrides.hydra if "hydra.searchpath" in each]
    own_sources = [source for source in loader.get_sources() if source.provider in ("main", "command-line")]
    for entry in loader.compute_defaults_list(job.job.config_name, [*search_paths, *overrides()], RunMode.RUN).defaults:
        source = next((each for each in own_sources if each.is_config(entry.config_path)), None)
        content = source and OmegaConf.to_container(source.load_config(entry.config_path).config)
        yield entry.config_path.removesuffix(".yaml"), entry.package, content


def _flatten(key: str, value: Any, file: str | None) -> Iterator[Setting]:
    if not isinstance(value, Mapping):
        yield Setting(key, value, file)
        return
    for name, item in value.items():
        yield from _flatten(f"{key}.{name}" if key else str(name), item, file)
