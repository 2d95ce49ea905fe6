"""Where `LayerDecay` rules place a module's parameters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase

from lightning_sched.optim.groups import LayerDecay

Names = Sequence[Sequence[str]]  # for each parameter in the module's order; a shared one has several


class Hold(IntEnum):
    """How a rule holds a parameter. Of several rules, the one with the lowest wins."""

    LAYER = 0
    BETWEEN_LAYERS = 1
    STEM = 2


@dataclass(frozen=True)
class Place:
    hold: Hold
    label: str
    scale: float


@dataclass(frozen=True)
class Stack:
    """The layers that one rule has found, and the places that it offers, by the index of the parameter."""

    rule: LayerDecay
    layers: Sequence[str]
    places: dict[int, Place]


def find_stack(rule: LayerDecay, names: Names) -> Stack:
    reached = {
        index: matching_prefix(own[0], rule.layers)
        for index, own in enumerate(names)
        if own and (not rule.within or any(matching_prefix(name, rule.within) for name in own))
    }
    depths = {layer: depth for depth, layer in enumerate(dict.fromkeys(filter(None, reached.values())))}
    last = max((index for index, layer in reached.items() if layer), default=-1)
    places, outside = {}, Place(Hold.STEM, "stem", rule.decay ** (len(depths) + 1))
    for index, layer in reached.items():
        if layer:
            label, scale = f"layer{depths[layer]}", rule.decay ** (len(depths) - depths[layer])
            places[index], outside = Place(Hold.LAYER, label, scale), Place(Hold.BETWEEN_LAYERS, label, scale)
        elif index < last:
            places[index] = outside
    return Stack(rule, list(depths), places)


def holder_of(parameter: int, stacks: Sequence[Stack]) -> Stack | None:
    """A parameter takes one rule: the one whose layers hold it, or else the first whose stem holds it."""
    offers = [stack for stack in stacks if parameter in stack.places]
    return min(offers, key=lambda stack: stack.places[parameter].hold, default=None)


def matching_prefix(name: str, globs: Sequence[str]) -> str | None:
    """The start of `name` that one of the globs matches. Here `*` stops at a dot."""
    path = name.split(".")
    for glob in globs:
        parts = glob.split(".")
        if len(parts) <= len(path) and all(map(fnmatchcase, path, parts)):
            return ".".join(path[: len(parts)])
    return None


def patterns_meant(globs: Sequence[str], names: Sequence[str]) -> list[str]:
    """The patterns that match what `globs` would if they could start anywhere and `*` could cross a dot."""
    found = []
    for glob in globs:
        *parents, last = glob.split(".")
        starts = [".".join(parents), ".".join(["*", *parents])]
        for path in (name.split(".") for name in names):
            for size in range(1, len(path) - 1):
                parent = ".".join(path[:size])
                if fnmatchcase(path[size], last) and any(fnmatchcase(parent, start) for start in starts):
                    found.append(".".join([*(re.sub(r"^\d+$", "*", part) for part in path[:size]), last]))
                    break
    return list(dict.fromkeys(found))
