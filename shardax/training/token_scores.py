"""`log_probs`: the cross-entropy of a language model, a block of logits at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from shardax.aliases import Tree
from shardax.errors import ConfigError, ShapeMismatchError
from shardax.geometry.box import Shape
from shardax.kernels.matmul import matmul
from shardax.layouts.ambient_mesh import is_tracing, on_own_mesh
from shardax.layouts.auto_axes import explicit_mesh_of
from shardax.layouts.flat_array import FlatArray
from shardax.layouts.tree_moves import for_computing
from shardax.layouts.trees import is_array
from shardax.parallel.calls import Call, TreeArrays
from shardax.parallel.rows import is_row_wise, on_own_rows, on_own_tokens, over_rows, run_part
from shardax.parallel.tangents import jvp_of_nonzero
from shardax.parallel.token_blocks import in_token_blocks
from shardax.parallel.token_ids import is_dropping, new_token_ids, with_token_ids

_LOGITS = "shardax_logits"
_KEEP_LOGITS = jax.checkpoint_policies.save_only_these_names(_LOGITS)


@on_own_mesh
def log_probs(head: Tree, hidden: ArrayLike, targets: ArrayLike, *, keep_logits: bool = False) -> jax.Array:
    """Returns the float32 log-probability of each of `targets`, with no more than a block of logits in memory.

        loss = -sx.log_probs(model.lm_head, hidden, targets).mean()

    Args:
        head: A kernel `[features, vocab]`, dense or packed; an `nnx.Embed`, as a tied head; or a module or
            function from hidden states to their logits, which treats each token alone.
        hidden: `[..., features]`.
        targets: Integers `[...]`. A negative one, such as -100, gives zero and no gradient. One past the
            vocabulary is an error, or NaN if it is traced.
        keep_logits: Holds all logits for the backward pass, which otherwise computes them again if the head is
            trained. Those of a frozen head are computed once either way.
    """
    if not (callable(head) or len(getattr(head, "shape", ())) == 2):
        raise ConfigError(
            f"The head must be a kernel [features, vocab], a module or a function, not {head!r}."
        )
    hidden = jnp.asarray(hidden)
    closes_over = not all(map(is_array, jax.tree.leaves(head)))
    if closes_over:
        head = _of_arrays(head)
    traits = _HeadTraits.of(head, hidden)
    targets = checked_targets(targets, hidden.shape[:-1], traits.vocab)
    ids = new_token_ids(head, targets.shape)
    row_wise = traits.treats_tokens_alike and hidden.ndim > 1 and is_row_wise(head)
    scores = _SCORES[bool(keep_logits)]
    if closes_over and explicit_mesh_of(hidden) is not None:
        return _with_explicit_axes(scores, hidden, targets, ids, for_computing(head))

    def on_rows(head: Tree, hidden: jax.Array, targets: jax.Array, ids: jax.Array | None) -> jax.Array:
        rows = (hidden, targets, ids)
        # A cached program of a head that closes over arrays would keep their old values.
        return scores(*rows, for_computing(head)) if closes_over else run_part(scores, *rows, head)

    function: Callable[..., jax.Array] = on_rows
    if row_wise:
        on_shares = on_own_tokens if hidden.ndim > 2 else on_own_rows
        function = functools.partial(on_shares, on_rows)
    return over_rows(function, head, hidden, targets, ids, row_wise=row_wise)


def _of_arrays(head: Tree) -> jax.tree_util.Partial:
    """Returns `head` as a pytree of arrays and modules alone. It closes over the rest."""
    leaves, structure = jax.tree.flatten(head, is_leaf=lambda node: isinstance(node, (nnx.Module, FlatArray)))
    arguments = {at: leaf for at, leaf in enumerate(leaves) if is_array(leaf) or isinstance(leaf, nnx.Module)}

    def call(arguments: dict[int, Tree], hidden: jax.Array) -> jax.Array:
        merged = [arguments.get(at, leaf) for at, leaf in enumerate(leaves)]
        return _call(jax.tree.unflatten(structure, merged), hidden)

    return jax.tree_util.Partial(call, arguments)


@dataclasses.dataclass(frozen=True)
class _HeadTraits:
    """What tracing a head on one token shows about it.

    Attributes:
        treats_tokens_alike: Whether it does nothing that depends on a token's place.
        is_pure: Whether it also updates nothing, and takes every traced array as an argument.
    """

    vocab: int
    treats_tokens_alike: bool
    is_pure: bool

    @staticmethod
    def of(head: Tree, hidden: jax.Array) -> "_HeadTraits":
        arrays = TreeArrays.of(head)
        mesh = explicit_mesh_of((head, hidden))
        canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
        token = jax.ShapeDtypeStruct((1,) * (hidden.ndim - 1) + hidden.shape[-1:], hidden.dtype)
        shapes = [jax.ShapeDtypeStruct(array.shape, canonical(array.dtype)) for array in arrays.arrays]
        with contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh):
            call = Call.trace(_call, arrays, shapes, token)
        logits, changes = call.shapes
        operations = list(call.program.all_operations())
        names = {operation.name for operation in operations}
        draws_by_place = "random_bits" in names and not is_dropping(head)
        has_effects = any(operation.has_effects for operation in operations)
        sees_places = draws_by_place or has_effects or "sharding_constraint" in names
        alike = not sees_places and logits.shape[:-1] == token.shape[:-1]
        closes_over = any(isinstance(value, jax.core.Tracer) for value in call.program.constants.values())
        is_pure = alike and not changes and not closes_over
        return _HeadTraits(logits.shape[-1], alike, is_pure)


def _with_explicit_axes(scores: Callable[..., jax.Array], hidden: jax.Array, *arguments: Tree) -> jax.Array:
    """Returns the `scores` of a head that closes over arrays, whose types keep their Explicit axes."""
    mesh = jax.typeof(hidden).sharding.mesh
    if not is_tracing() or not jax.sharding.get_abstract_mesh().empty:
        return scores(hidden, *arguments)

    def on_mesh(*arguments: Tree) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh):
            return scores(*arguments)

    return jax.jit(on_mesh)(hidden, *arguments)


def checked_targets(targets: ArrayLike, shape: Shape, vocab: int) -> jax.Array | np.ndarray:
    """Returns `targets` as an array, if they are integers of `shape` and, unless traced, below `vocab`."""
    targets = targets if isinstance(targets, jax.Array) else np.asarray(targets)
    if targets.shape != shape:
        raise ShapeMismatchError(f"targets has shape {targets.shape}, but there are {shape} tokens.")
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise ConfigError(f"targets must be integer ids, but are {targets.dtype}.")
    if isinstance(targets, jax.core.Tracer) or not getattr(targets, "is_fully_addressable", True):
        return targets
    largest = np.asarray(targets).max(initial=0)
    if largest >= vocab:
        raise ConfigError(
            f"The target {largest} is outside the vocabulary, 0 to {vocab - 1}. Give -100 for one to ignore."
        )
    return targets


def _call(head: Tree, hidden: jax.Array) -> jax.Array:
    if isinstance(head, nnx.Embed):
        return head.attend(hidden)
    return head(hidden) if callable(head) else matmul(hidden, head)


def _scores(
    keep_logits: bool, hidden: jax.Array, targets: jax.Array, ids: jax.Array | None, head: Tree
) -> jax.Array:
    traits = _HeadTraits.of(head, hidden)
    targets = jnp.asarray(targets, jnp.int32)
    in_blocks = _in_blocks_computed_once if traits.is_pure and is_row_wise(head) else _in_blocks
    scores = in_blocks(traits.vocab, keep_logits, head, hidden, targets, ids)
    return jnp.where(targets < 0, 0, jnp.where(targets < traits.vocab, scores, jnp.nan))


# One function for each setting, as traces are cached by function.
_SCORES = {keep_logits: functools.partial(_scores, keep_logits) for keep_logits in (False, True)}


def _in_blocks(
    vocab: int, keep_logits: bool, head: Tree, hidden: jax.Array, targets: jax.Array, ids: jax.Array | None
) -> jax.Array:
    kept = _KEEP_LOGITS if keep_logits else None
    with with_token_ids(head, ids):
        return in_token_blocks(_of_block, head, vocab, hidden, targets, kept=kept)


_in_blocks_computed_once = jax.custom_jvp(_in_blocks, nondiff_argnums=(0, 1))


@functools.partial(_in_blocks_computed_once.defjvp, symbolic_zeros=True)
def _jvp(vocab: int, keep_logits: bool, primals: Tree, tangents: Tree) -> tuple[jax.Array, jax.Array]:
    """Takes each score's gradient while its logits are at hand if the head is frozen, so they are not recomputed."""
    head, hidden, targets, ids = primals
    head_tangents = jax.tree.leaves(tangents)[: len(jax.tree.leaves(head))]
    if not all(isinstance(tangent, SymbolicZero) for tangent in head_tangents):
        return jvp_of_nonzero(functools.partial(_in_blocks, vocab, keep_logits), primals, tangents)
    with with_token_ids(head, ids):
        scores, gradients = in_token_blocks(_with_gradients, head, vocab, hidden, targets)
    return scores, jnp.sum(gradients.astype(jnp.float32) * tangents[1].astype(jnp.float32), axis=-1)


def _with_gradients(head: Tree, hidden: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    scores, pull_back = jax.vjp(lambda hidden: _of_block(head, hidden, targets), hidden)
    return scores, pull_back(jnp.ones_like(scores))[0]


def _of_block(head: Tree, hidden: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the log-probabilities of one block of tokens."""
    logits = checkpoint_name(_call(head, hidden), _LOGITS).astype(jnp.float32)
    # A sum rather than a gather, so that a vocabulary that is split over devices stays split.
    chosen = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == targets[..., None]
    return jnp.where(chosen, logits, 0).sum(axis=-1) - jax.nn.logsumexp(logits, axis=-1)
