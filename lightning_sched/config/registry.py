"""The config classes, by their family and type name. Users' classes from two modules may share a name."""

import sys
from typing import Any

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.readers import fold

# The classes of one name are keyed by their module's file: a script is `__main__` and may be imported too.
_FAMILIES: dict[str, dict[str, dict[str, Any]]] = {}

# We took these names after the first release. A program that has a class of its own by such a name keeps it.
_YIELDING = ("anneal", "lion", "lamb", "adafactor")


def register(cls: type, family: str, tag: str) -> None:
    """Register a class. If its module defines it again, as a notebook's cell does, the new one replaces it."""
    namesakes = _FAMILIES.setdefault(family, {}).setdefault(fold(tag), {})
    is_taken = any(is_ours(rival) and rival.__module__ != cls.__module__ for rival in namesakes.values())
    if is_taken and fold(tag) not in _YIELDING:
        raise TypeError(f"the type name {tag} is taken; give {cls.__name__} another name")
    namesakes[_file_of(cls.__module__)] = cls


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lightning_sched.")


def find(family: str, tag: str, module: str | None = None) -> Any:
    """The class of this name, or `None`. `module` decides between namesakes."""
    namesakes = _FAMILIES.get(family, {}).get(fold(tag), {})
    if module and _file_of(module) in namesakes:
        return namesakes[_file_of(module)]
    namesakes = {file: cls for file, cls in namesakes.items() if not is_ours(cls)} or namesakes
    if len(namesakes) > 1:
        modules = " and ".join(cls.__module__ for cls in namesakes.values())
        raise ConfigError(f"the modules {modules} each define the type {tag}; give one of the classes another name")
    return next(iter(namesakes.values()), None)


def families_with(tag: str) -> list[str]:
    return [family for family, tags in _FAMILIES.items() if fold(tag) in tags]


def classes(family: str | None = None) -> list[Any]:
    """The classes of one family, or of all families."""
    families = _FAMILIES.values() if family is None else [_FAMILIES[family]]
    return [cls for tags in families for namesakes in tags.values() for cls in namesakes.values()]


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or module
