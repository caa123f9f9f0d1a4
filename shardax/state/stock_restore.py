"""`restore_args` and `attach`: restoring into any layout through a user's own Orbax call."""

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from shardax.aliases import Tree
from shardax.errors import CheckpointError, ShapeMismatchError
from shardax.io.formats.leaf_info import Allowed
from shardax.layouts.flat_array import buffer_of, placed, public_form
from shardax.layouts.kinds import Layouts
from shardax.layouts.targets import AnyMesh
from shardax.layouts.update_boxes import unboxed
from shardax.state.box_args import BoxRestoreArgs, register_reader
from shardax.state.restoration import Restoration
from shardax.state.stored_tree import name_of, stored_tree


def restore_args(
    like: Tree,
    *,
    mesh: AnyMesh | None = None,
    layouts: Layouts | None = None,
    cast: bool = False,
    trainable: nnx.filterlib.Filter = None,
    change_trainability: bool = False,
) -> Tree:
    """Returns a tree of `ocp.ArrayRestoreArgs` that carry each device's boxes, for a stock Orbax restore.

        args = sx.restore_args(like, mesh=mesh, layouts=sx.Flat("fsdp"))
        buffers = ocp.PyTreeCheckpointer().restore(path, restore_args=args)
        tree = sx.attach(buffers, args)

    The tree has the stored structure: nested dicts and lists. Orbax returns padded and ragged leaves in wrappers,
    so pass its result to `sx.attach` or `nnx.update`. The arguments and checks are those of `sx.restore`.
    `StandardRestore` takes no restore arguments, so use `PyTreeRestore` or `sx.args.Restore`.
    """
    register_reader()
    restoration = Restoration(like, mesh, layouts, trainable)
    allowed = Allowed(cast, change_trainability)

    def args_of(index: int) -> dict[str, BoxRestoreArgs]:
        args = {}
        for part in restoration.targets[index].placements:
            placement, dtype, on_host = restoration.destination(index, part)
            args[part] = BoxRestoreArgs(
                dtype=dtype,
                sharding=placement.buffer_sharding,
                global_shape=None if on_host else placement.shape,
                placement=placement,
                description=restoration.descriptions[index],
                allowed=allowed,
                origin=restoration,
                on_host=on_host,
            )
        return args

    parts = list(map(args_of, range(len(restoration.leaves))))
    args = stored_tree(like, restoration.leaves, parts, lambda _: ocp.RestoreArgs(str))
    owners = {}
    for index, by_part in enumerate(parts):
        for part, arg in by_part.items():
            owners[id(arg)] = (index, part)
    restoration.slots = {name_of(keys): owners.get(id(arg)) for keys, arg in jax.tree.leaves_with_path(args)}
    return args


def attach(buffers: Tree, args: Tree) -> Tree:
    """Returns what Orbax restored with `sx.restore_args`, in the types and layouts of the tree they were made from.

    `args` may also be a part of those arguments, or a larger tree that holds them.
    """
    named = {name_of(keys): arg for keys, arg in jax.tree.leaves_with_path(args)}
    ours = next((arg for arg in named.values() if isinstance(arg, BoxRestoreArgs)), None)
    if ours is None:
        return buffers
    restored = jax.tree.leaves_with_path(buffers)
    values = {name_of(keys): buffer_of(unboxed(value)) for keys, value in restored}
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
    if args is ours:  # a single leaf
        return public_form(placed(buffer_of(unboxed(buffers)), ours.placement))
    # These are not the arguments of one whole tree, so each child is attached by itself.
    return jax.tree.map(
        lambda arg, restored_part: attach(restored_part, arg),
        args,
        buffers,
        is_leaf=lambda node: node is not args,
    )
