"""`apply_layers`: a list of layers, gathered one at a time."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import jax

from shardax.aliases import Tree
from shardax.errors import ConfigError, TrainingError
from shardax.layouts.ambient_mesh import is_tracing, on_own_mesh
from shardax.layouts.trees import is_array
from shardax.parallel.calls import Call, TreeArrays
from shardax.parallel.changes import Change, ChangeTracker, apply_changes
from shardax.parallel.marks import LayerMark
from shardax.parallel.recompute import Policy, Recompute, as_layer_input, policy_of
from shardax.parallel.sharded_calls import call_in_shards

LayerFunction = Callable[[Tree, Tree], Tree]


@on_own_mesh
def apply_layers(
    layer_fn: LayerFunction,
    layers: Iterable[Tree],
    x: Tree,
    *,
    recompute: Recompute = "full",
    has_aux: bool = False,
) -> Tree:
    """Runs `x = layer_fn(layer, x)` for each of a list of `layers`, gathering one at a time.

        x = sx.apply_layers(lambda block, x: block(x), model.blocks, x)

    A layer is gathered just before it runs, and again for the backward pass. Layers may differ. What they
    update, assign or sow is kept, as in a plain loop.

    Args:
        layer_fn: Takes one ordinary layer and `x`, and returns the next `x`. It is traced once for
            layers that are alike, so it must not count its calls.
        layers: Modules or pytrees in any layout.
        x: Any pytree of arrays.
        recompute: What the backward pass computes again. "full" keeps only each layer's input, and
            "offload" keeps that in host memory. "attention" also keeps the result of `sx.attention`,
            "projections" its queries, keys and values too, and "selective" the results of all matrix products.
            "none" keeps everything but the weights. You can also pass a `jax.checkpoint` policy.
        has_aux: Whether `layer_fn` returns `(x, aux)`. The result is then the last `x`, and a list of
            each layer's `aux`.
    """
    policy = policy_of(recompute)
    if not isinstance(layers, Iterable) or isinstance(layers, (dict, str)) or hasattr(layers, "dtype"):
        raise ConfigError(
            f"sx.apply_layers takes a list of layers, but got {type(layers).__name__}. "
            "For stacked layers use sx.scan."
        )
    layers = list(layers)
    run_layer = functools.partial(with_aux, layer_fn, has_aux)
    if not is_tracing():
        x, auxes = _run_eagerly(run_layer, layers, x)
    elif TreeArrays.of(layers).needs_transfer:
        x, auxes = call_in_shards(lambda layers, x: _run_traced(run_layer, layers, x, policy), layers, x)
    else:
        x, auxes = _run_traced(run_layer, layers, x, policy)
    return (x, auxes) if has_aux else x


def with_aux(layer_fn: LayerFunction, has_aux: bool, layer: Tree, x: Tree) -> tuple[Tree, Tree]:
    """Returns the next `x` and the layer's `aux`, which is None if it has none."""
    result = layer_fn(layer, x)
    if not has_aux:
        return result, None
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TrainingError(
            f"With has_aux=True a layer returns (x, aux), but it returned {type(result).__name__}."
        )
    return result[0], result[1]


@dataclass(frozen=True)
class TracedLayer:
    """One trace of a layer, which serves all that are alike."""

    call: Call
    region: Callable[..., list[jax.Array]]

    @staticmethod
    def of(
        run_layer: LayerFunction,
        arrays: TreeArrays,
        weights: Sequence[jax.Array],
        x: Tree,
        policy: Policy,
        prevent_cse: bool,
    ) -> "TracedLayer":
        """Traces `run_layer` on the layer that has `weights` in the place of its `arrays`."""
        carry, structure = jax.tree.flatten(x)

        def run(layer: Tree, carry: list[jax.Array]) -> Tree:
            return run_layer(layer, jax.tree.unflatten(structure, as_layer_input(carry)))

        call = Call.trace(run, arrays, weights, carry)

        def region(carry: list[jax.Array], weights: list[jax.Array]) -> list[jax.Array]:
            return call.program.run([*weights, *carry])

        (passed, _), _ = call.shapes
        mark = LayerMark(policy, len(carry), len(weights), len(jax.tree.leaves(passed)))
        return TracedLayer(call, jax.checkpoint(region, policy=mark, prevent_cse=prevent_cse))

    def __call__(self, weights: list[jax.Array], x: Tree) -> tuple[Tree, Tree, list[Change]]:
        """Returns the next `x`, the layer's `aux` and its changes."""
        (x, aux), changes = self.call.outputs(self.region(jax.tree.leaves(x), weights))
        return x, aux, changes


def _run_eagerly(run_layer: LayerFunction, layers: list[Tree], x: Tree) -> tuple[Tree, list[Tree]]:
    """Runs the layers outside any trace, and gathers each just before it runs."""
    auxes = []
    for layer in layers:
        arrays = TreeArrays.of(layer)
        if not arrays.needs_transfer:
            x, aux = run_layer(layer, x)
        else:
            gathered = arrays.gathered()
            tracker = ChangeTracker(gathered)
            x, aux = run_layer(gathered, x)
            apply_changes([change for change, _ in tracker.changes()], layer)
        auxes.append(aux)
    return x, auxes


def _run_traced(
    run_layer: LayerFunction, layers: list[Tree], x: Tree, policy: Policy
) -> tuple[Tree, list[Tree]]:
    """Runs each layer as a marked region, which a replay finds. Layers that are alike are traced once."""
    known: list[tuple[object, TracedLayer]] = []
    auxes = []
    for layer in layers:
        arrays = TreeArrays.of(layer)  # only now, as it may share state with an earlier layer
        weights = arrays.arrays
        signature = _signature(layer, arrays, x)
        traced = next((traced for other, traced in known if other == signature), None)
        if traced is None:
            traced = TracedLayer.of(run_layer, arrays, weights, x, policy, prevent_cse=True)
            known.append((signature, traced))
        x, aux, changes = traced(weights, x)
        apply_changes(changes, layer)
        auxes.append(aux)
    return x, auxes


def _signature(layer: Tree, arrays: TreeArrays, x: Tree) -> object:
    """Returns what is equal for layers that can share a trace."""
    leaves, structure = jax.tree.flatten((layer, x))
    types = [jax.typeof(leaf) if is_array(leaf) else (type(leaf), leaf) for leaf in leaves]
    return structure, types, [(leaf.path, leaf.aliases) for leaf in arrays.leaves]
