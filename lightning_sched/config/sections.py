"""Finds a config within the file of a whole project, such as the `config.json` that Burn's examples save.

A section counts if it names its type, holds only fields of ours, or has a name that says what it is. A project may
schedule its noise or its momentum too, so a section is never picked from among several.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_sched.config.errors import ConfigError, Messages, misspelt, printable
from lightning_sched.config.readers import fold

# The words in the name of a section. `lr_scheduler` is the rate's by its name, and `noise_schedule` is not.
_OWN_WORDS = {"schedule": r"lr|sched\w*", "optimizer": r"opt|optim|optimi[sz]er"}
_NEUTRAL_WORDS = r"lr|learning|rate|sched\w*|opt\w*|config|cfg|model|train\w*"
_RATE_KEYS = re.compile(r"lr|learning_rate|.*(warm_?up|cool_?down).*")
_TYPE_KEYS = ("type", "_target_", "class_path")

_Path = tuple[str, ...]


@dataclass(frozen=True)
class Family:
    name: str
    tags: Collection[str]  # folded
    fields: Collection[str]
    any_fields: Collection[str]  # of all families

    def is_tag(self, value: object) -> bool:
        return isinstance(value, str) and fold(value) in self.tags

    def is_tagged(self, data: Mapping[Any, Any]) -> bool:
        return (len(data) == 1 and self.is_tag(next(iter(data)))) or self.is_tag(data.get("type"))


def find_section(data: Any, family: Family) -> tuple[str | None, Any]:
    """The name and the contents of the one section that holds a config of this family, or else `None` and `data`."""
    if family.name not in _OWN_WORDS or not isinstance(data, Mapping) or _is_one_config(data, family):
        return None, data
    sections = dict(_sections(data, family, ()))
    names = printable(", ".join(".".join(path) for path in list(sections)[:10]))
    if len(sections) > 1:
        raise ConfigError(f"has several sections that could be meant ({names}); save one of them as a file of its own")
    if not sections:
        if any(key in _TYPE_KEYS or key in family.any_fields for key in data):  # so that parsing names the mistake
            return None, data
        raise ConfigError(f"holds no {family.name}, and has no section for one; name that section {family.name}")
    ((path, section),) = sections.items()
    if family.name == "schedule" and not _is_named(path, family):
        problem = f"has a schedule under {names}, whose name does not say that it is the learning rate's"
        raise ConfigError(f"{problem}; if it is, name it lr_scheduler or save it as a file of its own")
    _announce_what_is_left_out(data, path, family)
    return names, section


def _is_one_config(data: Mapping[Any, Any], family: Family) -> bool:
    """A wrapper with a typo, or without its `type`, is one config too, or its child would be taken for the whole."""
    has_only_fields = len(data) > 1 and all(key in family.fields or misspelt(key, family.fields) for key in data)
    is_a_wrapper = has_only_fields or any(map(family.is_tag, data.values()))
    has_groups = "base" in data and "scheduler_groups" in data  # Burn's schedule with one for each group
    wraps_a_child = family.name == "schedule" and "scheduler" in data and is_a_wrapper
    return family.is_tagged(data) or wraps_a_child or has_groups


def _sections(data: Mapping[Any, Any], family: Family, parents: _Path) -> Iterator[tuple[_Path, Any]]:
    for key, value in data.items():
        if not isinstance(value, Mapping):
            continue
        path = (*parents, str(key))
        is_a_config = family.is_tagged(value) or (len(value) > 2 and all(each in family.fields for each in value))
        is_a_config |= _is_named(path, family) and _is_one_config(value, family)
        inner = [] if is_a_config else list(_sections(value, family, path))
        yield from [(path, value)] if is_a_config or (_is_named(path, family) and not inner) else inner


def _is_named(path: _Path, family: Family) -> bool:
    """Whether the path says that the section is this family's, and says nothing else."""
    words = [re.findall(r"[a-z]+", key.lower()) for key in path]
    is_own = any(re.fullmatch(_OWN_WORDS[family.name], word) for word in words[-1])
    return is_own and all(re.fullmatch(_NEUTRAL_WORDS, word) for key in words for word in key)


def _announce_what_is_left_out(data: Mapping[Any, Any], path: _Path, family: Family) -> None:
    """Announce the keys beside the section that seem to belong to it, since they are not read."""
    keys = [str(key) for key, value in data.items() if value is not None and not isinstance(value, Mapping)]
    left_out = [
        key for key in keys if key in family.fields or (family.name == "schedule" and _RATE_KEYS.fullmatch(key))
    ]
    if left_out:
        message = f"Only the section {'.'.join(path)} of the file is read, and not {', '.join(left_out[:10])}."
        Messages().announce(printable(message))
