"""`restore`: an Orbax checkpoint into any layout."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from shardax import distributed
from shardax.errors import (
    MissingSourceError,
    ShardaxError,
    UnusedSourceError,
    raise_all,
)
from shardax.io.files.locations import PathLike
from shardax.io.formats.leaf_info import (
    NUMBER,
    Allowed,
    LeafInfo,
    disagreements,
    joined,
    tie_disagreements,
)
from shardax.io.formats.orbax.contents import Contents, open_contents
from shardax.io.transfer.loader import widest_mesh
from shardax.io.transfer.progress import Progress
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh, target_of
from shardax.quant.packed_kernel import in_place_of
from shardax.state.packed_forms import (
    are_both_quantized,
    as_stored,
    dense_where_stored_otherwise,
    packed_since,
)
from shardax.state.requests import Request, read_buffers
from shardax.state.restoration import Restoration, string_at
from shardax.state.stored_tree import equinox_paths, module_paths, strings_of
from shardax.text import suggestion

Tree = TypeVar("Tree")

_ADVISED = 3  # looking for the nearest paths takes longer than restoring a leaf


def restore(
    path: PathLike,
    like: Tree,
    *,
    mesh: AnyMesh | None = None,
    layouts: Layouts | None = None,
    cast: bool = False,
    trainable: Any = None,
    change_trainability: bool = False,
    partial: bool = False,
    progress: Progress = None,
    budget: int | None = None,
) -> Tree:
    """Returns a new tree like `like`, with the values of an Orbax checkpoint, in any layout on any mesh.

        state = sx.restore(path, {"model": model, "optimizer": optimizer}, mesh=mesh, layouts=layouts)

    Each device reads only its boxes. Shapes, dtypes, ties and trainability are checked first.

    Args:
        path: A checkpoint of `sx.save` or of stock Orbax, or a step of a `CheckpointManager`.
        like: The saved tree or a part of it, abstract or real, in any layout.
        mesh: As for `sx.shard`.
        layouts: As for `sx.shard`. None keeps the layout that `like` gives each leaf.
        cast: Whether to cast where a dtype of `like` is not the saved one.
        trainable: An NNX filter for which parameters of `like` are trainable, as for `sx.save`.
        change_trainability: Whether a parameter may be trainable on one side only.
        partial: Whether a module of `like`, or a `TrainState`'s `params`, may lack leaves that were saved.
        progress: As for `Plan.load`, like `budget`.

    Raises:
        MismatchError: of a type for each kind of disagreement, before any payload is read.
        CheckpointError: if the checkpoint is absent, unfinished, damaged or of a newer version.
    """
    problems: list[ShardaxError] = []
    restoration = Restoration(like, mesh, layouts, trainable, problems)
    with distributed.before_load(widest_mesh(restoration.targets)):
        folder = open_contents(path, [name for leaf in restoration.descriptions for name in leaf.paths])
        for description in restoration.descriptions:
            folder.take_as_packed(description)
        quantized = are_both_quantized(restoration.descriptions, folder)
        if quantized and (changed := dense_where_stored_otherwise(like, folder)) is not like:
            like = changed
            problems.clear()
            restoration = Restoration(like, mesh, layouts, trainable, problems)
        features = packed_since(folder, like, restoration.descriptions)
        wanted = [
            as_stored(leaf, folder, features.get(leaf.path), quantized) for leaf in restoration.descriptions
        ]
        saved = _matched(folder, wanted, Allowed(cast, change_trainability), problems)
        problems += [
            _missing(name, folder, True)
            for name in strings_of(like)
            if string_at(folder.strings, name) is None
        ]
        if not partial and not problems:
            problems += _left_out(folder, like, saved)
        raise_all(problems)

    requests: dict[tuple[int, str], Request] = {}
    for index, (leaf, found) in enumerate(zip(restoration.leaves, saved, strict=True)):
        target = restoration.targets[index]
        if found.packing is not None:  # the saved parts may include some that `like` knows nothing of
            weight = folder.abstract_packed(found, leaf.dtype)
            own = features.get(leaf.path) or getattr(leaf.value, "features", None)
            packed = dataclasses.replace(leaf, value=in_place_of(leaf, weight, own))
            target = restoration.targets[index] = target_of(packed, target.layout, target.logical.mesh)
        for part, array in folder.parts(found).items():
            requests[index, part] = Request(array, *restoration.destination(index, part))
    buffers = read_buffers(list(requests.values()), progress, budget)
    return restoration.assemble(dict(zip(requests, buffers, strict=True)), folder.strings)


def _matched(
    folder: Contents, wanted: Sequence[LeafInfo], allowed: Allowed, problems: list[ShardaxError]
) -> list[LeafInfo]:
    """Returns the saved leaf for each wanted one. What is missing or disagrees goes to `problems`."""
    canonical = {description.path for description in wanted}
    where = str(folder.path)
    saved = []
    for description in wanted:
        if (found := folder.find(description.paths)) is None:
            problems.append(_missing(description.path, folder, len(problems) < _ADVISED))
            continue
        saved.append(found)
        problems += disagreements(found, description, allowed, where)
        problems += tie_disagreements(folder.descriptions, description, canonical, where)
    return saved


def _missing(path: str, folder: Contents, advises: bool) -> MissingSourceError:
    stored = folder.descriptions
    if not advises:
        advice = ""
    elif any(joined(path, end) in stored for end in ("buffer", "value.buffer")):
        advice = " It has only a padded buffer without its shape: save with sx.save or sx.args.Save."
    elif any(joined(path, end) in stored for end in ("words", "value.words")):
        advice = " Orbax itself saved it packed, without its format: give the target that format, with sx.quantize."
    elif nested := next((n for n in stored if n.endswith(f".{path}") or path.endswith(f".{n}")), None):
        advice = f" It has {nested}: nest the target as it was saved."
    else:
        advice = (
            suggestion(path, stored, "paths") or f" Its paths begin with {list(itertools.islice(stored, 3))}."
        )
    return MissingSourceError(f"{path or 'The array'} is not in {folder.path}.{advice}")


def _left_out(folder: Contents, like: Any, saved: Sequence[LeafInfo]) -> list[ShardaxError]:
    """Returns what a module of `like` would silently go without."""
    modules, equinox, holes = (
        tuple(f"{path}." if path else "" for path in paths)
        for paths in (module_paths(like), *equinox_paths(like))
    )
    used = {description.path for description in saved}
    # A None is what `eqx.filter` leaves of a number, but also the bias of a layer that was built without one.
    numbers = {
        path
        for path in folder.names
        if f"{path}.".startswith(holes) and folder.descriptions[path].dtype == NUMBER
    }
    return [
        UnusedSourceError(
            f"{path} in {folder.path} has no place in its module. Build the module as it was saved, or pass "
            "partial=True."
        )
        for path in folder.names
        if path not in used and path not in numbers and path.startswith(modules + equinox)
    ]
