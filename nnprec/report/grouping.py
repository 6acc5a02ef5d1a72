"""A large model's layers or parameters, grouped by their paths into blocks and into kinds."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nnprec.report.document import grouped

TOP_LEVEL = "(top level)"
FITS = 20  # up to this many layers or parameters get a row each

_MOST_SERIES = 16  # such as the embedding, the encoder's blocks and the head
_BLOCK_ENDS = (re.compile(r"(?:^|\.)\d+(?=\.|$)"), re.compile(r"\d+(?=[./]|$)"))  # h.3, block3


class ModulePlace(NamedTuple):
    block: str  # model.layers.3, or a module outside the blocks
    kind: str  # mlp.up_proj; empty for the block itself


class Group(NamedTuple):
    name: str
    members: tuple[int, ...]  # indices of what was grouped, in order


def parameter_blocks(names: Sequence[str], most: int | None = None) -> list[Group]:
    """Such as `model.layers.3`, in the names' order. Past `most` blocks, neighbours merge."""
    blocks = groups_of(place.block for place in _of_parameters(names))
    return blocks if most is None else folded(blocks, most)


def parameter_kinds(names: Sequence[str]) -> list[Group]:
    """Such as `self_attn.q_proj.weight`. A parameter that is like no other keeps its own name."""
    kinds = groups_of(place.kind for place in _of_parameters(names))
    return [Group(_kind_name(kind, names), kind.members) for kind in kinds]


def _kind_name(kind: Group, names: Sequence[str]) -> str:
    """A ResNet has a `conv1.weight` of its own, beside those of its blocks."""
    if len(kind.members) == 1:
        return names[kind.members[0]]
    return f"*.{kind.name}" if kind.name in names else kind.name


def _of_parameters(names: Sequence[str]) -> list[ModulePlace]:
    """Where the block is the module itself, `dense3.bias` is of the kind `dense*.bias`."""
    parts = [name.rpartition(".") for name in names]
    return [
        ModulePlace(block, f"{kind or _stem(block) + '*'}.{leaf}")
        for (block, kind), (_, _, leaf) in zip(places([x[0] for x in parts]), parts, strict=True)
    ]


def places(paths: Sequence[str]) -> list[ModulePlace]:
    """A block is the shortest numbered start of a module's path that holds at most half of them."""
    starts = {
        path: [*dict.fromkeys(path[: m.end()] for ends in _BLOCK_ENDS for m in ends.finditer(path))]
        for path in set(paths)
    }
    sizes = Counter(start for path in paths for start in starts[path])

    def place(path: str) -> ModulePlace:
        block = next((start for start in starts[path] if 2 * sizes[start] <= len(paths)), None)
        if block is None:
            return ModulePlace(path or TOP_LEVEL, path or TOP_LEVEL)
        # Experts are one kind.
        return ModulePlace(block, re.sub(r"(?<=experts\.)\d+", "*", path[len(block) + 1 :]))

    return list(map(place, paths))


def groups_of(keys: Iterable[str]) -> list[Group]:
    """The indices of each key."""
    found = grouped(enumerate(keys), lambda item: item[1])
    return [Group(key, tuple(index for index, _ in items)) for key, items in found.items()]


def folded(blocks: Sequence[Group], limit: int) -> list[Group]:
    """Past `limit` blocks, neighbours merge. Lone modules keep their rows."""
    series = _series(blocks)
    series = series if len(series) <= _MOST_SERIES else [[*blocks]]
    lengths = [len(each) for each in series if len(each) > 1]
    step = 1
    while sum(-(-length // step) for length in lengths) > max(limit, len(lengths)):
        step += 1
    return [_merged(each[i : i + step]) for each in series for i in range(0, len(each), step)]


def members_of(groups: Iterable[Group]) -> tuple[int, ...]:
    return tuple(sorted(index for group in groups for index in group.members))


def _series(blocks: Sequence[Group]) -> list[list[Group]]:
    """Neighbours whose names differ only in their last number."""
    series: list[list[Group]] = []
    for block in blocks:
        if not series or _stem(series[-1][0].name) != _stem(block.name):
            series.append([])
        series[-1].append(block)
    return series


def _stem(name: str) -> str:
    return name.rstrip("0123456789")


def _merged(blocks: Sequence[Group]) -> Group:
    if len(blocks) == 1:
        return blocks[0]
    first, last = blocks[0].name, blocks[-1].name
    alike = all(_stem(block.name) == _stem(first) != block.name for block in blocks)
    end = f"-{last.removeprefix(_stem(first))}" if alike else f" to {last}"
    return Group(first + end, members_of(blocks))
