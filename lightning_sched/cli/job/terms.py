"""The command's names for the keys and arguments that our messages mention."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_sched.config.base import field_names
from lightning_sched.config.errors import ConfigError, ScheduleWarning
from lightning_sched.config.phrases import Key, Pass, in_terms
from lightning_sched.engine.options import Options


@dataclass(frozen=True)
class CommandTerms:
    wrappers: Sequence[str]  # those of `cooldown` and `warmup` that wrap the selected schedule, outermost first

    def reword(self, message: str) -> str:
        return in_terms(message, self._name)

    def print_warning(self, message: str) -> None:
        print(f"warning: {self.reword(message)}", file=sys.stderr)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Our errors, warnings and announcements come as plain lines, in the command's terms."""
        show_other, log = warnings.showwarning, logging.getLogger("lightning_sched")

        def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
            if isinstance(message, ScheduleWarning):
                self.print_warning(message.args[0])
            else:
                show_other(message, category, *place, **more)

        with warnings.catch_warnings():
            warnings.showwarning = show
            log.addFilter(self._reword_record)
            try:
                yield
            except ConfigError as error:
                raise ConfigError(self.reword(error._message)) from None
            finally:
                log.removeFilter(self._reword_record)

    def _reword_record(self, record: logging.LogRecord) -> bool:
        record.msg = self.reword(record.msg)
        return True

    def _name(self, part: Key | Pass) -> str:
        if isinstance(part, Pass):
            return "set " + " and ".join(_as_key(argument) for argument in part.arguments)
        root, *rest = part.path
        if root in field_names(Options):
            return _as_key(str(part))
        if root != "schedule" or not rest:
            return str(part)
        for wrapper in self.wrappers:
            if rest[:1] != ["scheduler"]:
                return wrapper if rest == ["num_iters"] else str(Key((wrapper, *rest)))
            rest = rest[1:]
        return str(Key((root, *rest)))


def _as_key(argument: str) -> str:
    """The command's key for an argument of the callback."""
    return argument if argument == "budget" else f"callback.{argument}"
