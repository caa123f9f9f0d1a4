"""`apply_layers`: a list of layers, gathered one at a time."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import linen

from shardax.errors import ConfigError, ShardaxWarning
from shardax.layouts.ambient_mesh import on_own_mesh
from shardax.layouts.host_memory import on_device
from shardax.layouts.trees import is_array
from shardax.parallel.layer_loops import Kind, after, loop, repetition
from shardax.parallel.layer_shards import LayerShards, is_mutable
from shardax.parallel.origins import gathered_shapes, origin_of
from shardax.parallel.recompute import POLICIES, Policy, Recompute, policy_of
from shardax.parallel.tangents import with_tangent_of


@on_own_mesh
def apply_layers(
    layer_fn: Callable[[Any, Any], Any],
    layers: Iterable[Any],
    x: Any,
    *,
    recompute: Recompute = "full",
    has_aux: bool = False,
) -> Any:
    """Runs `x = layer_fn(layer, x)` for each of a list of `layers`, gathering one at a time.

        x = sx.apply_layers(lambda block, x: block(x), model.blocks, x)

    A layer's shards of one dtype travel in one all-gather, just before it runs and again for the
    backward pass. Layers may differ. RNG counters and statistics in them advance.

    Args:
        layer_fn: Takes one ordinary layer and `x`, and returns the next `x`. It is traced once for
            layers that are alike, so it must not count its calls.
        layers: Modules or pytrees in any layout. Under `sx.value_and_grad`, pass them as the loss got
            them: what has been through another function, even a cast, is gathered whole, and warns.
        x: Any pytree of arrays.
        recompute: What the backward pass computes again. "full" keeps only each layer's input, and
            "offload" keeps that in host memory. "selective" also keeps the results of matrix products
            and attention. "none" keeps everything but the weights. Or a `jax.checkpoint` policy.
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
    apart = list(map(LayerShards.of, layers))
    if lost := next(filter(None, map(LayerShards.lost_shards, apart)), None):
        warnings.warn(
            f"All layers' {lost[0] or 'weights'} are gathered at once, as they have been through a cast or "
            "a jit. Pass the layers as the loss got them.",
            ShardaxWarning,
            stacklevel=3,
        )
    if any(isinstance(layer, linen.Module) for layer in layers) and gathered_shapes():
        warnings.warn(
            "All layers' weights are gathered at once, as a Linen module does not hold them. Pass each layer's "
            "variables, and `apply` the module to them in layer_fn.",
            ShardaxWarning,
            stacklevel=3,
        )
    kinds = _kinds(layer_fn, layers, apart, policy, has_aux)
    loops = _should_loop(apart, x, policy)
    auxes: list[Any] = []
    previous = None
    while (start := len(auxes)) < len(layers):
        period, rounds = repetition(kinds[start:]) if loops else (1, 1)
        pattern, before = kinds[start : start + period], x
        if rounds > 1 and _keeps_type(pattern, apart[start : start + period], x):
            x, results = loop(pattern, apart[start : start + period * rounds], x, previous)
        else:
            if start and any(is_mutable(leaf) for leaf in apart[start].leaves):
                apart[start] = LayerShards.of(layers[start])  # it may share state with an earlier layer
            x, results = _once(kinds[start], apart[start], x, previous)
        for layer, (aux, updates) in zip(apart[start:], results, strict=False):
            layer.update(updates)
            auxes.append(aux)
        previous = before if len(results) == 1 else x
    return (x, auxes) if has_aux else x


def _kinds(
    layer_fn: Any, layers: list[Any], apart: list[LayerShards], policy: Policy, has_aux: bool
) -> list[Kind]:
    distinct: list[Kind] = []
    kinds = []
    for layer, shards in zip(layers, apart, strict=True):
        leaves, structure = jax.tree.flatten(layer)
        settings = [(type(leaf), leaf) for leaf in leaves if not is_array(leaf)]
        ties = [(leaf.path, leaf.aliases) for leaf in shards.leaves]
        signature = (structure, settings, ties, list(map(jax.typeof, shards.shards)), shards.gathers)
        kind = next((kind for kind in distinct if kind.signature == signature), None)
        if kind is None:
            kind = Kind(signature, functools.partial(_run, layer_fn, shards, has_aux), policy)
            distinct.append(kind)
        kinds.append(kind)
    return kinds


def _run(layer_fn: Any, layer: LayerShards, has_aux: bool, x: Any, shards: list[Any]) -> Any:
    return layer.run(layer_fn, shards, x, has_aux)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _should_loop(layers: list[LayerShards], x: Any, policy: Policy) -> bool:
    """A loop copies each layer's shards, so it is for layers that are gathered or recomputed anyway."""
    state = [id(leaf.variable) for layer in layers for leaf in layer.leaves if is_mutable(leaf)]
    if len(set(state)) < len(state) or not _is_traced((x, [layer.shards for layer in layers])):
        return False
    trains = any(origin_of(array) for layer in layers[:1] for array in layer.arrays)
    return any(layer.travels for layer in layers) or (trains and policy is not POLICIES["none"])


def _keeps_type(pattern: list[Kind], layers: list[LayerShards], x: Any) -> bool:
    def one_round(x: Any) -> Any:
        for kind, layer in zip(pattern, layers, strict=True):
            x, _ = kind.checkpointed(x, list(map(on_device, layer.shards)))
        return x

    def types(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(jax.eval_shape(tree, x))
        specs = [tuple(filter(None, getattr(leaf.sharding, "spec", ()))) for leaf in leaves]
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves], specs

    return types(one_round) == types(lambda x: x)


def _once(kind: Kind, layer: LayerShards, x: Any, previous: Any) -> tuple[Any, list[Any]]:
    """One layer outside a loop. It may be gathered while the layer before runs, and no earlier."""
    shards = layer.shards
    if not _is_traced((x, shards)) or (kind.policy is POLICIES["none"] and not layer.travels):
        x, result = kind.run(x, shards)
        return x, [result]
    if layer.travels and previous is not None:
        shards = list(map(with_tangent_of, after(previous, shards), shards))
    x, result = kind.checkpointed(x, shards)
    return x, [result]
