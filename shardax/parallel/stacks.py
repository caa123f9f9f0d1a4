"""`scan` over stacked layers, gathering one layer at a time."""

import warnings
from collections.abc import Callable
from typing import Any

import jax

from shardax.errors import ConfigError, LayoutError, ShardaxWarning
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.layouts.trees import Leaf
from shardax.parallel.gathers import Gather
from shardax.parallel.layer_shards import LayerShards
from shardax.parallel.recompute import Policy, Recompute, as_layer_input, policy_of


@on_own_mesh
def scan(
    layer_fn: Callable[[Any, Any], Any],
    layers: Any,
    x: Any,
    *,
    policy: Policy | None = None,
    recompute: Recompute = "full",
    has_aux: bool = False,
) -> Any:
    """Runs `x = layer_fn(layer, x)` for each of the stacked `layers`, gathering one at a time.

        x = sx.scan(lambda block, x: block(x), model.blocks, x)

    The backward pass gathers and runs each layer again, so of each layer only its input is kept.
    RNG counters and statistics in the layers advance.

    Args:
        layer_fn: Takes one ordinary layer and the carry, which is any pytree, and returns the carry.
        layers: A module or pytree whose arrays all lead with the layer axis. Flat layouts must keep
            it: `sx.Flat("fsdp", keep=1)`. Under `sx.value_and_grad`, pass the layers as the loss
            got them: what has been through another function, even a cast, is gathered whole, and warns.
        x: The first carry.
        policy: A `jax.checkpoint` policy for what else to keep, in the place of `recompute`.
        recompute: As for `sx.apply_layers`.
        has_aux: Whether `layer_fn` returns `(x, aux)`. The result is then the last `x`, and all
            layers' `aux`, stacked.
    """
    if policy is not None and recompute != "full":
        raise ConfigError(f"sx.scan got both a policy and recompute={recompute!r}. Pass one of them.")
    kept = policy_of(policy or recompute)
    stack = LayerShards.of(layers)
    leaves = [stack.leaves[index] for index, _ in stack.owners]
    _check_stacked(leaves)
    if lost := stack.lost_shards():
        _warn_of_whole_stack(lost[0], "it has been through a cast or a jit. Pass it as the loss got it")
    sources = zip(leaves, stack.arrays, stack.shards, stack.gathers, strict=True)
    stack = stack.with_sources([_sliceable(*source) for source in sources])

    def run_layer(x: Any, shards: list[Any]) -> Any:
        return stack.run(layer_fn, shards, as_layer_input(x), has_aux)

    body = jax.checkpoint(run_layer, prevent_cse=False, policy=kept)
    x, (aux, updates) = jax.lax.scan(body, x, stack.shards)
    stack.update(updates)
    return (x, aux) if has_aux else x


def _check_stacked(leaves: list[Leaf]) -> None:
    if not leaves:
        raise LayoutError("sx.scan needs stacked layers, but they hold no array.")
    for leaf in leaves:
        if not leaf.shape or leaf.shape[0] != leaves[0].shape[0]:
            raise LayoutError(
                f"sx.scan needs every array to lead with the layer axis, but {leaves[0].path} has shape "
                f"{leaves[0].shape} and {leaf.path} has {leaf.shape}. Create the layers under nnx.vmap, "
                "with nnx.split_rngs for their RNG streams, or give a list of them to sx.apply_layers."
            )


def _sliceable(leaf: Leaf, array: Any, shard: Any, how: Gather) -> tuple[Any, Gather]:
    """What to scan over for one stacked array, and how to gather a slice of it."""
    if how.placement is not None and not how.placement.keep:
        raise LayoutError(
            f"sx.scan slices {leaf.path} by layer, but {how.placement.flat} has flattened that axis. Shard "
            "the stacked layers with keep=1."
        )
    if not (how.splits and how.splits[0]):
        return shard, how.of_one_layer()
    if len(shard) < len(array):
        _warn_of_whole_stack(leaf.path, "its layers lie on different devices. Split another axis")
    return array, Gather()


def _warn_of_whole_stack(path: str, cause: str) -> None:
    message = f"sx.scan gathers all layers of {path or 'its stack'} at once, as {cause}."
    warnings.warn(message, ShardaxWarning, stacklevel=4)
