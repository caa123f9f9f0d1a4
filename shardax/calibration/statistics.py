"""What the rounding of a matrix needs to know of its inputs, summed over batches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shardax.kernels.expert_tiles import row_bounds
from shardax.kernels.xla.expert_loop import looped_outer_product

_BORROWED_TOKENS = 0.25  # for each input


class Statistics(NamedTuple):
    """Sums for each of a stack of matrices. `X` are its inputs in the dense model, and `X'` in the rounded one."""

    rows: jax.Array  # [stack]: how many X has
    moments: jax.Array  # [stack, in, in]: X'^T X'
    drift: jax.Array | None  # [stack, in, in]: X'^T (X - X'), or None if it is not to be made up for

    @staticmethod
    def zeros(stack: int, inputs: int, with_drift: bool) -> "Statistics":
        """Returns the statistics of no rows."""
        shape = (stack, inputs, inputs)
        return Statistics(jnp.zeros(stack), jnp.zeros(shape), jnp.zeros(shape) if with_drift else None)

    def with_rows(self, dense: jax.Array, rounded: jax.Array) -> "Statistics":
        """Adds the inputs `[stack, rows, in]`."""
        drift = None if self.drift is None else self.drift + _outer(rounded, dense - rounded)
        return Statistics(self.rows + dense.shape[1], self.moments + _outer(rounded, rounded), drift)

    def with_routed_rows(
        self, dense: jax.Array, rounded: jax.Array, group_sizes: jax.Array, first: jax.Array
    ) -> "Statistics":
        """Adds the inputs `[rows, in]`, which are sorted by expert. The stack starts at the expert `first`."""
        bounds = jax.lax.dynamic_slice_in_dim(row_bounds(group_sizes, len(dense)), first, len(self.rows) + 1)
        moments = self.moments + looped_outer_product(rounded, rounded, bounds)
        drift = (
            None
            if self.drift is None
            else self.drift + looped_outer_product(rounded, dense - rounded, bounds)
        )
        return Statistics(self.rows + jnp.diff(bounds), moments, drift)

    def pooled(self) -> "Statistics":
        """Adds a few rows like those of the whole stack to each matrix, for the experts that few tokens reached."""
        stack, inputs, _ = self.moments.shape
        if stack == 1:
            return self
        borrowed = _BORROWED_TOKENS * inputs
        mean = self.moments.sum(axis=0) / jnp.maximum(self.rows.sum(), 1)
        return self._replace(rows=self.rows + borrowed, moments=self.moments + borrowed * mean)


def _outer(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum("sri,srj->sij", left, right, preferred_element_type=jnp.float32)
