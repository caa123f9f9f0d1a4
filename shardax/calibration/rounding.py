"""Rounding a matrix so that its outputs change least, given the statistics of its inputs.

The loss is `|X' Q - X W|^2`, where `X` are the inputs in the dense model and `X'` those in the model as far as it
is rounded. So `W` is first moved to make up for the drift `X - X'`. Then its rows are rounded one by one, and each
row's error is passed on to those that are left, as in GPTQ. A group's rows come together, and are rounded under
several scales at once. The best of those is kept, so no activation order needs to be stored.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from shardax.aliases import Tree
from shardax.calibration.statistics import Statistics
from shardax.quant import scaling
from shardax.quant.codebooks import codebook_of
from shardax.quant.formats import Format
from shardax.quant.values import words_of

# Inputs are taken to be this much less correlated than they were seen to be, which serves other text.
_DAMPING = 0.3
_FLOOR = 0.1  # of the median variance, for inputs that were hardly seen
_BLOCK = 128  # rows that are rounded between two large products

_matmul = functools.partial(jnp.matmul, precision="highest")


class Factor(NamedTuple):
    """The damped second moments as `U D U^T`, with the inputs in the order in which they are rounded."""

    order: jax.Array  # [in]
    feedback: jax.Array  # [in, in]: U^T without its diagonal of ones
    weights: jax.Array  # [in]: D


class GroupScales(NamedTuple):
    """Stored scales and offsets `[..., out]`."""

    scales: jax.Array
    offsets: jax.Array | None

    def step_and_shift(self, format: Format) -> tuple[jax.Array, jax.Array]:
        """Returns the float32 numbers with which a value is `level * step + shift`."""
        step = scaling.steps_of(self.scales, format)
        if self.offsets is None:
            return step, jnp.zeros_like(step)
        offsets = self.offsets.astype(jnp.float32)
        return step, -offsets * step if format.offsets_are_zeros else offsets


def factored(statistics: Statistics, group_size: int) -> Factor:
    """Returns the factor of one matrix's statistics. The groups and rows with the largest inputs come first."""
    variances = jnp.diagonal(statistics.moments)
    inputs = len(variances)
    typical = jnp.where(variances.max() > 0, jnp.median(variances) + 1e-6 * variances.mean(), 1)
    damping = jnp.maximum(_DAMPING, inputs / jnp.maximum(statistics.rows, 1))
    damped = statistics.moments + jnp.diag(damping * variances + _FLOOR * typical)

    by_group = variances.reshape(-1, group_size)
    groups = jnp.argsort(-by_group.max(axis=1))
    order = (groups[:, None] * group_size + jnp.argsort(-by_group, axis=1)[groups]).reshape(-1)
    backwards = order[::-1]
    upper = lax.linalg.cholesky(damped[backwards][:, backwards], symmetrize_input=False)[::-1, ::-1]
    roots = jnp.diagonal(upper)
    return Factor(order, jnp.triu(upper / roots, 1).T, roots**2)


def corrected(weight: jax.Array, drift: jax.Array, factor: Factor) -> jax.Array:
    """Returns the weight that best makes up for the `drift` of its inputs."""
    pull = _matmul(drift, weight)
    solve = functools.partial(solve_triangular, factor.feedback, lower=True, unit_diagonal=True)
    change = solve(solve(pull[factor.order], trans="T") / factor.weights[:, None])
    return weight + change[jnp.argsort(factor.order)]


def rounded(weight: jax.Array, factor: Factor, format: Format, dtype: np.dtype) -> dict[str, jax.Array]:
    """Returns the packed parts of the float32 `weight` `[in, out]`. Float scales get `dtype`."""
    inputs, outputs = weight.shape
    size = format.group_size or inputs
    block = size if size <= _BLOCK else math.gcd(size, _BLOCK)
    parts = {}
    if format.has_divisor:
        parts["divisor"] = scaling.divisor_for(weight, format)
        weight *= parts["divisor"]
    weight = weight[factor.order]
    if size > block:  # in so long a group, no scale is luckier than its neighbours
        search = functools.partial(_best_without_feedback, format=format, dtype=dtype)
        fixed = jax.vmap(search)(weight.reshape(-1, size, outputs), factor.weights.reshape(-1, size))

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, tuple[jax.Array, GroupScales]]:
        rows = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=block)
        feedback = rows(factor.feedback)
        within = rows(feedback, axis=1)
        # The best values for these rows, now that the earlier ones are fixed.
        shift = solve_triangular(within, _matmul(feedback, errors), lower=True, unit_diagonal=True)
        wanted = rows(weight) + shift
        if size > block:
            grids = jax.tree.map(lambda part: part[start // size][None], fixed)
        else:
            grids = _candidates(wanted, format, dtype, depth=1)
        values, grid = _best_with_feedback(wanted, within, rows(factor.weights), grids, format)
        codes = codebook_of(format.levels).encode(_in_levels(values, *grid.step_and_shift(format)))
        return lax.dynamic_update_slice_in_dim(errors, rows(weight) - values, start, 0), (codes, grid)

    _, blocks = lax.scan(round_block, jnp.zeros_like(weight), jnp.arange(0, inputs, block))
    codes, grids = blocks
    codes = codes.reshape(inputs, outputs)[jnp.argsort(factor.order)]
    groups = jnp.argsort(factor.order[::size]) * (size // block)
    parts["words"] = words_of(codes, format.bits)
    parts["scales"] = scaling.without_zero_scales(grids.scales[groups], format)
    if grids.offsets is not None:
        parts["offsets"] = grids.offsets[groups]
    return parts


def _candidates(values: jax.Array, format: Format, dtype: np.dtype, depth: int) -> GroupScales:
    """Returns grids `[candidates, out]` for a group `[size, out]`, most of which clip its extremes."""
    low = values.min(axis=0)
    high = values.max(axis=0)
    levels = np.array(codebook_of(format.levels).rising)
    # Clipping pays until it costs about as much as a step. Uneven levels allow for the tails already.
    step = np.diff(levels).min() / (levels[-1] - levels[0])
    if format.has_offsets:
        cuts = np.linspace(-0.3 * step, min(2.2 * step * depth, 0.3), 5, dtype=np.float32)
        below, above = np.array(list(itertools.product(cuts, cuts))).T[..., None]
        span = high - low
        return GroupScales(
            *scaling.scales_and_offsets(low + below * span, high - above * span, format, dtype)
        )
    positive, negative = scaling.covering_scales(low, high, format)
    if format.scales_are_bytes:
        exact = positive * np.geomspace(0.5, 1.5, 16, dtype=np.float32)[:, None]
    else:
        signs = [positive] if np.array_equal(levels, -levels[::-1]) else [positive, negative]
        factors = np.linspace(1 + step, max(1 - 4 * step * depth, 0.3), 16 // len(signs), dtype=np.float32)
        exact = jnp.concatenate([factors[:, None] * scale for scale in signs])
    return GroupScales(scaling.stored_scales(exact, format, dtype), None)


def _best_with_feedback(
    values: jax.Array, feedback: jax.Array, weights: jax.Array, grids: GroupScales, format: Format
) -> tuple[jax.Array, GroupScales]:
    """Rounds the rows of `values` in turn on each grid, and returns each column's best result and its grid."""
    step, shift = grids.step_and_shift(format)

    def round_row(row: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        errors, loss = state
        wanted = values[row] + jnp.tensordot(feedback[row], errors, 1, precision="highest")
        nearest = _nearest(wanted, step, shift, format)
        errors = lax.dynamic_update_index_in_dim(errors, values[row] - nearest, row, 0)
        return errors, loss + weights[row] * (wanted - nearest) ** 2

    start = jnp.zeros((len(values), *step.shape)), jnp.zeros(step.shape)
    errors, loss = lax.fori_loop(0, len(values), round_row, start)
    errors, grid = _least(loss, (errors, grids))
    return values - errors, grid


def _best_without_feedback(
    values: jax.Array, weights: jax.Array, format: Format, dtype: np.dtype
) -> GroupScales:
    """Returns the grid `[out]` on which the nearest levels are best for a group `[size, out]`."""

    def loss(grid: GroupScales) -> jax.Array:
        return _matmul(weights, (values - _nearest(values, *grid.step_and_shift(format), format)) ** 2)

    grids = _candidates(values, format, dtype, depth=2)
    return _least(lax.map(loss, grids), grids)


def _least(loss: jax.Array, candidates: Tree) -> Tree:
    """Returns, of arrays `[..., candidates, out]`, the candidate of each column with the least loss."""
    best = jnp.argmin(jnp.nan_to_num(loss, nan=jnp.inf), axis=0)

    def picked(array: jax.Array) -> jax.Array:
        return jnp.take_along_axis(array, jnp.expand_dims(best, range(array.ndim - 1)), axis=-2)[..., 0, :]

    return jax.tree.map(picked, candidates)


def _nearest(values: jax.Array, step: jax.Array, shift: jax.Array, format: Format) -> jax.Array:
    return codebook_of(format.levels).nearest(_in_levels(values, step, shift)) * step + shift


def _in_levels(values: jax.Array, step: jax.Array, shift: jax.Array) -> jax.Array:
    return (values - shift) / jnp.where(step == 0, jnp.inf, step)
