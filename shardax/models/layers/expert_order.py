"""Sorts rows by their expert, runs the experts on one device, and puts the outputs back in the rows' order."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from shardax.parallel.rows import is_row_wise
from shardax.parallel.token_ids import with_token_ids


class CallableExperts(Protocol):
    """A pytree of experts' weights that can be called."""

    def __call__(self, rows: jax.Array, sizes: jax.Array, /) -> jax.Array:
        """Maps `rows`, which are sorted by expert. `sizes` counts those of each expert."""


class Choices(NamedTuple):
    """The chosen experts, and for each choice the id that seeds its adapter's dropout, if there is any."""

    experts: jax.Array
    ids: jax.Array | None


def run_experts(experts: CallableExperts, rows: jax.Array, choices: Choices, count: int) -> jax.Array:
    """Returns the output for each of the flat `choices`, of which each row makes equally many.

    A choice of expert `count`, which does not exist, gives zeros.
    """
    order = jnp.argsort(choices.experts)
    places = inverse_permutation(order)
    sizes = (choices.experts[:, None] == jnp.arange(count)).sum(axis=0, dtype=jnp.int32)
    ids = None
    if choices.ids is not None:
        ids = choices.ids[order]
        if is_row_wise(experts):
            experts = jax.tree.map(lambda leaf: leaf, experts)  # a copy, which a branch of `cond` may change
    choices_per_row = len(order) // len(rows)
    with with_token_ids(experts, ids):
        sorted_rows = take_rows(rows, order // choices_per_row, places.reshape(len(rows), -1))
        outputs = experts(sorted_rows, sizes)
    return take_rows(outputs, places, order[:, None])


@jax.custom_vjp
def take_rows(rows: jax.Array, sources: jax.Array, places: jax.Array) -> jax.Array:
    """Returns `rows[sources]`, with zeros for a source past the end.

    `places` `[rows, copies]` says where each row goes, so that its gradient is a gather and a float32 sum. A scatter
    would add in the rows' own dtype, in no fixed order.
    """
    return rows.at[sources].get(mode="fill", fill_value=0)


def _take_rows_forward(rows: jax.Array, sources: jax.Array, places: jax.Array) -> tuple[jax.Array, jax.Array]:
    return take_rows(rows, sources, places), places


def _take_rows_backward(places: jax.Array, gradient: jax.Array) -> tuple[jax.Array, None, None]:
    copies = gradient.at[places].get(mode="fill", fill_value=0)
    return copies.sum(axis=1, dtype=jnp.float32).astype(gradient.dtype), None, None


take_rows.defvjp(_take_rows_forward, _take_rows_backward)


def inverse_permutation(order: jax.Array) -> jax.Array:
    """Returns the place of each index in `order`."""
    places = jnp.arange(len(order), dtype=order.dtype)
    return jnp.zeros_like(order).at[order].set(places, unique_indices=True)


def weighted_sum(outputs: jax.Array, weights: jax.Array) -> jax.Array:
    """Sums `outputs` `[tokens * active, hidden]` by `weights` `[tokens, active]`, in float32."""
    by_token = outputs.reshape(*weights.shape, -1)
    return jnp.sum(weights[..., None] * by_token.astype(jnp.float32), axis=1)
