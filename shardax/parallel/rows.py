"""Running code that treats each row alone on each device's own rows, within a loss that sees the whole batch."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from shardax.aliases import Tree
from shardax.kernels.fp8_product import fp8_dot_general
from shardax.layouts.ambient_mesh import is_tracing
from shardax.layouts.auto_axes import explicit_mesh_of, with_auto_axes
from shardax.layouts.composite import Frozen
from shardax.layouts.placement import Splits, spec_of
from shardax.layouts.trees import Keys
from shardax.parallel.calls import TreeArrays
from shardax.parallel.marks import marked_row_wise
from shardax.parallel.roles import Roles, current_roles, is_on_one_device
from shardax.parallel.sharded_calls import call_in_shards

_STOCK_LAYERS = (nnx.Linear, nnx.Embed, nnx.RMSNorm, nnx.LayerNorm, nnx.List, nnx.Dict, nnx.Sequential)
_KNOWN_PRODUCTS = (jax.lax.dot_general, fp8_dot_general)
_WEIGHTS = (nnx.Param, Frozen, nnx.RngState)
_TRACED_FOR = jax.make_user_context(None)


def is_row_wise(weights: Tree) -> bool:
    """Returns whether the modules in `weights` are known to treat each token alone and to update nothing.

    Our layers and Flax's plain ones are, unless something has been attached to them, as `nnx.capture` and qwix do.
    """
    for root in jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, nnx.Pytree)):
        if isinstance(root, nnx.Pytree):
            for path, node in nnx.iter_graph(root, graph=True):
                if not _is_row_wise(path, node):
                    return False
    return True


def is_intercepted(module: nnx.Module) -> bool:
    """Returns whether qwix watches the module. It replaces JAX's own products, and cannot see one in a cached trace."""
    return "qwix_path" in vars(module)


def _is_row_wise(path: Keys, node: object) -> bool:
    if isinstance(node, nnx.Variable):
        return isinstance(node, _WEIGHTS)
    if not isinstance(node, nnx.Module):
        return True
    if type(node) is nnx.Dropout:  # an adapter draws a mask for each token
        return node.deterministic or path[-2:] == ("lora", "dropout")
    is_known = type(node) in _STOCK_LAYERS or type(node).__module__.startswith("shardax.")
    is_watched = is_intercepted(node) or "__captures__" in vars(node)
    has_own_code = getattr(node, "dot_general", jax.lax.dot_general) not in _KNOWN_PRODUCTS
    if type(node) is nnx.Sequential:
        has_own_code = not all(isinstance(layer, nnx.Module) for layer in node.layers)
    return is_known and not is_watched and not has_own_code


def over_rows(function: Callable[..., Tree], weights: Tree, *rows: Tree, row_wise: bool) -> Tree:
    """Returns `function(weights, *rows)`, for weights in any layout on any kind of mesh.

    The function sees all rows, and its results lead with them. It calls its modules through `run_part`, and may
    hand its heavy work to `on_own_rows`.

    Args:
        row_wise: What `is_row_wise` says of the weights.
    """
    in_step = current_roles() is not None
    if row_wise and not is_tracing():
        return function(weights, *rows)  # part by part, so that each compiles once for all layers and calls
    explicit = explicit_mesh_of((weights, rows))
    if not row_wise:
        function = functools.partial(_with_own_traces, function)
    elif in_step:
        function = functools.partial(_marked, function)
    if TreeArrays.of(weights).needs_transfer or (explicit is not None and (in_step or not row_wise)):
        return call_in_shards(function, weights, *rows, auto=explicit)
    return function(weights, *rows)


def _with_own_traces(function: Callable[..., Tree], weights: Tree, *rows: Tree) -> Tree:
    """Keeps what is traced here, perhaps with JAX's functions replaced, out of the caches of other models."""
    with _TRACED_FOR(type(weights)):
        return function(weights, *rows)


def _marked(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    return marked_row_wise(lambda: function(*arguments))


def run_part(function: Callable[..., Tree], rows: Tree, *arguments: Tree) -> Tree:
    """Returns `function(rows, *arguments)`, whose arrays lead with the rows. Known modules share one trace of it."""
    if is_row_wise(arguments):
        return with_auto_axes(function, rows, *arguments)
    return function(rows, *arguments)


def on_own_rows(function: Callable[..., Tree], weights: Tree, *rows: Tree) -> Tree:
    """Returns `function(weights, *rows)`, run on each device's rows if a step has said which axes split them.

    The function treats each row alone and updates nothing, and its arguments and results lead with the rows. Each
    weight is gathered where it is used, and its gradient is reduce-scattered in its own dtype.
    """
    roles = current_roles()
    if roles is None or not can_split(roles):
        return function(weights, *rows)
    return _on_shares(function, roles, (roles.tokens,), weights, rows)


def on_own_tokens(function: Callable[..., Tree], weights: Tree, *rows: Tree) -> Tree:
    """Works like `on_own_rows` for arrays that lead with `[batch, time]`, whose second axis the step may split too.

    The function then exchanges what it needs along the step's `sequence` axes. A result may have one entry for each
    device's run in the place of its tokens.
    """
    roles = current_roles()
    if roles is None or not can_split(roles):
        return function(weights, *rows)
    return _on_shares(function, roles, (roles.rows, roles.sequence), weights, rows)


def on_whole_rows(function: Callable[..., Tree], roles: Roles, *rows: Tree) -> Tree:
    """Returns `function(*rows)`, run on each device's rows at their full length, though the step splits that."""
    return _on_shares(lambda _, *own: function(*own), roles, (roles.rows,), None, rows)


def can_split(roles: Roles) -> bool:
    """Returns whether `on_own_rows` and `on_own_tokens` would enter a `shard_map` here."""
    return bool(roles.tokens) and not is_on_one_device() and not roles.mesh_as_set.explicit_axes


def _on_shares(
    function: Callable[..., Tree], roles: Roles, splits: Splits, weights: Tree, rows: tuple[Tree, ...]
) -> Tree:
    """Runs `function` on each device's share of `rows`, whose leading axes are padded until `splits` divide them."""
    sizes = jax.tree.leaves(rows)[0].shape[: len(splits)]
    padding = [-size % roles.devices(axes) for size, axes in zip(sizes, splits, strict=True)]
    padded = jax.tree.map(functools.partial(_padded, padding=padding), rows)
    spec = spec_of(splits)
    in_specs = (PartitionSpec(),) + (spec,) * len(rows)
    results = on_each_device(function, roles, (weights, *padded), in_specs, spec)
    if not any(padding):
        return results
    unpadded = tuple(slice(size if extra else None) for size, extra in zip(sizes, padding, strict=True))
    return jax.tree.map(lambda array: array[unpadded], results)


def on_each_device(
    function: Callable[..., Tree], roles: Roles, inputs: tuple[Tree, ...], in_specs: Tree, out_specs: Tree
) -> Tree:
    """Returns `function(*inputs)`, run by each device along the axes that split the tokens.

    It is given weights whole, which a replay turns into each device's shards. Other axes stay with the compiler.
    """
    mapped = jax.shard_map(
        function,
        mesh=roles.mesh_as_set,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=frozenset(roles.tokens),
        check_vma=False,
    )
    return mapped(*inputs)


def _padded(array: jax.Array, padding: list[int]) -> jax.Array:
    """Appends copies of the last row and token, as a function may divide by zeros. A mask is False for them."""
    if not any(padding):
        return array
    widths = [(0, count) for count in padding] + [(0, 0)] * (array.ndim - len(padding))
    return jnp.pad(array, widths, "constant" if array.dtype == bool else "edge")
