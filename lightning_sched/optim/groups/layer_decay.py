"""Where `LayerDecay` rules place a module's parameters, and why a rule is refused that is hardly meant so.

A rule sees only names and their order, so the doubts go by how models are usually built. `within="*"` settles all.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from fnmatch import fnmatchcase
from itertools import takewhile

from lightning_sched.config.errors import printable
from lightning_sched.optim.groups.rules import LayerDecay

Names = Sequence[Sequence[str]]  # for each parameter in the module's order; a shared one has several


class Role(IntEnum):
    """What a parameter is to a rule. Of several rules, the one with the lowest wins."""

    LAYER = 0
    BETWEEN_LAYERS = 1
    STEM = 2


@dataclass(frozen=True)
class Place:
    role: Role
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
    places, outside = {}, Place(Role.STEM, "stem", rule.decay ** (len(depths) + 1))
    for index, layer in reached.items():
        if layer:
            label, scale = f"layer{depths[layer]}", rule.decay ** (len(depths) - depths[layer])
            places[index], outside = Place(Role.LAYER, label, scale), Place(Role.BETWEEN_LAYERS, label, scale)
        elif index < last:
            places[index] = outside
    return Stack(rule, list(depths), places)


def holder_of(parameter: int, stacks: Sequence[Stack]) -> Stack | None:
    """A parameter takes one rule: the one whose layers hold it, or else the first whose stem holds it."""
    offers = [stack for stack in stacks if parameter in stack.places]
    return min(offers, key=lambda stack: stack.places[parameter].role, default=None)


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


_INPUT_NAMES = re.compile(r"emb|stem|patch|token|pos(?!e)|input|feature|front|shared|w[tp]e|conv_proj", re.IGNORECASE)
_OUTPUT_NAMES = re.compile(r"head|classifier|logit|pooler|^fc$|(^|_)out(put)?(_|$)", re.IGNORECASE)
_NUMBERED_TOWER = re.compile(r"(tower|branch|encoder|backbone|model|net|expert)e?s?[._]?\d+", re.IGNORECASE)
_STEMS_OF_ANY_SIZE = ("patch_embed", "embeddings", "stem")  # a hybrid ViT has a whole ResNet there
_MOST_TENSORS_IN_A_STEM = 40  # a ResNet-18 has 62, and the convolutions in front of wav2vec 2 have up to 28


def doubts_about(stack: Stack, stacks: Sequence[Stack], names: Names, trained: Sequence[bool]) -> Iterator[str]:
    """`stacks` holds those of all rules. `trained` says which parameters require a gradient."""
    if "*" in (stack.rule.within or ()):  # the whole model is meant, as it is
        return
    held = [index for index in stack.places if holder_of(index, stacks) is stack]
    if lost := [index for index, place in stack.places.items() if place.role == Role.LAYER and index not in held]:
        yield (
            f"an earlier LayerDecay holds {printable(names[lost[0]][0])} too, and a parameter takes only the first "
            "rule whose layers hold it. Remove one of the two, or multiply their decays in one."
        )
    yield from _joined_stacks(stack)
    yield from _whole_stack_as_a_layer(stack, [own[0] for own in names if own])
    yield from _parts_of_a_block_as_layers(stack)

    stem = [index for index in held if stack.places[index].role == Role.STEM]
    stem = [index for index in stem if not any(matching_prefix(name, stack.rule.layers) for name in names[index])]
    other_layers = [layer for other in stacks if other is not stack for layer in other.layers]
    parts = [] if stack.rule.within else _foreign_parts(stack, [names[index][0] for index in stem], other_layers)
    for index in stem:
        scale = stack.places[index].scale
        # Two rules that give a parameter the same place agree on it, as on an embedding that their towers share.
        is_agreed = any(other.places.get(index) == stack.places[index] for other in stacks if other is not stack)
        part = matching_prefix(names[index][0], parts)
        if part and trained[index] and scale != 1 and not is_agreed:
            within = _within(stack, parts, [names[each][0] for each in held])
            yield (
                f"{printable(names[index][0])} comes before the layers, so the rule takes it for their stem and "
                f"scales it by {scale:.2g}. To leave {printable(part)} alone, add within={within}."
            )
            return


def _joined_stacks(stack: Stack) -> Iterator[str]:
    """Two towers differ by a word, or are numbered as `encoder1` is. Any other number counts the stages of one."""
    for glob in stack.rule.layers:
        parents = (layer.rpartition(".")[0] for layer in stack.layers if matching_prefix(layer, [glob]))
        towers = list(
            dict.fromkeys(parent if _NUMBERED_TOWER.search(parent) else _any_number(parent) for parent in parents)
        )
        if len(towers) > 1:
            patterns = printable(", ".join(f'"{tower}.{glob.rpartition(".")[2]}"' for tower in towers))
            yield (
                f"the pattern joins {printable(' and '.join(towers))} into one stack of {len(stack.layers)} layers. "
                f"Give each a rule of its own, with within=. If one stack is meant, write layers=[{patterns}]."
            )


def _whole_stack_as_a_layer(stack: Stack, names: Sequence[str]) -> Iterator[str]:
    for layer in stack.layers:
        is_chosen = len(stack.layers) > 1 and layer in stack.rule.layers
        if not is_chosen and not re.search(r"\d", layer.rpartition(".")[2]):
            inside = [name for name in names if name.startswith(f"{layer}.")]
            if blocks := _repeated_blocks(inside):
                parent = max(blocks, key=blocks.__getitem__)
                yield printable(f'{layer} counts as one layer. For each block within it, write layers="{parent}.*".')
                return


def _parts_of_a_block_as_layers(stack: Stack) -> Iterator[str]:
    for glob in stack.rule.layers:
        layers = [layer.rpartition(".") for layer in stack.layers if matching_prefix(layer, [glob])]
        blocks, kinds = {parent for parent, _, _ in layers}, {_any_number(name) for _, _, name in layers}
        if glob.endswith(".*") and len(blocks) > 1 and len(kinds) > 1 and all(block[-1].isdigit() for block in blocks):
            fix = f'For one rate in each block, write layers="{glob.removesuffix(".*")}".'
            yield printable(f"each part of {layers[0][0]}, such as {layers[0][2]}, counts as a layer. {fix}")


def _any_number(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _foreign_parts(stack: Stack, stem: Sequence[str], other_layers: Sequence[str]) -> list[str]:
    """The modules in the stem that do not seem to feed the layers."""
    parts: dict[str, list[str]] = defaultdict(list)
    for name in stem:
        parts[_branch(name, stack.layers[0])].append(name)
    deepest = max((part.count(".") for part in parts), default=0)
    foreign = []
    for part, members in parts.items():
        name = part.rpartition(".")[2]
        is_large = len(members) > _MOST_TENSORS_IN_A_STEM and name not in _STEMS_OF_ANY_SIZE
        is_a_tower = is_large or any(matching_prefix(x, [part]) for x in other_layers)
        is_a_head = _OUTPUT_NAMES.search(name)
        is_outside = part.count(".") < deepest  # the module around the layers has a stem of its own
        is_unexplained = (is_outside or _repeated_blocks(members)) and not _INPUT_NAMES.search(name)
        if is_a_tower or is_a_head or is_unexplained:
            foreign.append(part)
    return foreign


def _within(stack: Stack, foreign: Sequence[str], held: Sequence[str]) -> str:
    """The value of `within` that keeps the layers and the rest of their stem."""
    kept = [name for name in held if not matching_prefix(name, foreign)]
    depth = max(part.count(".") for part in foreign) + 1  # just enough of each name to tell the foreign parts apart
    branches = (_branch(name, stack.layers[0]).split(".")[:depth] for name in kept)
    patterns = list(dict.fromkeys(printable(".".join(branch)) for branch in branches))
    return f'"{patterns[0]}"' if len(patterns) == 1 else str(patterns).replace("'", '"')


def _branch(name: str, layer: str) -> str:
    """The outermost module that holds `name` and not `layer`."""
    path = name.split(".")
    shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(path, layer.split("."))))
    return ".".join(path[: len(shared) + 1])


def _repeated_blocks(names: Sequence[str]) -> dict[str, int]:
    """The modules whose numbered children mostly have the same parameters, with the number of those children."""
    blocks: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if found := re.fullmatch(r"(.*?)\.(\d+)(\..*)?", name):
            blocks[found[1]][found[2]].append(found[3] or "")
    counts = {parent: max(Counter(map(tuple, children.values())).values()) for parent, children in blocks.items()}
    return {parent: count for parent, count in counts.items() if count > 1 and 2 * count > len(blocks[parent])}
