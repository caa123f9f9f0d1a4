"""cuDNN's two calls for flash attention. All use of JAX's private cuDNN code is here.

`jax.nn.dot_product_attention` makes the same calls, but it rounds the log-sum-exp to 16 bits and lets nobody
give the backward pass another one, which merging several calls takes.
"""

import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.kernels.attention.pieces import KernelCall

# Older releases have no such parameters, and newer ones no default for them.
_NO_SCORE_MOD = {"score_mod_name": None, "score_mod_jaxpr": None}
_MASK_TYPES = {  # by whether a piece is causal, and whether it has lengths
    (True, False): cudnn.MaskType.CAUSAL,
    (True, True): cudnn.MaskType.PADDING_CAUSAL,
    (False, True): cudnn.MaskType.PADDING,
}


def forward(
    piece: KernelCall, query: jax.Array, key: jax.Array, value: jax.Array, *, scale: float
) -> tuple[jax.Array, jax.Array]:
    """Returns the output, and the float32 log-sum-exp `[runs, queries, heads]`, of the runs of a piece."""
    call = functools.partial(cudnn._dot_product_attention_fwd_p.bind, is_training=True)
    output, log_sum = _call(call, piece, scale, (query, key, value), ())
    return output, log_sum.swapaxes(1, 2)


def backward(
    piece: KernelCall,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_sum: jax.Array,
    output: jax.Array,
    gradient: jax.Array,
    *,
    scale: float,
) -> list[jax.Array]:
    """Returns a piece's share of the gradients, given the `log_sum` and the `output` of the whole softmax."""
    results = log_sum.swapaxes(1, 2), output, gradient
    return _call(cudnn._dot_product_attention_bwd_p.bind, piece, scale, (query, key, value), results)


def _call(
    bind: Callable[..., list[jax.Array]],
    piece: KernelCall,
    scale: float,
    inputs: tuple[jax.Array, ...],
    results: tuple[jax.Array, ...],
) -> list[jax.Array]:
    """Binds one of cuDNN's primitives. Under `vmap`, the mapped axis is folded into the runs."""
    dtype = inputs[0].dtype
    parameters = {
        "scale": float(scale),
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (piece.mask is not None, False),  # whether there is a bias, and a gradient of it
        "mask_type": _MASK_TYPES[piece.causal, piece.lengths is not None],
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": piece.window,
        **(_NO_SCORE_MOD if _takes_score_mod() else {}),
    }

    @custom_vmap
    def call(
        inputs: tuple[jax.Array, ...],
        mask: jax.Array | None,
        lengths: tuple[jax.Array, jax.Array] | None,
        results: tuple[jax.Array, ...],
    ) -> list[jax.Array]:
        unused = jnp.zeros(0, dtype)
        bias = unused
        if mask is not None:
            bias = jnp.where(mask[:, None], 0, _hiding_bias(dtype)).astype(dtype)
        offsets_and_pages = [unused] * 4
        query_and_key_lengths = lengths or (unused, unused)
        return bind(*inputs, bias, *query_and_key_lengths, *offsets_and_pages, *results, **parameters)

    @call.def_vmap
    def as_more_runs(size: int, are_mapped: Tree, *operands: Tree) -> tuple[list[jax.Array], list[bool]]:
        def folded(is_mapped: bool, array: jax.Array) -> jax.Array:
            array = array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))
            return array.reshape(-1, *array.shape[2:])

        found = call(*jax.tree.map(folded, tuple(are_mapped), operands))
        return [array.reshape(size, -1, *array.shape[1:]) for array in found], [True] * len(found)

    return call(inputs, piece.mask, piece.lengths, results)


def _hiding_bias(dtype: DTypeLike) -> float:
    """Returns what JAX adds to a masked score. cuDNN miscalculates with numbers nearer to the lowest float."""
    return -(2.0**15) if dtype == jnp.float16 else -(2.0**41)


def _takes_score_mod() -> bool:
    return "score_mod" in inspect.signature(cudnn.dot_product_attention).parameters
