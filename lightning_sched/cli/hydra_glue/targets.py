"""Hydra's `instantiate`, with its errors as ours."""

import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import hydra

from lightning_sched.cli.hydra_glue.overrides import IS_HYDRA_1_3
from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable


def instantiate(node: Any, key: str) -> Any:
    # Hydra 1.4 asks which targets are meant. Those are the ones that the user has named for this job.
    allowed = {} if IS_HYDRA_1_3 else {"_execution_whitelist_": list(_targets(node))}
    try:
        return hydra.utils.instantiate(node, _convert_="all", **allowed)
    except hydra.errors.InstantiationException as error:
        cause = error.__cause__ or error
        is_about_arguments = isinstance(cause, TypeError) and "argument" in str(cause)
        if not (is_about_arguments or isinstance(cause, ImportError | ConfigError | type(error))):
            raise cause from None  # a fault in the user's own code, which deserves its traceback
        raise ConfigError(printable(" ".join(str(cause).split())), key) from None


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "_target_" in node:
            yield from _names_of(node["_target_"])
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _targets(child)


def _names_of(target: str) -> Iterator[str]:
    """The name as it was given, and the one under which the target is defined. Hydra asks for both."""
    yield target
    with suppress(ImportError, AttributeError, ValueError):  # `instantiate` reports it
        found = pkgutil.resolve_name(target)
        yield f"{found.__module__}.{found.__qualname__}"
