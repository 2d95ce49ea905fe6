"""Burn's file of per-group schedules, and its matchers as `ParamGroup`s."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_sched.config.base import Config, to_data
from lightning_sched.config.errors import ConfigError, shown, within
from lightning_sched.config.readers import read_choice, read_list, read_text
from lightning_sched.optim.groups.rules import ParamGroup
from lightning_sched.schedules.base import ScheduleLike

if TYPE_CHECKING:
    from typing_extensions import Self


def _read_variant(value: Any, tags: Sequence[str]) -> tuple[str, Any]:
    if not isinstance(value, Mapping) or len(value) != 1:
        raise ConfigError(f"expected one key out of {', '.join(tags)}, got {shown(value)}")
    ((tag, body),) = value.items()
    return read_choice(tags, tag), body


def _from_rust(pattern: str) -> str:
    """A pattern of Rust's `regex` as a group that can stand within a longer Python pattern."""
    if "[:" in pattern or "&&" in pattern:
        raise ConfigError(f"{shown(pattern)} has a character class that Python reads differently")
    flags = re.match(r"\(\?([ims]+)\)", pattern)
    body = pattern[flags.end() :] if flags else pattern
    return f"(?{flags[1] if flags else ''}:{body})".replace(r"\z", r"\Z")


@dataclass(frozen=True)
class _Matcher(Config, family="matcher"):
    kind: str
    items: Any = ()

    @classmethod
    def _read(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            return cls(read_choice(["All"], value))
        kind, body = _read_variant(value, ["Path", "Combined", "Explicit"])
        if kind == "Explicit":
            raise ConfigError("Explicit holds Burn's parameter ids, which mean nothing here; match by Path")
        with within(kind):
            if kind == "Combined":
                return cls(kind, read_list(cls._read, body))
            kind, body = _read_variant(body, ["Exact", "Include", "Regex"])
            with within(kind):
                return cls(kind, read_list(read_text, body))

    def _body(self, burn: bool) -> Any:
        body = {self.kind: to_data(self.items)}
        return "All" if self.kind == "All" else body if self.kind == "Combined" else {"Path": body}

    def _lookahead(self) -> str:
        """A pattern that consumes nothing, and holds at the start of the names that match."""
        if self.kind == "Exact":
            options = [rf"(?={re.escape(name)}\Z)" for name in self.items]
        elif self.kind == "Combined":
            options = [matcher._lookahead() for matcher in self.items]
        else:
            translate = _from_rust if self.kind == "Regex" else re.escape
            options = ["".join(f"(?=.*{translate(item)})" for item in self.items)]
        return f"(?:{'|'.join(options)})" if options else "(?!)"


@dataclass(frozen=True)
class _Selection(Config, family="selection", tag="group"):
    matcher: _Matcher
    excludes: _Matcher | None = None


@dataclass(frozen=True)
class _SchedulerGroup(Config, family="scheduler_group", tag="scheduler_group"):
    group: _Selection
    scheduler: ScheduleLike

    def validate(self) -> None:
        self._rule("")

    def _rule(self, name: str) -> ParamGroup:
        excludes = f"(?!{self.group.excludes._lookahead()})" if self.group.excludes else ""
        return ParamGroup(name=name, regex=f"^{excludes}{self.group.matcher._lookahead()}", schedule=self.scheduler)


@dataclass(frozen=True)
class ModuleLrSchedulerConfig(Config, family="module_schedule"):
    """Burn's file of schedules for parameter groups.

    Give `base` to the callback, and `groups` to the optimizer's `init`.

    Args:
        base: The schedule of the parameters that are in no group.
        scheduler_groups: In Burn's layout, each a `group` with its matcher, and a `scheduler`.

    Example:
        >>> head = {"group": {"matcher": {"Path": {"Include": ["head"]}}}, "scheduler": 0.1}
        >>> ModuleLrSchedulerConfig(0.01, [head]).groups[0].schedule
        Constant(lr=0.1)
    """

    base: ScheduleLike
    scheduler_groups: Sequence[_SchedulerGroup] = ()

    @property
    def groups(self) -> tuple[ParamGroup, ...]:
        """The `scheduler_groups` as rules."""
        return tuple(each._rule(f"group{index}") for index, each in enumerate(self.scheduler_groups))
