"""`log_probs`: the cross-entropy of a language model, a block of logits at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from shardax.errors import ConfigError, ShapeMismatchError
from shardax.kernels.matmul import matmul
from shardax.layouts.ambient_mesh import is_tracing, on_own_mesh
from shardax.layouts.auto_axes import with_auto_axes
from shardax.layouts.tree_moves import for_computing
from shardax.layouts.trees import is_array
from shardax.parallel.token_blocks import in_token_blocks


@on_own_mesh
def log_probs(head: Any, hidden: ArrayLike, targets: ArrayLike) -> jax.Array:
    """The float32 log-probability of each of `targets`, with no more than a block of logits in memory.

        loss = -sx.log_probs(model.lm_head, hidden, targets).mean()

    Args:
        head: A kernel `[features, vocab]`, dense or packed; an `nnx.Embed`, as a tied head; or a module or
            function from hidden states to their logits, which treats each token alone and updates nothing.
        hidden: `[..., features]`.
        targets: Integers `[...]`. A negative one, such as -100, gives zero and no gradient. One past the
            vocabulary is an error, or NaN if it is traced.
    """
    if not (callable(head) or len(getattr(head, "shape", ())) == 2):
        raise ConfigError(
            f"The head must be a kernel [features, vocab], a module or a function, not {head!r}."
        )
    run: Callable[..., Any] = with_auto_axes
    if not all(map(is_array, jax.tree.leaves(head))):
        head, run = _of_arrays(for_computing(head)), _directly
    hidden = jnp.asarray(hidden)
    token = jax.ShapeDtypeStruct((1,) * (hidden.ndim - 1) + hidden.shape[-1:], hidden.dtype)
    vocab = jax.eval_shape(functools.partial(run, _logits), token, head)[0].shape[-1]
    return run(_scores, hidden, _checked_targets(targets, hidden.shape[:-1], vocab), head)[0]


def _of_arrays(head: Any) -> Any:
    """`head` as a pytree of arrays alone. It closes over the rest."""
    leaves, structure = jax.tree.flatten(head)

    def call(arrays: dict[int, Any], hidden: jax.Array) -> jax.Array:
        given = [arrays.get(at, leaf) for at, leaf in enumerate(leaves)]
        return _call(jax.tree.unflatten(structure, given), hidden)

    return jax.tree_util.Partial(call, {at: leaf for at, leaf in enumerate(leaves) if is_array(leaf)})


def _directly(function: Callable[..., Any], hidden: jax.Array, *arguments: Any) -> Any:
    """For a head that closes over arrays: a cached program would keep old values, and their axes stay Explicit."""
    mesh = jax.typeof(hidden).sharding.mesh
    if not (is_tracing() and mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty):
        return function(hidden, *arguments)

    def on_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return function(*arguments)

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


def _logits(hidden: jax.Array, head: Any) -> tuple[jax.Array, None]:
    return _call(head, hidden), None


def _scores(hidden: jax.Array, targets: jax.Array, head: Any) -> tuple[jax.Array, None]:
    vocab = jax.eval_shape(_call, head, hidden).shape[-1]
    targets = jnp.asarray(targets, jnp.int32)
    scores = in_token_blocks(_of_block, head, vocab, hidden, targets)
    return jnp.where(targets < 0, 0, jnp.where(targets < vocab, scores, jnp.nan)), None


def _of_block(head: Any, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    logits = _call(head, hidden).astype(jnp.float32)
    # A sum rather than a gather, so that a vocabulary that is split over devices stays split.
    chosen = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == targets[..., None]
    return jnp.where(chosen, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)
