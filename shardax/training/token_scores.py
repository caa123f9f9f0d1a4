"""`log_probs`: the cross-entropy of a language model, a block of logits at a time."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from shardax.errors import ConfigError, ShapeMismatchError
from shardax.kernels.matmul import matmul
from shardax.layouts.ambient_mesh import is_tracing, on_own_mesh
from shardax.layouts.auto_axes import explicit_mesh_of
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.tree_moves import for_computing
from shardax.layouts.trees import is_array
from shardax.parallel.calls import Call, TreeArrays
from shardax.parallel.rows import is_row_wise, on_own_rows, over_rows, run_part
from shardax.parallel.token_blocks import in_token_blocks
from shardax.parallel.token_ids import is_dropping, new_token_ids, with_token_ids


@on_own_mesh
def log_probs(head: Any, hidden: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Returns the float32 log-probability of each of `targets`, with no more than a block of logits in memory.

        loss = -sx.log_probs(model.lm_head, hidden, targets).mean()

    Args:
        head: A kernel `[features, vocab]`, dense or packed; an `nnx.Embed`, as a tied head; or a module or
            function from hidden states to their logits, which treats each token alone.
        hidden: `[..., features]`.
        targets: Integers `[...]`. A negative one, such as -100, gives zero and no gradient. One past the
            vocabulary is an error, or NaN if it is traced.
    """
    if not (callable(head) or len(getattr(head, "shape", ())) == 2):
        raise ConfigError(
            f"The head must be a kernel [features, vocab], a module or a function, not {head!r}."
        )
    hidden = jnp.asarray(hidden)
    closes_over = not all(map(is_array, jax.tree.leaves(head)))
    if closes_over:
        head = _of_arrays(head)
    vocab, stays_apart = _tried_on_one_token(head, hidden)
    targets = _checked_targets(targets, hidden.shape[:-1], vocab)
    ids = new_token_ids(head, targets.shape)
    row_wise = stays_apart and hidden.ndim > 1 and is_row_wise(head)
    if closes_over and explicit_mesh_of(hidden) is not None:
        return _with_explicit_axes(hidden, targets, ids, for_computing(head))

    def on_rows(head: Any, hidden: jax.Array, targets: jax.Array, ids: jax.Array | None) -> jax.Array:
        rows = (hidden, targets, ids)
        # A cached program of a head that closes over arrays would keep their old values.
        return _scores(*rows, for_computing(head)) if closes_over else run_part(_scores, *rows, head)

    function = functools.partial(on_own_rows, on_rows) if row_wise else on_rows
    return over_rows(function, head, hidden, targets, ids, row_wise=row_wise)


def _of_arrays(head: Any) -> Any:
    """Returns `head` as a pytree of arrays and modules alone. It closes over the rest."""
    leaves, structure = jax.tree.flatten(head, is_leaf=lambda node: isinstance(node, (nnx.Module, FlatArray)))
    held = {at: leaf for at, leaf in enumerate(leaves) if is_array(leaf) or isinstance(leaf, nnx.Module)}

    def call(held: dict[int, Any], hidden: jax.Array) -> jax.Array:
        given = [held.get(at, leaf) for at, leaf in enumerate(leaves)]
        return _call(jax.tree.unflatten(structure, given), hidden)

    return jax.tree_util.Partial(call, held)


def _tried_on_one_token(head: Any, hidden: jax.Array) -> tuple[int, bool]:
    """Returns the size of the vocabulary, and whether the head does nothing that depends on a token's place."""
    arrays = TreeArrays.of(head)
    mesh = explicit_mesh_of((head, hidden))
    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    token = jax.ShapeDtypeStruct((1,) * (hidden.ndim - 1) + hidden.shape[-1:], hidden.dtype)
    shapes = [jax.ShapeDtypeStruct(array.shape, canonical(array.dtype)) for array in arrays.arrays]
    with contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh):
        call = Call.trace(_call, arrays, shapes, token)
    logits, _ = call.shapes
    operations = list(call.program.all_operations())
    names = {operation.name for operation in operations}
    draws_by_place = "random_bits" in names and not is_dropping(head)
    stays_apart = not (
        draws_by_place or "sharding_constraint" in names or any(op.has_effects for op in operations)
    )
    return logits.shape[-1], stays_apart and logits.shape[:-1] == token.shape[:-1]


def _with_explicit_axes(hidden: jax.Array, *arguments: Any) -> jax.Array:
    """Returns the scores of a head that closes over arrays, whose types keep their Explicit axes."""
    mesh = jax.typeof(hidden).sharding.mesh
    if not is_tracing() or not jax.sharding.get_abstract_mesh().empty:
        return _scores(hidden, *arguments)

    def on_mesh(*arguments: Any) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh):
            return _scores(*arguments)

    return jax.jit(on_mesh)(hidden, *arguments)


def _checked_targets(targets: Any, shape: tuple[int, ...], vocab: int) -> Any:
    """`targets` as an array, if they are integers of `shape` and, unless traced, below `vocab`."""
    targets = targets if isinstance(targets, jax.Array) else np.asarray(targets)
    if targets.shape != shape:
        raise ShapeMismatchError(f"targets has shape {targets.shape}, but there are {shape} tokens.")
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise ConfigError(f"targets must be integer ids, but are {targets.dtype}.")
    readable = not isinstance(targets, jax.core.Tracer) and getattr(targets, "is_fully_addressable", True)
    if readable and (largest := np.asarray(targets).max(initial=0)) >= vocab:
        raise ConfigError(
            f"The target {largest} is outside the vocabulary, 0 to {vocab - 1}. Give -100 for one to ignore."
        )
    return targets


def _call(head: Any, hidden: jax.Array) -> jax.Array:
    if isinstance(head, nnx.Embed):
        return head.attend(hidden)
    return head(hidden) if callable(head) else matmul(hidden, head)


def _scores(hidden: jax.Array, targets: jax.Array, ids: jax.Array | None, head: Any) -> jax.Array:
    vocab, _ = _tried_on_one_token(head, hidden)
    targets = jnp.asarray(targets, jnp.int32)
    with with_token_ids(head, ids):
        scores = in_token_blocks(_of_block, head, vocab, hidden, targets)
    return jnp.where(targets < 0, 0, jnp.where(targets < vocab, scores, jnp.nan))


def _of_block(head: Any, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    logits = _call(head, hidden).astype(jnp.float32)
    # A sum rather than a gather, so that a vocabulary that is split over devices stays split.
    chosen = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == targets[..., None]
    return jnp.where(chosen, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)
