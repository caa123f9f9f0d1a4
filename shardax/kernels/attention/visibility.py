"""Which keys a query sees: earlier ones, within its window and its segment."""

import jax
import jax.numpy as jnp


def visible(
    queries: jax.Array,
    keys: jax.Array,
    window: int | None,
    segments: tuple[jax.Array, jax.Array] | None,
) -> jax.Array:
    """bool `[batch or 1, queries, keys]`, from the index of each token and its segments `[batch, tokens]`."""
    distance = queries[None, :, None] - keys[None, None, :]
    seen = distance >= 0 if window is None else (distance >= 0) & (distance < window)
    return seen if segments is None else seen & (segments[0][:, :, None] == segments[1][:, None, :])


def padded(array: jax.Array, multiple: int, mode: str = "constant") -> jax.Array:
    """`array` `[batch, time, ...]` with tokens appended, which no earlier one sees."""
    return jnp.pad(array, [(0, 0), (0, -array.shape[1] % multiple)] + [(0, 0)] * (array.ndim - 2), mode)


def beside_sinks(output: jax.Array, log_sum: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """`output` `[batch, time, heads, dim]`, had each head's softmax also held a score `sinks` without a value."""
    if sinks is None:
        return output
    share = jax.nn.sigmoid(log_sum - sinks.astype(log_sum.dtype)[None, None])
    return (output * share[..., None]).astype(output.dtype)
