"""`scan` over stacked layers, gathering one layer at a time."""

import functools

import jax

from shardax.aliases import Tree
from shardax.errors import LayoutError
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.parallel.calls import TreeArrays
from shardax.parallel.changes import apply_changes
from shardax.parallel.layer_lists import LayerFunction, TracedLayer, with_aux
from shardax.parallel.recompute import Policy, Recompute, policy_of
from shardax.parallel.sharded_calls import call_in_shards


@on_own_mesh
def scan(
    layer_fn: LayerFunction,
    layers: Tree,
    x: Tree,
    *,
    recompute: Recompute = "full",
    has_aux: bool = False,
) -> Tree:
    """Runs `x = layer_fn(layer, x)` for each of the stacked `layers`, gathering one at a time.

        x = sx.scan(lambda block, x: block(x), model.blocks, x)

    The backward pass gathers and runs each layer again, so of each layer only its input is kept.
    What the layers update, assign or sow is kept, stacked as they are.

    Args:
        layer_fn: Takes one ordinary layer and the carry, which is any pytree, and returns the carry.
        layers: A module or pytree whose arrays all lead with the layer axis. Flat layouts should keep
            it, as `sx.Flat("fsdp", keep=1)` does, or all layers are gathered at once.
        x: The first carry.
        recompute: What the backward pass computes again, as for `sx.apply_layers`.
        has_aux: Whether `layer_fn` returns `(x, aux)`. The result is then the last `x`, and all
            layers' `aux`, stacked.
    """
    run_layer = functools.partial(with_aux, layer_fn, has_aux)
    run = functools.partial(_scanned, run_layer, policy_of(recompute))
    arrays = TreeArrays.of(layers)
    _check_stacked(arrays)
    x, aux = call_in_shards(run, layers, x) if arrays.needs_transfer else run(layers, x)
    return (x, aux) if has_aux else x


def _scanned(run_layer: LayerFunction, policy: Policy, layers: Tree, x: Tree) -> tuple[Tree, Tree]:
    arrays = TreeArrays.of(layers)

    def step(x: Tree, weights: list[jax.Array]) -> tuple[Tree, Tree]:
        layer = TracedLayer.of(run_layer, arrays, weights, x, policy, prevent_cse=False)
        x, aux, changes = layer(weights, x)
        return x, (aux, changes)

    x, (aux, changes) = jax.lax.scan(step, x, arrays.arrays)
    apply_changes(changes, layers)
    return x, aux


def _check_stacked(arrays: TreeArrays) -> None:
    leaves = [arrays.leaves[index] for index, _ in arrays.owners]
    if not leaves:
        raise LayoutError("sx.scan needs stacked layers, but they hold no array.")
    for leaf in leaves:
        if not leaf.shape or leaf.shape[0] != leaves[0].shape[0]:
            raise LayoutError(
                f"sx.scan needs every array to lead with the layer axis, but {leaves[0].path} has shape "
                f"{leaves[0].shape} and {leaf.path} has {leaf.shape}. Create the layers under nnx.vmap, "
                "with nnx.split_rngs for their RNG streams, or give a list of them to sx.apply_layers."
            )
