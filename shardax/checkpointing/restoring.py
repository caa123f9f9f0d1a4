"""`restore`, `restore_args` and `attach`: an Orbax checkpoint into any layout."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from shardax.checkpointing.box_args import BoxRestoreArgs, register_reader
from shardax.checkpointing.descriptions import (
    NUMBER,
    Allowed,
    Description,
    describe,
    disagreements,
    tie_disagreements,
)
from shardax.checkpointing.folder import Folder, PathLike, open_folder
from shardax.checkpointing.reading import Request, check_number, read_buffers, read_on_host
from shardax.checkpointing.stored_tree import VALUE, module_paths, name_of, stored_tree, strings_of
from shardax.errors import (
    CheckpointError,
    MissingSourceError,
    ShapeMismatchError,
    ShardaxError,
    UnusedSourceError,
    raise_all,
)
from shardax.layouts.flat_array import placed
from shardax.layouts.kinds import Layouts
from shardax.layouts.placement import Placement
from shardax.layouts.targets import WHOLE, AnyMesh, target_of, targets_of
from shardax.layouts.trees import flatten
from shardax.nn.binding import bind_packed
from shardax.training.optimizers import rebind_optimizers

Tree = TypeVar("Tree")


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
) -> Tree:
    """A new tree like `like`, with the values of an Orbax checkpoint, in any layout on any mesh.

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

    Raises:
        MismatchError: of a type for each kind of disagreement, before any payload is read.
        CheckpointError: if the checkpoint is absent, unfinished, damaged or of a newer version.
    """
    folder = open_folder(path)
    problems: list[ShardaxError] = []
    restoration = Restoration(like, mesh, layouts, trainable, problems)
    saved = _matched(folder, restoration.descriptions, Allowed(cast, change_trainability), problems)
    problems += [_missing(name, folder) for name in strings_of(like) if _string(folder.strings, name) is None]
    if not partial and not problems:
        problems += _left_out(folder, like, saved)
    raise_all(problems)

    on_host: dict[tuple[int, str], Any] = {}
    requests: dict[tuple[int, str], Request] = {}
    for index, (leaf, found) in enumerate(zip(restoration.leaves, saved, strict=True)):
        stores, subject = folder.parts(found), f"{found.path} in {folder.path}"
        target = restoration.targets[index]
        if found.packing is not None:  # the saved parts may include some that `like` knows nothing of
            packed = dataclasses.replace(leaf, value=folder.abstract_packed(found, leaf.dtype))
            target = restoration.targets[index] = target_of(packed, target.layout, target.logical.mesh)
        if found.dtype == NUMBER and hasattr(leaf.value, "dtype"):
            check_number(stores[WHOLE], leaf.dtype, subject)
        if restoration.stays_on_host(index):
            on_host[index, WHOLE] = read_on_host(stores[WHOLE], leaf.value, subject)
            continue
        for part, store in stores.items():
            requests[index, part] = Request(store, target.placements[part], target.dtypes[part], subject)
    buffers = dict(zip(requests, read_buffers(list(requests.values())), strict=True))
    return restoration.assemble(on_host | buffers, folder.strings)


def restore_args(
    like: Any,
    *,
    mesh: AnyMesh | None = None,
    layouts: Layouts | None = None,
    cast: bool = False,
    trainable: Any = None,
    change_trainability: bool = False,
) -> Any:
    """A tree of `ocp.ArrayRestoreArgs` that carry each device's boxes, for a stock Orbax restore.

        args = sx.restore_args(like, mesh=mesh, layouts=sx.Flat("fsdp"))
        buffers = ocp.PyTreeCheckpointer().restore(path, restore_args=args)
        tree = sx.attach(buffers, args)

    The tree has the stored structure: nested dicts and lists. Orbax returns each flat leaf as its
    bare buffer, as a sharded NNX model holds it. The arguments and checks are those of `sx.restore`.
    `StandardRestore` takes no restore arguments, so use `PyTreeRestore` or `sx.args.Restore`.
    """
    register_reader()
    restoration = Restoration(like, mesh, layouts, trainable)
    allowed = Allowed(cast, change_trainability)

    def args_of(index: int) -> dict[str, Any]:
        target, value = restoration.targets[index], restoration.leaves[index].value
        shared: dict[str, Any] = {
            "description": restoration.descriptions[index],
            "allowed": allowed,
            "origin": restoration,
        }
        if restoration.stays_on_host(index):
            whole, dtype = Placement(restoration.leaves[index].shape), getattr(value, "dtype", None)
            return {WHOLE: BoxRestoreArgs(dtype=dtype, placement=whole, on_host=value, **shared)}
        return {
            part: BoxRestoreArgs(
                dtype=target.dtypes[part],
                sharding=placement.buffer_sharding,
                global_shape=placement.shape,
                placement=placement,
                **shared,
            )
            for part, placement in target.placements.items()
        }

    parts = list(map(args_of, range(len(restoration.leaves))))
    args = stored_tree(like, restoration.leaves, parts, lambda _: ocp.RestoreArgs(str))
    owners = {id(arg): (index, part) for index, held in enumerate(parts) for part, arg in held.items()}
    restoration.slots = {name_of(keys): owners.get(id(arg)) for keys, arg in jax.tree.leaves_with_path(args)}
    return args


def attach(buffers: Any, args: Any) -> Any:
    """What Orbax restored with `sx.restore_args`, in the types and layouts of the tree they were made from.

    `args` may also be a part of those arguments, or a larger tree that holds them.
    """
    named = {name_of(keys): arg for keys, arg in jax.tree.leaves_with_path(args)}
    ours = next((arg for arg in named.values() if isinstance(arg, BoxRestoreArgs)), None)
    if ours is None:
        return buffers
    values = {name_of(keys): buffer for keys, buffer in jax.tree.leaves_with_path(buffers)}
    for name, arg in named.items():
        if name not in values:
            raise CheckpointError(
                f"The buffers have nothing at {name!r}. Pass what was restored with these args."
            )
        if isinstance(arg, BoxRestoreArgs) and np.shape(values[name]) != arg.placement.buffer_shape:
            raise ShapeMismatchError(
                f"{name} needs a buffer of shape {arg.placement.buffer_shape}, "
                f"but has {np.shape(values[name])}. "
                "Pass what was restored with these args."
            )
    slots = ours.origin.slots
    if slots.keys() == named.keys():
        return ours.origin.assemble({slot: values[name] for name, slot in slots.items() if slot}, values)
    if args is ours:
        return placed(buffers, ours.placement)
    return jax.tree.map(
        lambda arg, held: attach(held, arg), args, buffers, is_leaf=lambda node: node is not args
    )


class Restoration:
    """A tree to restore into: each leaf's description and target.

    Attributes:
        slots: For `attach`, the leaf and part that each stored name fills; None for a string.
    """

    def __init__(
        self,
        like: Any,
        mesh: AnyMesh | None,
        layouts: Layouts | None,
        trainable: Any,
        problems: list[ShardaxError] | None = None,
    ) -> None:
        self.leaves, self._rebuild = flatten(like)
        # What could not have been saved would come back unrestored.
        stored_tree(like, self.leaves, [{WHOLE: 0}] * len(self.leaves), str)
        self.descriptions = describe(self.leaves, trainable)
        self.targets = targets_of(self.leaves, layouts, mesh, problems)
        self.slots: dict[str, tuple[int, str] | None] = {}

    def __deepcopy__(self, memo: object) -> "Restoration":
        return self

    def stays_on_host(self, index: int) -> bool:
        """Whether a leaf is a Python number, a NumPy value without a layout, or one that JAX would narrow."""
        value = self.leaves[index].value
        if not hasattr(value, "dtype"):
            return True
        if isinstance(value, (np.ndarray, np.generic)) and self.targets[index].layout is None:
            return True
        return isinstance(value.dtype, np.dtype) and jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype

    def assemble(self, buffers: Mapping[tuple[int, str], Any], strings: Mapping[str, Any]) -> Any:
        """The tree, from the buffer of each leaf and part, and from its strings by name."""
        values = [
            buffers[index, WHOLE]
            if self.stays_on_host(index)
            else target.assemble({part: buffers[index, part] for part in target.placements})
            for index, target in enumerate(self.targets)
        ]
        tree = self._rebuild(values)
        if strings_of(tree):
            tree = jax.tree.map_with_path(
                lambda keys, node: _string(strings, name_of(keys)) if isinstance(node, str) else node,
                tree,
                is_leaf=lambda node: not strings_of(node),
            )
        rebind_optimizers(tree)
        return bind_packed(tree) if any(target.composite is not None for target in self.targets) else tree


def _matched(
    folder: Folder, wanted: Sequence[Description], allowed: Allowed, problems: list[ShardaxError]
) -> list[Description]:
    """The saved leaf for each wanted one. What is missing or disagrees goes to `problems`."""
    canonical, where = {description.path for description in wanted}, str(folder.path)
    saved = []
    for description in wanted:
        if (found := folder.find(description.paths)) is None:
            problems.append(_missing(description.path, folder))
            continue
        saved.append(found)
        problems += disagreements(found, description, allowed, where)
        problems += tie_disagreements(folder.descriptions, description, canonical, where)
    return saved


def _missing(path: str, folder: Folder) -> MissingSourceError:
    stored = list(folder.descriptions)
    if f"{path}.buffer" in folder.descriptions:
        advice = (
            "Orbax itself saved it as a padded buffer without its shape: save with sx.save or sx.args.Save."
        )
    elif nested := next((name for name in stored if name.endswith(f".{path}")), None):
        advice = f"It has {nested}: nest the target as it was saved."
    else:
        advice = f"The closest paths are {difflib.get_close_matches(path, stored[:2000], cutoff=0)}."
    return MissingSourceError(f"{path or 'The array'} is not in {folder.path}. {advice}")


def _left_out(folder: Folder, like: Any, saved: Sequence[Description]) -> list[ShardaxError]:
    """What a module of `like` would silently go without."""
    modules = tuple(f"{path}." if path else "" for path in module_paths(like))
    used = {description.path for description in saved}
    return [
        UnusedSourceError(
            f"{path} in {folder.path} has no place in its module. Build the module as it was saved, or pass "
            "partial=True."
        )
        for path in folder.names
        if path not in used and path.startswith(modules)
    ]


def _string(strings: Mapping[str, Any], name: str) -> str | None:
    """The string at `name`. In an NNX module, a Variable's is stored under the Variable's own path."""
    return strings.get(name or VALUE, strings.get(name.removesuffix(f".{VALUE}")))
