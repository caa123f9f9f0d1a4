"""`restore`: an Orbax checkpoint into any layout."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeVar

from flax import nnx

from shardax import distributed
from shardax.aliases import Tree
from shardax.errors import MissingSourceError, ShardaxError, UnusedSourceError, raise_all
from shardax.io.files.locations import PathLike
from shardax.io.formats.leaf_info import NUMBER, Allowed, LeafInfo, disagreements, joined, tie_disagreements
from shardax.io.formats.orbax.contents import Contents, open_contents
from shardax.io.transfer.loader import widest_mesh
from shardax.io.transfer.progress import Progress
from shardax.layouts.features import Features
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

State = TypeVar("State")

_ADVISED = 3  # errors that get advice, as looking for the nearest paths takes longer than restoring a leaf


def restore(
    path: PathLike,
    like: State,
    *,
    mesh: AnyMesh | None = None,
    layouts: Layouts | None = None,
    cast: bool = False,
    trainable: nnx.filterlib.Filter = None,
    change_trainability: bool = False,
    partial: bool = False,
    progress: Progress = None,
    budget: int | None = None,
) -> State:
    """Reads an Orbax checkpoint into a new tree with the structure of `like`, in any layout on any mesh.

        state = sx.restore(path, {"model": model, "optimizer": optimizer}, mesh=mesh, layouts=layouts)

    Each device reads only its boxes. Shapes, dtypes, ties and trainability are checked first.

    Args:
        path: A checkpoint of `sx.save` or of stock Orbax, or a step of a `CheckpointManager`.
        like: The saved tree or a part of it, abstract or real, in any layout.
        mesh: The mesh to restore onto, as for `sx.shard`.
        layouts: One layout, or a table from globs to layouts. None keeps the layout that `like` gives each leaf.
        cast: Whether to cast where a dtype of `like` is not the saved one.
        trainable: An NNX filter for which parameters of `like` are trainable, as for `sx.save`.
        change_trainability: Whether a parameter may be trainable on one side only.
        partial: Whether a module of `like`, or a `TrainState`'s `params`, may lack leaves that were saved.
        progress: How progress is reported, as for `Plan.load`.
        budget: The bytes of host memory that reads in flight may take, as for `Plan.load`.

    Raises:
        MismatchError: or one of its subclasses, before any values are read, if `like` and the checkpoint disagree.
        CheckpointError: if the checkpoint is absent, unfinished, damaged or of a newer version.
    """
    problems: list[ShardaxError] = []
    restoration = Restoration(like, mesh, layouts, trainable, problems)
    with distributed.before_load(widest_mesh(restoration.targets)):
        folder = open_contents(path, [name for leaf in restoration.descriptions for name in leaf.paths])
        for description in restoration.descriptions:
            folder.take_as_packed(description)
        quantized = are_both_quantized(restoration.descriptions, folder)
        adjusted = dense_where_stored_otherwise(like, folder) if quantized else like
        if adjusted is not like:
            like = adjusted
            problems.clear()
            restoration = Restoration(like, mesh, layouts, trainable, problems)
        features = packed_since(folder, like, restoration.descriptions)
        wanted = [
            as_stored(leaf, folder, features.get(leaf.path), quantized) for leaf in restoration.descriptions
        ]
        saved = _matched(folder, wanted, Allowed(cast, change_trainability), problems)
        for name in strings_of(like):
            if string_at(folder.strings, name) is None:
                problems.append(_missing(name, folder, with_advice=True))
        if not partial and not problems:
            problems += _left_out(folder, like, saved)
        raise_all(problems)

    requests = _requests(restoration, folder, saved, features)
    buffers = read_buffers(list(requests.values()), progress, budget)
    return restoration.assemble(dict(zip(requests, buffers, strict=True)), folder.strings)


def _requests(
    restoration: Restoration, folder: Contents, saved: Sequence[LeafInfo], features: Mapping[str, Features]
) -> dict[tuple[int, str], Request]:
    """Returns what to read for each leaf and part. A leaf that was saved packed gets the target of that form."""
    requests = {}
    for index, (leaf, description) in enumerate(zip(restoration.leaves, saved, strict=True)):
        if description.packing is not None:  # the saved parts may include some that `like` knows nothing of
            target = restoration.targets[index]
            weight = folder.abstract_packed(description, leaf.dtype)
            leaf_features = features.get(leaf.path) or getattr(leaf.value, "features", None)
            packed = dataclasses.replace(leaf, value=in_place_of(leaf, weight, leaf_features))
            restoration.targets[index] = target_of(packed, target.layout, target.logical.mesh)
        for part, array in folder.parts(description).items():
            requests[index, part] = Request(array, *restoration.destination(index, part))
    return requests


def _matched(
    folder: Contents, wanted: Sequence[LeafInfo], allowed: Allowed, problems: list[ShardaxError]
) -> list[LeafInfo]:
    """Returns the saved leaf for each wanted one. What is missing or disagrees goes to `problems`."""
    canonical = {description.path for description in wanted}
    where = str(folder.path)
    saved = []
    for description in wanted:
        found = folder.find(description.paths)
        if found is None:
            problems.append(_missing(description.path, folder, with_advice=len(problems) < _ADVISED))
            continue
        saved.append(found)
        problems += disagreements(found, description, allowed, where)
        problems += tie_disagreements(folder.descriptions, description, canonical, where)
    return saved


def _missing(path: str, folder: Contents, *, with_advice: bool) -> MissingSourceError:
    advice = _advice(path, folder.descriptions) if with_advice else ""
    return MissingSourceError(f"{path or 'The array'} is not in {folder.path}.{advice}")


def _advice(path: str, stored: Mapping[str, LeafInfo]) -> str:
    """Returns a sentence on why a checkpoint with the `stored` leaves may lack `path`."""
    if any(joined(path, end) in stored for end in ("buffer", "value.buffer")):
        return " It has only a padded buffer without its shape: save with sx.save or sx.args.Save."
    if any(joined(path, end) in stored for end in ("words", "value.words")):
        return " Orbax itself saved it packed, without its format: give the target that format, with sx.quantize."
    for other in stored:
        if other and (other.endswith(f".{path}") or path.endswith(f".{other}")):
            return f" It has {other}: nest the target as it was saved."
    return suggestion(path, stored, "paths") or f" Its paths begin with {list(itertools.islice(stored, 3))}."


def _left_out(folder: Contents, like: Tree, saved: Sequence[LeafInfo]) -> list[ShardaxError]:
    """Returns an error for each saved leaf that a module of `like` has no place for."""
    equinox_modules, nones = equinox_paths(like)
    module_prefixes = _prefixes([*module_paths(like), *equinox_modules])
    none_prefixes = _prefixes(nones)
    used = {description.path for description in saved}
    problems: list[ShardaxError] = []
    for path in folder.names:
        if path in used or not path.startswith(module_prefixes):
            continue
        # A None is what `eqx.filter` leaves of a number, but also the bias of a layer that was built without one.
        if f"{path}.".startswith(none_prefixes) and folder.descriptions[path].dtype == NUMBER:
            continue
        problems.append(
            UnusedSourceError(
                f"{path} in {folder.path} has no place in its module. Build the module as it was saved, or pass "
                "partial=True."
            )
        )
    return problems


def _prefixes(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{path}." if path else "" for path in paths)
