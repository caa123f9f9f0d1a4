"""Entries for `rename`, proposed by shape and order where `torch_rules` found no key. None is applied."""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from shardax.geometry.box import Shape
from shardax.planning.porting.index_patterns import INDEX, as_patterns
from shardax.planning.rules import TorchKey

_QKV = ("query", "key", "value")
_SUFFIXES = ("weight", "bias", "running_mean", "running_var")
_LINES_SHOWN = 60
# Safetensors lists its keys alphabetically. These words tell where in a block a layer runs.
_RANKS = {
    word: rank
    for rank, words in enumerate(
        (
            "embed embedding embeddings stem input pre before q query",
            "k key",
            "v value",
            "attn attention gate",
            "up",
            "",
            "down downsample o out output post after",
            "final head classifier",
        )
    )
    for word in words.split() or [""]
}


@dataclasses.dataclass(frozen=True)
class _Module:
    """A layer, or a parameter on its own, with the shape of each tensor as PyTorch stores it."""

    name: str
    shapes: frozenset[tuple[str, Shape]]
    members: tuple[str, ...]  # its paths or keys


@dataclasses.dataclass(frozen=True)
class Proposal:
    """The `text` to paste, and the paths and keys that it would pair."""

    text: str
    paths: frozenset[str]
    keys: frozenset[str]


def propose(
    missing: Sequence[tuple[str, TorchKey]], unused: Mapping[str, Shape], found: Collection[str]
) -> Proposal | None:
    """For the `missing` paths, in the order of their rules. `found` are the paths that have a source."""
    here = _in_model_order(_modules(_wanted(missing)))
    loose = sorted(unused, key=_stored_order)
    counters = [key for key in loose if key.endswith(".num_batches_tracked")]
    split = ((key, *key.rpartition(".")[::2]) for key in loose)
    stored = _modules((name, suffix, unused[key], key) for key, name, suffix in split if suffix in _SUFFIXES)
    pairs = _pairs(_with_fused_attention(here, stored), stored)
    taken = {key for _, theirs, _ in pairs for key in theirs.members}.union(counters)
    singles = _modules((key, "", unused[key], key) for key in loose if key not in taken)
    pairs += _pairs([module for module in here if dict(module.shapes).keys() == {""}], singles)
    if not pairs:
        return None
    paths = frozenset(path for ours, _, _ in pairs for path in ours.members)
    names = {theirs.name for _, theirs, _ in pairs}
    keys = {key for _, theirs, _ in pairs for key in theirs.members}
    keys.update(key for key in counters if key.rpartition(".")[0] in names)
    collections = {key.collection for _, key in missing}
    others = {path.removeprefix(c) for path in (*found, *dict(missing).keys() - paths) for c in collections}
    place = {path: index for index, module in enumerate(here) for path in module.members}
    pairs.sort(key=lambda pair: place[pair[0].members[0]])
    rows = _shortened([(ours.name, theirs.name, sure) for ours, theirs, sure in pairs], others)
    lines = [
        f"    {json.dumps(ours)}: {json.dumps(theirs)}," + ("" if sure else "  # by order: check it")
        for ours, (theirs,), sure in as_patterns((ours, [theirs], sure) for ours, theirs, sure in rows)
    ]
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"    # and {len(lines) - _LINES_SHOWN} more, once these are in"]
    return Proposal("\n".join(lines), paths, frozenset(keys))


def _wanted(missing: Iterable[tuple[str, TorchKey]]) -> Iterable[tuple[str, str, Shape, str]]:
    for path, key in missing:
        name = path.removeprefix(key.collection)
        if key.shape is not None:
            yield name.rpartition(".")[0] if key.suffix else name, key.suffix, key.shape, path


def _modules(tensors: Iterable[tuple[str, str, Shape, str]]) -> list[_Module]:
    return [
        _Module(name, frozenset((suffix, shape) for _, suffix, shape, _ in own), tuple(row[3] for row in own))
        for name, own in _grouped(tensors, lambda row: row[0]).items()
    ]


def _grouped(items: Iterable[Any], by: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return groups


def _in_model_order(modules: list[_Module]) -> list[_Module]:
    """One rule stands for all layers, so the rules' order is interleaved again."""
    first: dict[str, int] = {}

    def place(module: _Module) -> list[Any]:
        steps = module.name.split(".")
        starts = (INDEX.sub("", ".".join(steps[: n + 1])) for n in range(len(steps)))
        return [
            (first.setdefault(start, len(first)), list(map(int, INDEX.findall(step))))
            for start, step in zip(starts, steps, strict=True)
        ]

    return sorted(modules, key=place)


def _stored_order(key: str) -> list[Any]:
    def place(step: str) -> Any:
        ranks = [_RANKS[word] for word in re.findall("[a-z]+", step.lower()) if word in _RANKS]
        return ranks[:1] or [_RANKS[""]], re.sub(r"\d+", lambda number: number[0].zfill(9), step)

    return list(map(place, key.split(".")))


def _with_fused_attention(here: list[_Module], stored: list[_Module]) -> list[_Module]:
    """Query, key and value as one module, if the checkpoint has too few of their shape but one of the sum."""
    have, need = (_grouped(modules, lambda module: module.shapes) for modules in (stored, here))
    by_name = {module.name: module for module in here}
    result = {module.name: module for module in here}
    for module in here:
        start = module.name.removesuffix(_QKV[0])
        trio = [by_name[start + role] for role in _QKV if start + role in by_name]
        tensors = [dict(member.shapes) for member in trio]
        if start == module.name or len(trio) < 3 or any(t.keys() != tensors[0].keys() for t in tensors):
            continue
        shapes = frozenset(
            (suffix, (sum(t[suffix][0] for t in tensors), *shape[1:]))
            for suffix, shape in module.shapes
            if shape
        )
        if shapes in have and len(have.get(module.shapes, ())) < len(need[module.shapes]):
            members = tuple(path for member in trio for path in member.members)
            result[module.name] = _Module(start + "+".join(_QKV), shapes, members)
            del result[trio[1].name], result[trio[2].name]
    return list(result.values())


def _pairs(here: list[_Module], stored: list[_Module]) -> list[tuple[_Module, _Module, bool]]:
    """Modules of equal shapes, each pair with whether more than their order speaks for it."""
    candidates = _grouped(stored, lambda module: module.shapes)
    pairs = []
    for shapes, ours in _grouped(here, lambda module: module.shapes).items():
        theirs = candidates.get(shapes, [])
        left, right = (_grouped(side, lambda m: tuple(INDEX.findall(m.name)[:1])) for side in (ours, theirs))
        counts = [{layer: len(group) for layer, group in side.items() if layer} for side in (left, right)]
        by_layer = counts[0] == counts[1]
        for a, b in ((left[layer], right.get(layer, [])) for layer in left) if by_layer else [(ours, theirs)]:
            pairs += _pairs_of_one_shape(a, b)
    return pairs


def _pairs_of_one_shape(ours: list[_Module], theirs: list[_Module]) -> list[tuple[_Module, _Module, bool]]:
    pairs = []
    for ending in (str, lambda name: name.rpartition(".")[2]):
        left, right = (_grouped(side, lambda m, end=ending: end(m.name)) for side in (ours, theirs))  # type: ignore[misc]
        for name, group in left.items():
            if len(group) == len(right.get(name, ())) and not name.isdigit():
                alike = list(zip(group, right[name], strict=True))
                pairs += [(a, b, len(group) == 1) for a, b in alike]
        ours = [module for module in ours if all(module is not a for a, _, _ in pairs)]
        theirs = [module for module in theirs if all(module is not b for _, b, _ in pairs)]
    if len(ours) == len(theirs):
        pairs += [(a, b, len(ours) == 1) for a, b in zip(ours, theirs, strict=True)]
    return pairs


def _shortened(rows: list[tuple[str, str, bool]], others: Collection[str]) -> list[tuple[str, str, bool]]:
    """Returns a parent in place of its children, if all keep their own names under it.

    `others` must stay as they are.
    """
    under: dict[str, list[tuple[str, str, bool] | None]] = {}
    for name, row in (*((row[0], row) for row in rows), *((name, None) for name in others)):
        steps = name.split(".")
        for count in range(len(steps)):
            under.setdefault(".".join(steps[:count]), []).append(row)

    def target(parent: str, row: tuple[str, str, bool] | None) -> str | None:
        below = "" if row is None else "." + row[0].removeprefix(parent).lstrip(".")
        return f".{row[1]}".removesuffix(below)[1:] if row and f".{row[1]}".endswith(below) else None

    targets = {parent: {target(parent, row) for row in group} for parent, group in under.items()}
    result = {}
    for ours, theirs, sure in rows:
        steps = ours.split(".")
        parents = (".".join(steps[:count]) for count in range(len(steps)))
        parent = next((p for p in parents if len(targets[p]) == 1 and None not in targets[p]), None)
        if parent is None or len(under[parent]) == 1:
            result[ours] = (ours, theirs, sure)
        else:
            result[parent] = (parent, str(*targets[parent]), any(row and row[2] for row in under[parent]))
    return list(result.values())
