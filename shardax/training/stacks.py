"""`scan` over stacked layers, gathering one layer at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from shardax.errors import LayoutError
from shardax.layouts.composite import Composite
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.targets import WHOLE, parts_of
from shardax.layouts.tree_moves import gathered
from shardax.layouts.trees import Leaf, flatten
from shardax.training.arguments import is_mutable
from shardax.training.weight_shards import Gather, origin_of, remembered_gathers, stored_like

Carry = TypeVar("Carry")


def scan(
    layer_fn: Callable[[Any, Carry], Carry],
    layers: Any,
    x: Carry,
    *,
    policy: Callable[..., bool] | None = None,
) -> Carry:
    """Runs `x = layer_fn(layer, x)` for each of the stacked `layers`, gathering one at a time.

        x = sx.scan(lambda block, x: block(x), model.blocks, x)

    The backward pass gathers and runs each layer again, so of each layer only its input is kept.
    RNG counters and statistics in the layers advance.

    Args:
        layer_fn: Takes one ordinary layer and the carry, which is any pytree, and returns the carry.
        layers: A module or pytree whose arrays all lead with the layer axis. Flat layouts must keep
            it: `sx.Flat("fsdp", keep=1)`. Under `sx.value_and_grad`, pass the layers as the loss
            got them: what has been through another function, even a cast, is gathered whole.
        x: The first carry.
        policy: A `jax.checkpoint` policy for what else to keep, such as `dots_saveable`.
    """
    leaves, rebuild = flatten(layers)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if hasattr(leaf.value, "dtype")}
    _check_stacked(list(arrays.values()))
    sources = {
        index: {name: _source(leaf, part) for name, part in parts_of(leaf.value).items()}
        for index, leaf in arrays.items()
    }

    def run_layer(carry: Carry, shards: dict[int, dict[str, Any]]) -> tuple[Carry, dict[int, Any]]:
        values = [leaf.value for leaf in leaves]
        with remembered_gathers() as gather:
            for index, held in shards.items():
                hows = {name: how for name, (_, how) in sources[index].items()}
                parts = {
                    name: gathered(shard) if (how := hows[name]) is None else gather(shard, how)
                    for name, shard in held.items()
                }
                values[index] = _of_one_layer(values[index], parts)
            layer = rebuild(values)
            carry = layer_fn(layer, carry)
        after = {leaf.path: leaf.value for leaf in flatten(layer)[0]}
        mutable = (index for index, leaf in arrays.items() if is_mutable(leaf))
        return carry, {
            index: after[leaves[index].path]
            for index in mutable
            if after[leaves[index].path] is not values[index]
        }

    stacked = {index: {name: shard for name, (shard, _) in parts.items()} for index, parts in sources.items()}
    x, updated = jax.lax.scan(jax.checkpoint(run_layer, prevent_cse=False, policy=policy), x, stacked)
    for index, value in updated.items():
        leaf = leaves[index]
        leaf.variable.set_raw_value(stored_like(value, leaf.value))  # type: ignore[union-attr]
    return x


def _check_stacked(leaves: list[Leaf]) -> None:
    if not leaves:
        raise LayoutError("sx.scan needs stacked layers, but they hold no array.")
    for leaf in leaves:
        if not leaf.shape or leaf.shape[0] != leaves[0].shape[0]:
            raise LayoutError(
                f"sx.scan needs every array to lead with the layer axis, but {leaves[0].path} has shape "
                f"{leaves[0].shape} and {leaf.path} has {leaf.shape}. Create the layers under nnx.vmap, "
                "with nnx.split_rngs for their RNG streams."
            )


def _source(leaf: Leaf, array: Any) -> tuple[Any, Gather | None]:
    """What to scan over for one stacked array, and how to gather a slice of it inside a `shard_map`."""
    shard, how = origin_of(array) or (array, None)
    placement = array.placement if isinstance(array, FlatArray) else None if how is None else how.placement
    if placement is not None and not placement.keep:
        raise LayoutError(
            f"sx.scan slices {leaf.path} by layer, but {placement.flat} has flattened that axis. Shard the "
            "stacked layers with keep=1."
        )
    # Layers that lie on different devices have no slice in common.
    return (array, None) if how is None or how.splits[0] else (shard, how.of_one_layer())


def _of_one_layer(stacked: Any, parts: dict[str, Any]) -> Any:
    if not isinstance(stacked, Composite):
        return parts[WHOLE]
    sharding = stacked.sharding
    return stacked.with_parts(
        parts, sharding and sharding.update(spec=type(sharding.spec)(*sharding.spec[1:]))
    )
