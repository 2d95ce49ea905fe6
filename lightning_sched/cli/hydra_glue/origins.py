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

    @classmethod
    def of_this_job(cls) -> "Origins":
        origins = cls()
        if not HydraConfig.initialized():
            return origins
        settings = origins.defaults
        for file, package, content in _files():
            if file == KEYS_ENTRY:
                settings = origins.choices
            elif content and package not in ("schedule", "optimizer"):  # those are options of our two groups
                settings += _flatten(package, content, f"{file.removesuffix('.yaml')}.yaml")
        for override in OverridesParser.create().parse_overrides(overrides()):
            if not override.is_delete():
                origins.choices.extend(_flatten(override.key_or_group, override.value(), None))
        return origins

    @property
    def typed_keys(self) -> list[str]:
        return [each.key for each in self.choices if each.file is None]

    def under(self, node: str) -> list[Setting]:
        return [each for each in self.choices if each.is_under(node)]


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
        yield entry.config_path, entry.package, content


def _flatten(key: str, value: Any, file: str | None) -> Iterator[Setting]:
    if not isinstance(value, Mapping):
        yield Setting(key, value, file)
        return
    for name, item in value.items():
        yield from _flatten(f"{key}.{name}" if key else str(name), item, file)
