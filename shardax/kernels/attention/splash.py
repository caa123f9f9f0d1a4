"""Flash attention on TPUs: splash attention, the Pallas kernel that JAX ships.

    block     up to 512 queries against as many keys, in multiples of the 128 lanes of a vector register
    skipped   blocks that causality or the window hides, and those whose keys precede their queries' documents

The kernel itself decides what sits in vector memory. This file pads and transposes the operands for it.
"""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from shardax.aliases import Tree
from shardax.kernels.attention.flash import Gradients
from shardax.kernels.attention.visibility import AttentionInputs, padded
from shardax.kernels.rounding import rounded_up

if TYPE_CHECKING:
    from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds
    from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import SplashAttentionKernel

_LANES = 128
_BLOCK_SIZES = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")


@dataclasses.dataclass(frozen=True)
class Splash:
    """A `FlashKernel`, in square blocks of at most `block` tokens. Off a TPU it runs in Pallas's interpreter."""

    scale: float
    window: int | None
    block: int = 512
    platform: str = "tpu"

    def forward(self, operands: AttentionInputs) -> tuple[jax.Array, jax.Array]:
        """Returns the output and the log-sum-exp."""
        rows = _Rows(self, operands)

        def one_row(
            query: jax.Array, key: jax.Array, value: jax.Array, first: jax.Array | None
        ) -> tuple[jax.Array, jax.Array]:
            kernel, ids = rows.kernel_for(first)
            output, (log_sum,) = kernel(query, key, value, ids)
            return output, log_sum

        output, log_sum = jax.vmap(one_row)(*rows.operands)
        return rows.from_kernel(output), rows.from_kernel(log_sum)

    def backward(
        self, operands: AttentionInputs, output: jax.Array, log_sum: jax.Array, gradient: jax.Array
    ) -> Gradients:
        """Returns the gradients of the query, the key and the value."""
        # The rule behind the kernel's own gradient, which no public call lets take results from elsewhere.
        from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import (
            _splash_attention_bwd,
        )

        rows = _Rows(self, operands)

        def one_row(
            operands: AttentionInputs, output: jax.Array, log_sum: jax.Array, gradient: jax.Array
        ) -> Gradients:
            kernel, ids = rows.kernel_for(operands.first)
            residuals = (*operands[:3], ids, None, output, log_sum, kernel.dq_mask_info, kernel.dkv_mask_info)
            return _splash_attention_bwd(**kernel.kwargs, res=residuals, do=gradient)[3:6]  # type: ignore[arg-type]

        # The queries that pad a row have no gradient, so with a large log-sum-exp they add nothing.
        log_sum = rows.for_kernel(log_sum, fill=1e30)
        gradients = jax.vmap(one_row)(
            rows.operands, rows.for_kernel(output), log_sum, rows.for_kernel(gradient)
        )
        d_key, d_value = (array.swapaxes(1, 2)[:, : operands.key.shape[1]] for array in gradients[1:])
        return rows.from_kernel(gradients[0]) * self.scale, d_key, d_value


class _Rows:
    """The operands as the kernel takes them: `[batch, heads, time, dim]`, in whole blocks."""

    def __init__(self, options: Splash, operands: AttentionInputs) -> None:
        query, key, value, first = operands
        self.options = options
        self.batch, self.time, self.heads, _ = query.shape
        self.earlier = operands.earlier
        self.block = min(options.block, rounded_up(self.time, _LANES))
        self.queries = rounded_up(self.time, self.block)
        self.keys = rounded_up(self.earlier + self.queries, self.block)
        if first is not None:
            first = padded(jnp.broadcast_to(first, (self.batch, self.time)), self.block, "edge")
        key, value = (padded(array, self.keys).swapaxes(1, 2) for array in (key, value))
        self.operands = AttentionInputs(self.for_kernel(query * options.scale), key, value, first)

    def for_kernel(self, queries: jax.Array, fill: float = 0) -> jax.Array:
        widths = [(0, 0), (0, self.queries - self.time)] + [(0, 0)] * (queries.ndim - 2)
        return jnp.pad(queries, widths, constant_values=fill).swapaxes(1, 2)

    def from_kernel(self, queries: jax.Array) -> jax.Array:
        return queries.swapaxes(1, 2)[:, : self.time]

    def kernel_for(self, first: jax.Array | None) -> tuple["SplashAttentionKernel", "SegmentIds | None"]:
        """Returns the kernel for a row with this `first`, and the row's segment ids."""
        # Pallas takes a second to import.
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        shape = self.queries, self.keys
        mask: splash.Mask = splash.CausalMask(shape, self.earlier)
        if self.options.window is not None:
            mask = splash.LocalMask(shape, (self.options.window - 1, 0), self.earlier)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * self.heads),
            block_sizes=splash.BlockSizes(**dict.fromkeys(_BLOCK_SIZES, self.block)),  # type: ignore[arg-type]
            save_residuals=True,
            interpret=self.options.platform != "tpu",
        )
        if first is None:
            return kernel, None
        first_block = first[:: self.block] // self.block
        kernel.fwd_mask_info = _within_documents(kernel.fwd_mask_info, first_block, by_keys=False)
        kernel.dq_mask_info = _within_documents(kernel.dq_mask_info, first_block, by_keys=False)
        kernel.dkv_mask_info = _within_documents(kernel.dkv_mask_info, first_block, by_keys=True)
        # A document's id is the index of its first key.
        earlier_ids = jnp.where(jnp.arange(self.earlier) >= first[0], first[0], -1)
        key_ids = padded(jnp.concatenate([earlier_ids, first])[None], self.keys, "edge")[0]
        return kernel, splash.SegmentIds(first, key_ids)


def _within_documents(grid: Tree, first_block: jax.Array, *, by_keys: bool) -> Tree:
    """Returns `grid` with the blocks switched off whose keys all lie before their queries' documents.

    `block_mask` `[1, queries, keys]` says which blocks run. The axis that a kernel walks along leaves out
    what its mask hides, so there `data_next` gives a block's real index.
    """
    if by_keys:
        query_block = grid.data_next.astype(jnp.int32)
        key_block = lax.broadcasted_iota(jnp.int32, grid.block_mask.shape, 2)
    else:
        query_block = lax.broadcasted_iota(jnp.int32, grid.block_mask.shape, 1)
        key_block = grid.data_next.astype(jnp.int32)
    return grid._replace(block_mask=jnp.where(key_block >= first_block[query_block], grid.block_mask, 0))
