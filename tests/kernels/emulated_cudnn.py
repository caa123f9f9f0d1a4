"""cuDNN's two attention calls for a CPU, as its documentation and the graph that XLA builds for it define them.

They are lowerings of JAX's own primitives, so they get just what cuDNN would. Whatever cuDNN need not write is NaN.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir


def _scores(
    query, key, bias, lengths, *, scale, variadic_args, mask_type, layout, sliding_window_length, **_
):
    """Returns the masked scores `[batch, heads, queries, keys]`, and which queries and keys take part."""
    assert layout == cudnn.AttentionLayout.BTNH.value and not variadic_args[1]
    assert query.shape[1] % 128 == key.shape[1] % 128 == 0
    key = key.repeat(query.shape[2] // key.shape[2], axis=2)
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key)
    if variadic_args[0]:
        assert bias.shape == (len(query), 1, *scores.shape[2:])
        scores += bias.astype(jnp.float32)
    row, column = jnp.arange(query.shape[1]), jnp.arange(key.shape[1])
    if not cudnn.has_padding(mask_type):
        lengths = [jnp.full(len(query), len(index)) for index in (row, column)]
    assert all(length.shape == (len(query),) for length in lengths)
    rows, columns = (
        (index < n[:, None]) & (n[:, None] > 0) for index, n in zip((row, column), lengths, strict=True)
    )
    seen = rows[:, :, None] & columns[:, None]
    if "CAUSAL" in mask_type.name:  # aligned at the top left
        seen &= column <= row[:, None]
    if sliding_window_length:
        seen &= column > row[:, None] - sliding_window_length
    return jnp.where(seen[:, None], scores, -jnp.inf), rows, columns


def _written(array, takes_part, dtype):
    return jnp.where(takes_part[:, :, None, None], array, jnp.nan).astype(dtype)


def _rounded(array, like):
    """`array` as an operand of the tensor cores."""
    return array.astype(like.dtype).astype(jnp.float32)


def _forward(query, key, value, bias, query_lengths, key_lengths, *_, **parameters):
    q, k, v = (array.astype(jnp.float32) for array in (query, key, value))
    scores, rows, _ = _scores(q, k, bias, (query_lengths, key_lengths), **parameters)
    output = jnp.einsum(
        "bhqk,bkhd->bqhd", _rounded(jax.nn.softmax(scores), query), v.repeat(q.shape[2] // v.shape[2], axis=2)
    )
    return _written(output, rows, query.dtype), jnp.where(
        rows[:, None], jax.nn.logsumexp(scores, -1), jnp.nan
    )


def _backward(query, key, value, bias, query_lengths, key_lengths, *others, **parameters):
    log_sum, output, gradient = (array.astype(jnp.float32) for array in others[4:])
    q, k, v = (array.astype(jnp.float32) for array in (query, key, value))
    scores, rows, columns = _scores(q, k, bias, (query_lengths, key_lengths), **parameters)
    k, v = (array.repeat(q.shape[2] // key.shape[2], axis=2) for array in (k, v))
    weights = jnp.exp(scores - log_sum[..., None])
    along_output = jnp.einsum("bqhd,bqhd->bhq", gradient, output)[..., None]
    d_scores = parameters["scale"] * weights * (jnp.einsum("bqhd,bkhd->bhqk", gradient, v) - along_output)
    weights, d_scores = (_rounded(array, query) for array in (weights, d_scores))
    for_keys = jnp.einsum("bhqk,bqhd->bkhd", d_scores, q), jnp.einsum("bhqk,bqhd->bkhd", weights, gradient)
    for_keys = (
        _rounded(array, key).reshape(*key.shape[:3], -1, array.shape[-1]).sum(3) for array in for_keys
    )
    for_query = _written(jnp.einsum("bhqk,bkhd->bqhd", d_scores, k), rows, query.dtype)
    return for_query, *(_written(array, columns, query.dtype) for array in for_keys)


def install():
    """Gives JAX's cuDNN primitives these lowerings on a CPU, where they have none."""
    for primitive, function in (
        (cudnn._dot_product_attention_fwd_p, _forward),
        (cudnn._dot_product_attention_bwd_p, _backward),
    ):
        mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=True), platform="cpu")
