"""Proposing entries for `rename`, by shape and order, where `torch_rules` found no key. None of them is applied."""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from shardax.geometry.box import Shape
from shardax.planning.porting.index_patterns import INDEX, as_patterns
from shardax.planning.porting.layer_types import ancestors
from shardax.planning.rules import TorchKey

Item = TypeVar("Item")
Label = TypeVar("Label", bound=Hashable)

_QKV = ("query", "key", "value")
_SUFFIXES = ("weight", "bias", "running_mean", "running_var")
_LINES_SHOWN = 60
# Safetensors lists its keys alphabetically. These words tell where in a block a layer runs.
_WORDS_IN_ORDER = (
    "embed embedding embeddings stem input pre before q query",
    "k key",
    "v value",
    "attn attention gate",
    "up",
    "",  # any other word
    "down downsample o out output post after",
    "final head classifier",
)
_RANKS = {word: rank for rank, words in enumerate(_WORDS_IN_ORDER) for word in words.split(" ")}


class _Tensor(NamedTuple):
    module: str
    suffix: str  # empty for a parameter on its own
    shape: Shape
    member: str  # its path or key


@dataclasses.dataclass(frozen=True)
class _Module:
    """A layer, or a parameter on its own, with the shape of each tensor as PyTorch stores it."""

    name: str
    shapes: frozenset[tuple[str, Shape]]
    members: tuple[str, ...]  # its paths or keys


class _Pair(NamedTuple):
    """A module of the model, and one of the checkpoint."""

    ours: _Module
    theirs: _Module
    is_sure: bool  # whether more than their order speaks for it


class _Rename(NamedTuple):
    """A line of the proposal."""

    ours: str
    theirs: str
    is_sure: bool


@dataclasses.dataclass(frozen=True)
class Proposal:
    """The `text` to paste, and the paths and keys that it would pair."""

    text: str
    paths: frozenset[str]
    keys: frozenset[str]


def propose(
    missing: Sequence[tuple[str, TorchKey]], unused: Mapping[str, Shape], found: Collection[str]
) -> Proposal | None:
    """Returns a proposal for the `missing` paths, which come in the order of their rules, or None.

    `unused` has the shapes of the keys that nothing took, and `found` the paths that have a source.
    """
    here = _in_model_order(_modules(_wanted(missing)))
    counters = [key for key in unused if key.endswith(".num_batches_tracked")]
    pairs = _all_pairs(here, unused, counters)
    if not pairs:
        return None
    paths = frozenset(path for pair in pairs for path in pair.ours.members)
    names = {pair.theirs.name for pair in pairs}
    keys = {key for pair in pairs for key in pair.theirs.members}
    keys.update(key for key in counters if key.rpartition(".")[0] in names)

    collections = {key.collection for _, key in missing}
    other_paths = {*found, *(dict(missing).keys() - paths)}
    others = {path.removeprefix(collection) for path in other_paths for collection in collections}
    place = {path: index for index, module in enumerate(here) for path in module.members}
    pairs.sort(key=lambda pair: place[pair.ours.members[0]])
    renames = [_Rename(pair.ours.name, pair.theirs.name, pair.is_sure) for pair in pairs]
    return Proposal(_text(_shortened(renames, others)), paths, frozenset(keys))


def _all_pairs(here: list[_Module], unused: Mapping[str, Shape], counters: Iterable[str]) -> list[_Pair]:
    """Pairs the stock layers first, and then the parameters on their own with the keys that are left."""
    keys = sorted(unused, key=_stored_order)
    layer_tensors = []
    for key in keys:
        module, _, suffix = key.rpartition(".")
        if suffix in _SUFFIXES:
            layer_tensors.append(_Tensor(module, suffix, unused[key], key))
    stored = _modules(layer_tensors)
    pairs = _pairs(_with_fused_attention(here, stored), stored)

    taken = {key for pair in pairs for key in pair.theirs.members}.union(counters)
    our_singles = [module for module in here if dict(module.shapes).keys() == {""}]
    their_singles = _modules(_Tensor(key, "", unused[key], key) for key in keys if key not in taken)
    return pairs + _pairs(our_singles, their_singles)


def _text(renames: Iterable[_Rename]) -> str:
    """Returns the renames as lines of a dict, with one pattern for all layers where that fits."""
    rows = [(ours, [theirs], is_sure) for ours, theirs, is_sure in renames]
    lines = []
    for ours, (theirs,), is_sure in as_patterns(rows):
        comment = "" if is_sure else "  # by order: check it"
        lines.append(f"    {json.dumps(ours)}: {json.dumps(theirs)},{comment}")
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"    # and {len(lines) - _LINES_SHOWN} more, once these are in"]
    return "\n".join(lines)


def _wanted(missing: Iterable[tuple[str, TorchKey]]) -> Iterable[_Tensor]:
    for path, key in missing:
        name = path.removeprefix(key.collection)
        if key.shape is not None:
            module = name.rpartition(".")[0] if key.suffix else name
            yield _Tensor(module, key.suffix, key.shape, path)


def _modules(tensors: Iterable[_Tensor]) -> list[_Module]:
    modules = []
    for name, group in _grouped(tensors, lambda tensor: tensor.module).items():
        shapes = frozenset((tensor.suffix, tensor.shape) for tensor in group)
        modules.append(_Module(name, shapes, tuple(tensor.member for tensor in group)))
    return modules


def _grouped(items: Iterable[Item], by: Callable[[Item], Label]) -> dict[Label, list[Item]]:
    groups: dict[Label, list[Item]] = {}
    for item in items:
        groups.setdefault(by(item), []).append(item)
    return groups


def _in_model_order(modules: list[_Module]) -> list[_Module]:
    """Sorts the modules layer by layer. They come rule by rule, and one rule stands for all layers."""
    first_seen: dict[str, int] = {}

    def place(module: _Module) -> list[tuple[int, list[int]]]:
        steps = module.name.split(".")
        places = []
        for count, step in enumerate(steps, 1):
            without_indices = INDEX.sub("", ".".join(steps[:count]))
            rank = first_seen.setdefault(without_indices, len(first_seen))
            places.append((rank, [int(index) for index in INDEX.findall(step)]))
        return places

    return sorted(modules, key=place)


def _stored_order(key: str) -> list[tuple[int, str]]:
    """Returns a sort key that guesses where in the model a tensor is used."""
    places = []
    for step in key.split("."):
        words = re.findall("[a-z]+", step.lower())
        rank = next((_RANKS[word] for word in words if word in _RANKS), _RANKS[""])
        with_padded_numbers = re.sub(r"\d+", lambda number: number[0].zfill(9), step)
        places.append((rank, with_padded_numbers))
    return places


def _with_fused_attention(here: list[_Module], stored: list[_Module]) -> list[_Module]:
    """Makes query, key and value one module, where the checkpoint has too few of their shape but one of their sum."""
    available = _by_shapes(stored)
    needed = _by_shapes(here)
    by_name = {module.name: module for module in here}
    result = {module.name: module for module in here}
    for query in here:
        start = query.name.removesuffix(_QKV[0])
        trio = [by_name[start + role] for role in _QKV if start + role in by_name]
        if start == query.name or len(trio) < 3:
            continue
        shapes = _fused_shapes(trio)
        are_too_few = len(available.get(query.shapes, ())) < len(needed[query.shapes])
        if shapes is not None and shapes in available and are_too_few:
            members = tuple(path for member in trio for path in member.members)
            result[query.name] = _Module(start + "+".join(_QKV), shapes, members)
            del result[trio[1].name], result[trio[2].name]
    return list(result.values())


def _fused_shapes(modules: list[_Module]) -> frozenset[tuple[str, Shape]] | None:
    """Returns the shapes of one module with the outputs of all `modules`, or None if they have different tensors."""
    tables = [dict(module.shapes) for module in modules]
    if any(table.keys() != tables[0].keys() for table in tables):
        return None
    fused = set()
    for suffix, shape in tables[0].items():
        if shape:
            outputs = sum(table[suffix][0] for table in tables)
            fused.add((suffix, (outputs, *shape[1:])))
    return frozenset(fused)


def _by_shapes(modules: list[_Module]) -> dict[frozenset[tuple[str, Shape]], list[_Module]]:
    return _grouped(modules, lambda module: module.shapes)


def _by_layer(modules: list[_Module]) -> dict[str | None, list[_Module]]:
    """Groups modules by their first index, or under None if they have none."""
    return _grouped(modules, lambda module: next(iter(INDEX.findall(module.name)), None))


def _layer_sizes(layers: Mapping[str | None, list[_Module]]) -> dict[str, int]:
    return {layer: len(modules) for layer, modules in layers.items() if layer is not None}


def _pairs(here: list[_Module], stored: list[_Module]) -> list[_Pair]:
    """Pairs modules of equal shapes, within each layer if both sides have as many in every layer."""
    candidates = _by_shapes(stored)
    pairs = []
    for shapes, ours in _by_shapes(here).items():
        theirs = candidates.get(shapes, [])
        our_layers = _by_layer(ours)
        their_layers = _by_layer(theirs)
        if _layer_sizes(our_layers) == _layer_sizes(their_layers):
            for layer, modules in our_layers.items():
                pairs += _pairs_of_one_shape(modules, their_layers.get(layer, []))
        else:
            pairs += _pairs_of_one_shape(ours, theirs)
    return pairs


def _pairs_of_one_shape(ours: list[_Module], theirs: list[_Module]) -> list[_Pair]:
    """Pairs modules by their whole names, then by the last steps of those, and the rest by order."""
    pairs: list[_Pair] = []
    for label in (_whole_name, _last_step):
        their_groups = _grouped(theirs, label)
        for name, group in _grouped(ours, label).items():
            if not name.isdigit():
                pairs += _pairs_by_order(group, their_groups.get(name, []))
        ours = [module for module in ours if all(module is not pair.ours for pair in pairs)]
        theirs = [module for module in theirs if all(module is not pair.theirs for pair in pairs)]
    return pairs + _pairs_by_order(ours, theirs)


def _pairs_by_order(ours: list[_Module], theirs: list[_Module]) -> list[_Pair]:
    if len(ours) != len(theirs):
        return []
    return [_Pair(our, their, is_sure=len(ours) == 1) for our, their in zip(ours, theirs, strict=True)]


def _whole_name(module: _Module) -> str:
    return module.name


def _last_step(module: _Module) -> str:
    return module.name.rpartition(".")[2]


def _shortened(renames: list[_Rename], others: Collection[str]) -> list[_Rename]:
    """Renames a parent in place of its children, if all of them keep their own names under it.

    A parent of any of the `others`, which must stay as they are, is never renamed.
    """
    children: dict[str, list[_Rename]] = {}
    for rename in renames:
        for parent in ancestors(rename.ours):
            children.setdefault(parent, []).append(rename)
    fixed = {parent for name in others for parent in ancestors(name)}
    new_names = {}
    for parent, group in children.items():
        candidate, *rivals = {_parents_new_name(parent, rename) for rename in group}
        if candidate is not None and not rivals and parent not in fixed:
            new_names[parent] = candidate

    result = {}
    for rename in renames:
        outermost = next((parent for parent in ancestors(rename.ours) if parent in new_names), None)
        if outermost is None or len(children[outermost]) == 1:
            result[rename.ours] = rename
        else:
            is_sure = any(child.is_sure for child in children[outermost])
            result[outermost] = _Rename(outermost, new_names[outermost], is_sure)
    return list(result.values())


def _parents_new_name(parent: str, rename: _Rename) -> str | None:
    """Returns the name for `parent` that would give this child its new one, or None if none would."""
    below = "." + rename.ours.removeprefix(parent).lstrip(".")
    theirs = f".{rename.theirs}"
    if not theirs.endswith(below):
        return None
    return theirs.removesuffix(below)[1:]
