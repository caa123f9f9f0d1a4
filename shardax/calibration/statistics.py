"""What the rounding of a matrix needs to know of its inputs, summed over batches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shardax.kernels.expert_tiles import row_bounds
from shardax.kernels.xla.expert_loop import looped_outer_product

_POOLED_ROWS_PER_INPUT = 0.25


class Statistics(NamedTuple):
    """Sums for each of a stack of matrices. `X` are its inputs in the dense model, and `X'` in the rounded one."""

    rows: jax.Array  # [stack]: the number of rows of X
    moments: jax.Array  # [stack, in, in]: X'^T X'
    drift: jax.Array | None  # [stack, in, in]: X'^T (X - X'), or None if it is not to be made up for

    @staticmethod
    def zeros(stack: int, inputs: int, with_drift: bool) -> "Statistics":
        """Returns the statistics of no rows."""
        shape = (stack, inputs, inputs)
        return Statistics(jnp.zeros(stack), jnp.zeros(shape), jnp.zeros(shape) if with_drift else None)

    def with_rows(self, dense: jax.Array, rounded: jax.Array) -> "Statistics":
        """Adds the inputs `[stack, rows, in]`."""
        drift = self.drift
        if drift is not None:
            drift = drift + _outer(rounded, dense - rounded)
        return Statistics(self.rows + dense.shape[1], self.moments + _outer(rounded, rounded), drift)

    def with_routed_rows(
        self, dense: jax.Array, rounded: jax.Array, group_sizes: jax.Array, first: jax.Array
    ) -> "Statistics":
        """Adds the inputs `[rows, in]`, which are sorted by expert. The stack starts at the expert `first`."""
        all_bounds = row_bounds(group_sizes, len(dense))
        bounds = jax.lax.dynamic_slice_in_dim(all_bounds, first, len(self.rows) + 1)
        moments = self.moments + looped_outer_product(rounded, rounded, bounds)
        drift = self.drift
        if drift is not None:
            drift = drift + looped_outer_product(rounded, dense - rounded, bounds)
        return Statistics(self.rows + jnp.diff(bounds), moments, drift)

    def pooled(self) -> "Statistics":
        """Adds a little of the whole stack's mean to each matrix, which steadies experts that few tokens reached."""
        stack, inputs, _ = self.moments.shape
        if stack == 1:
            return self
        extra_rows = _POOLED_ROWS_PER_INPUT * inputs
        mean = self.moments.sum(axis=0) / jnp.maximum(self.rows.sum(), 1)
        return self._replace(rows=self.rows + extra_rows, moments=self.moments + extra_rows * mean)


def _outer(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum("sri,srj->sij", left, right, preferred_element_type=jnp.float32)
