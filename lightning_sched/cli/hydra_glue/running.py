"""The Hydra job that is running: its config, its overrides, and how it ends on a mistake."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_sched.cli.hydra_glue.overrides import key_of
from lightning_sched.cli.system_errors import reporting_system_errors
from lightning_sched.config.errors import ConfigError


def as_plain(config: DictConfig) -> dict[str, Any]:
    plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return dict(plain)


def selected_option(group: str) -> str | None:
    option: str | None = HydraConfig.get().runtime.choices.get(group)
    return option


def job_number() -> int | None:
    """Within a sweep."""
    return int(HydraConfig.get().job.num) if HydraConfig.get().mode == RunMode.MULTIRUN else None


def overrides() -> list[str]:
    return list(HydraConfig.get().overrides.task)


def overridden_keys() -> list[str]:
    return list(map(key_of, overrides()))


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """A single run ends with one line. A sweep goes on, and Hydra names the failed job at its end."""
    try:
        with reporting_system_errors():
            yield
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise
        sys.exit(1)
