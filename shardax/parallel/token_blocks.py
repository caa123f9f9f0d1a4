"""Running a function of single tokens on a block of them at a time."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from shardax.aliases import Tree
from shardax.kernels.problems import device_of
from shardax.layouts.placement import device_count, splits_of
from shardax.parallel.calls import Call, TreeArrays
from shardax.parallel.marks import marked_row_wise
from shardax.parallel.recompute import Policy
from shardax.parallel.roles import current_roles, is_on_one_device
from shardax.parallel.rows import is_row_wise
from shardax.parallel.tangents import with_tangent_of
from shardax.parallel.token_ids import token_ids_in, with_token_ids

# The values in a block's widest array.
CPU_BLOCK = 1 << 25
ACCELERATOR_BLOCK = 1 << 28


def in_token_blocks(
    function: Callable[..., Tree],
    weights: Tree,
    width: int,
    x: jax.Array,
    *others: jax.Array,
    kept: Policy | None = None,
) -> Tree:
    """Returns `function(weights, x, *others)`. `x` is `[*tokens, features]`, and all other arrays lead with `tokens`.

    `function` makes `width` values for each token. If those are more than a block on each device, it runs in a
    loop, and again for the backward pass, which sums the gradients of the pytree `weights` in float32. A function
    that updates `weights` runs once, on all tokens. `kept` is a `jax.checkpoint` policy for what need not run again.
    """
    tokens = x.shape[:-1]
    block = CPU_BLOCK if device_of(x).platform == "cpu" else ACCELERATOR_BLOCK
    roles = current_roles()
    if roles is not None and roles.tokens and not is_on_one_device():
        block *= roles.devices(roles.tokens)
    if math.prod(tokens) * width <= block or not tokens or _updates_weights(function, weights, x, *others):
        return function(weights, x, *others)
    ids = token_ids_in(weights)
    if ids is not None:
        function = functools.partial(_with_ids, function)
        others = (ids.reshape(tokens), *others)
    # The last of the longest axes, as it is the first that a mesh usually splits.
    axis = max(range(len(tokens)), key=lambda axis: (tokens[axis], axis))
    limit = block * tokens[axis] // (math.prod(tokens) * width)
    sharding = jax.typeof(x).sharding
    world = device_count(sharding.mesh, splits_of(sharding.spec, x.ndim)[axis])
    if world == 1 and roles is not None and roles.mesh is None:  # so that microbatches may cut its rows
        return marked_row_wise(lambda: _in_loop(axis, limit, kept, function, weights, x, *others))
    if world == 1:
        return _in_loop(axis, limit, kept, function, weights, x, *others)
    # An Explicit split cannot be padded or cut, so each device's run of tokens is.
    runs = (a.reshape(*tokens[:axis], world, -1, *a.shape[axis + 1 :]) for a in (x, *others))
    results = _in_loop(axis + 1, limit // world, kept, function, weights, *runs)
    return jax.tree.map(lambda y: y.reshape(*tokens, *y.shape[len(tokens) + 1 :]), results)


def _updates_weights(function: Callable[..., jax.Array], weights: Tree, *inputs: jax.Array) -> bool:
    if is_row_wise(weights):
        return False
    arrays = TreeArrays.of(weights)
    call = Call.trace(lambda weights, inputs: function(weights, *inputs), arrays, arrays.arrays, inputs)
    _, changes = call.shapes
    return bool(changes)


def _with_ids(
    function: Callable[..., jax.Array], weights: Tree, x: jax.Array, ids: jax.Array, *others: jax.Array
) -> jax.Array:
    with with_token_ids(weights, ids):
        return function(weights, x, *others)


def _in_loop(
    axis: int,
    limit: int,
    kept: Policy | None,
    function: Callable[..., Tree],
    weights: Tree,
    *inputs: jax.Array,
) -> Tree:
    """Returns `function` in a loop over blocks of at most `limit` indices of `axis`."""
    length = inputs[0].shape[axis]
    count = -(-length // max(1, limit))
    size = -(-length // count)

    def blocks(array: jax.Array) -> jax.Array:
        padding = count * size - length
        if padding:  # with real tokens, as `function` may divide by zeros
            array = jnp.concatenate([array, jax.lax.slice_in_dim(array, 0, padding, axis=axis)], axis)
        array = array.reshape(*array.shape[:axis], count, size, *array.shape[axis + 1 :])
        return jnp.moveaxis(array, axis, 0)

    # The gradient of a 16-bit weight goes to a float32 copy, so that the loop sums it in float32.
    leaves, structure = jax.tree.flatten(weights)
    wide = {index: leaf.astype(jnp.float32) for index, leaf in enumerate(leaves) if _is_narrow(leaf)}
    leaves = [jax.lax.stop_gradient(leaf) if index in wide else leaf for index, leaf in enumerate(leaves)]

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=kept)
    def of_block(arrays: list[jax.Array]) -> Tree:
        own = [with_tangent_of(leaf, wide[i]) if i in wide else leaf for i, leaf in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, own), *arrays)

    def joined(y: jax.Array) -> jax.Array:
        y = jnp.moveaxis(y, 0, axis)
        y = y.reshape(*y.shape[:axis], count * size, *y.shape[axis + 2 :])
        return jax.lax.slice_in_dim(y, 0, length, axis=axis)

    return jax.tree.map(joined, jax.lax.map(of_block, [blocks(array) for array in inputs]))


def _is_narrow(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and leaf.dtype in (jnp.bfloat16, jnp.float16)
