"""Flash attention on NVIDIA GPUs: cuDNN's dense kernels, run on the `pieces` of the rows.

Forwards, the pieces' results are merged by their log-sum-exp. Backwards, each piece is given the output and
the log-sum-exp of the whole softmax, so their gradients just add up. Memory is linear in the length.

cuDNN's own packed form would need a limit on the documents of a row, and XLA gives its backward pass a
workspace of one whole row for each of them. It also needs Hopper.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from shardax.kernels.attention import cudnn_calls
from shardax.kernels.attention.flash import Gradients
from shardax.kernels.attention.pieces import KernelCall, Rows
from shardax.kernels.attention.stand_in import StandIn, backward_workspace
from shardax.kernels.attention.visibility import AttentionInputs

_PIECES_AT_ONCE = 4  # XLA merges so many in one pass, for which it holds all their results
_NO_WEIGHT = 1e30  # a log-sum-exp under which every key's weight is zero


@dataclasses.dataclass(frozen=True)
class Cudnn:
    """The `FlashKernel` of NVIDIA GPUs.

    Attributes:
        chunk: The most queries under one mask.
        workspace_bytes: The most workspace that a backward call should take.
    """

    scale: float
    window: int | None
    chunk: int = 1024
    platform: str = "cuda"
    workspace_bytes: int = 1 << 30
    stand_in: StandIn | None = None  # for an absent GPU

    def forward(self, operands: AttentionInputs) -> tuple[jax.Array, jax.Array]:
        """Returns the output and the log-sum-exp."""
        query, key, value, _ = operands
        time = query.shape[1]
        calls = self.stand_in or cudnn_calls

        def attend(piece: KernelCall, query: jax.Array) -> list[jax.Array]:
            runs = piece.queries.take(query), piece.keys.take(key), piece.keys.take(value)
            return [piece.queries.put(each, time) for each in calls.forward(piece, *runs, scale=self.scale)]

        diagonal, *others = self._pieces(operands)
        output, log_sum = attend(diagonal, query)
        for count, piece in enumerate(others, 1):
            part, part_sum = attend(piece, query)
            part = _counted(piece, part, 0)
            part_sum = _counted(piece, part_sum, -jnp.inf)
            total = jnp.logaddexp(log_sum, part_sum)
            output = jnp.exp(log_sum - total)[..., None] * output.astype(jnp.float32)
            output += jnp.exp(part_sum - total)[..., None] * part.astype(jnp.float32)
            log_sum = total
            if count % _PIECES_AT_ONCE == 0:
                output, log_sum, query = lax.optimization_barrier((output, log_sum, query))
        # Without the barrier XLA might put the merging off, and hold every piece's results until then.
        return lax.optimization_barrier((output.astype(query.dtype), log_sum))

    def backward(
        self, operands: AttentionInputs, output: jax.Array, log_sum: jax.Array, gradient: jax.Array
    ) -> Gradients:
        """Returns the gradients of the query, the key and the value, for a few heads at a time if they are long."""
        # Without the barrier XLA would keep the forward pass's runs and masks for this one.
        operands, output, log_sum, gradient = lax.optimization_barrier((operands, output, log_sum, gradient))
        slices = _head_slices(operands, self.workspace_bytes)
        if slices == 1:
            return self._backward(operands, output, log_sum, gradient)

        def add_slice(index: jax.Array, gradients: Gradients) -> Gradients:
            def heads(array: jax.Array) -> jax.Array:
                count = array.shape[2] // slices
                return lax.dynamic_slice_in_dim(array, index * count, count, axis=2)

            def placed(whole: jax.Array, part: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(whole, part, index * part.shape[2], axis=2)

            own = AttentionInputs(
                heads(operands.query), heads(operands.key), heads(operands.value), operands.first
            )
            parts = self._backward(own, heads(output), heads(log_sum), heads(gradient))
            return jax.tree.map(placed, gradients, parts)

        return lax.fori_loop(0, slices, add_slice, jax.tree.map(jnp.zeros_like, operands[:3]))

    def _backward(
        self, operands: AttentionInputs, output: jax.Array, log_sum: jax.Array, gradient: jax.Array
    ) -> Gradients:
        query, key, value, _ = operands
        calls = self.stand_in or cudnn_calls

        def shares(piece: KernelCall, gradient: jax.Array) -> list[jax.Array]:
            d_query, d_key, d_value = calls.backward(
                piece,
                piece.queries.take(query),
                piece.keys.take(key),
                piece.keys.take(value),
                piece.queries.take(_counted(piece, log_sum, _NO_WEIGHT), _NO_WEIGHT),
                piece.queries.take(output),
                piece.queries.take(gradient),
                scale=self.scale,
            )
            d_query = _counted(piece, piece.queries.put(d_query, query.shape[1]), 0)
            d_key = piece.keys.put(_within_lengths(piece, d_key), key.shape[1])
            d_value = piece.keys.put(_within_lengths(piece, d_value), key.shape[1])
            return [share.astype(jnp.float32) for share in (d_query, d_key, d_value)]

        diagonal, *others = self._pieces(operands)
        sums = shares(diagonal, gradient)
        for count, piece in enumerate(others, 1):
            sums = jax.tree.map(jnp.add, sums, shares(piece, gradient))
            if count % _PIECES_AT_ONCE == 0:
                sums, gradient = lax.optimization_barrier((sums, gradient))
        d_query, d_key, d_value = (total.astype(query.dtype) for total in sums)
        return d_query, d_key, d_value

    def _pieces(self, operands: AttentionInputs) -> Iterator[KernelCall]:
        batch, time = operands.query.shape[:2]
        return Rows(batch, time, operands.earlier, operands.first, self.window).pieces(self.chunk)


def _head_slices(operands: AttentionInputs, most_bytes: int) -> int:
    """Returns into how many equal parts to cut the heads, so that cuDNN's backward workspace is within `most_bytes`."""
    query, key, value, _ = operands
    kv_heads = key.shape[2]
    needed = backward_workspace(query, key, value)
    for slices in range(1, kv_heads):
        if kv_heads % slices == 0 and needed <= slices * most_bytes:
            return slices
    return kv_heads


def _counted(piece: KernelCall, rows: jax.Array, fill: float) -> jax.Array:
    """Returns `rows` `[batch, time, ...]`, with `fill` for the queries that do not count in `piece`."""
    if piece.counted is None:
        return rows
    return jnp.where(jnp.expand_dims(piece.counted, range(2, rows.ndim)), rows, fill)


def _within_lengths(piece: KernelCall, keys: jax.Array) -> jax.Array:
    """Returns runs of `keys` with zeros past their lengths, where cuDNN need not have written anything."""
    if piece.lengths is None:
        return keys
    takes_part = jnp.arange(keys.shape[1])[None] < piece.lengths[1][:, None]
    return jnp.where(takes_part[:, :, None, None], keys, 0)
