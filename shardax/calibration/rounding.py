"""Rounds a matrix so that its outputs change least, given the statistics of its inputs.

The loss is `|X' Q - X W|^2`, where `X` are the inputs in the dense model and `X'` those in the model as far as it
is rounded. So `W` is first moved to make up for the drift `X - X'`. Then its rows are rounded one by one, and each
row's error is passed on to those that are left, as in GPTQ. A group's rows come together, and are rounded under
several candidate grids at once, of which the best is kept. A grid is a scale and an offset for each column. As groups
stay whole, no activation order needs to be stored.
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

# This share of each input's variance is added to it. That weakens the correlations, which helps on other text.
_DAMPING = 0.3
_FLOOR = 0.1  # this share of the median variance is added too, for inputs that were nearly always zero
_BLOCK = 128  # the most rows that are rounded between two large matmuls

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
    group_order = jnp.argsort(-by_group.max(axis=1))
    group_starts = group_order[:, None] * group_size
    order_in_group = jnp.argsort(-by_group, axis=1)[group_order]
    order = (group_starts + order_in_group).reshape(-1)

    # Reversing both axes turns the Cholesky factor `L L^T` into `U U^T`.
    backwards = order[::-1]
    lower = lax.linalg.cholesky(damped[backwards][:, backwards], symmetrize_input=False)
    upper = lower[::-1, ::-1]
    roots = jnp.diagonal(upper)
    return Factor(order, jnp.triu(upper / roots, 1).T, roots**2)


def corrected(weight: jax.Array, drift: jax.Array, factor: Factor) -> jax.Array:
    """Returns the weight `[in, out]` that best makes up for the `drift` of its inputs, by ridge regression."""
    right_side = _matmul(drift, weight)
    solve = functools.partial(solve_triangular, factor.feedback, lower=True, unit_diagonal=True)
    half_solved = solve(right_side[factor.order], trans="T")
    change = solve(half_solved / factor.weights[:, None])
    return weight + change[jnp.argsort(factor.order)]


def rounded(weight: jax.Array, factor: Factor, format: Format, dtype: np.dtype) -> dict[str, jax.Array]:
    """Returns the packed parts of the float32 `weight` `[in, out]`. Float scales get `dtype`."""
    inputs, outputs = weight.shape
    group_size = format.group_size or inputs
    parts = {}
    if format.has_divisor:
        parts["divisor"] = scaling.divisor_for(weight, format)
        weight *= parts["divisor"]
    codes, grids = _round_blocks(weight[factor.order], factor, format, dtype)

    codes = codes.reshape(inputs, outputs)[jnp.argsort(factor.order)]
    blocks_per_group = group_size // _block_size(group_size)
    first_blocks = jnp.argsort(factor.order[::group_size]) * blocks_per_group  # of the groups in stored order
    parts["words"] = words_of(codes, format.bits)
    parts["scales"] = scaling.without_zero_scales(grids.scales[first_blocks], format)
    if grids.offsets is not None:
        parts["offsets"] = grids.offsets[first_blocks]
    return parts


def _block_size(group_size: int) -> int:
    """Returns how many rows are rounded together: a whole group, or an equal part of a long one."""
    return group_size if group_size <= _BLOCK else math.gcd(group_size, _BLOCK)


def _round_blocks(
    weight: jax.Array, factor: Factor, format: Format, dtype: np.dtype
) -> tuple[jax.Array, GroupScales]:
    """Rounds `weight` `[in, out]`, whose rows are in `factor.order`, one block of rows after another.

    Returns the codes `[blocks, rows, out]` and the grids `[blocks, out]`.
    """
    inputs, outputs = weight.shape
    group_size = format.group_size or inputs
    block_size = _block_size(group_size)
    # Over so many rows, feedback favours no grid over its neighbours, so a long group's grid is chosen beforehand.
    has_long_groups = group_size > block_size
    if has_long_groups:
        search = jax.vmap(functools.partial(_best_without_feedback, format=format, dtype=dtype))
        group_grids = search(weight.reshape(-1, group_size, outputs), factor.weights.reshape(-1, group_size))

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, tuple[jax.Array, GroupScales]]:
        block_of = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=block_size)
        feedback = block_of(factor.feedback)
        inner_feedback = block_of(feedback, axis=1)
        # These rows move to make up for the errors of the earlier ones.
        shift = solve_triangular(inner_feedback, _matmul(feedback, errors), lower=True, unit_diagonal=True)
        targets = block_of(weight) + shift
        if has_long_groups:
            grids = jax.tree.map(lambda part: part[start // group_size][None], group_grids)
        else:
            grids = _candidates(targets, format, dtype, clipping=1)
        values, grid = _best_with_feedback(targets, inner_feedback, block_of(factor.weights), grids, format)
        levels = _in_levels(values, *grid.step_and_shift(format))
        codes = codebook_of(format.levels).encode(levels)
        errors = lax.dynamic_update_slice_in_dim(errors, block_of(weight) - values, start, 0)
        return errors, (codes, grid)

    _, codes_and_grids = lax.scan(round_block, jnp.zeros_like(weight), jnp.arange(0, inputs, block_size))
    return codes_and_grids


def _candidates(values: jax.Array, format: Format, dtype: np.dtype, clipping: int) -> GroupScales:
    """Returns grids `[candidates, out]` for a group `[size, out]`, most of which clip its extremes.

    `clipping` multiplies how much the narrowest grid clips.
    """
    low = values.min(axis=0)
    high = values.max(axis=0)
    levels = np.array(codebook_of(format.levels).rising)
    # Clipping pays until it costs about as much as a step. Uneven levels allow for the tails already.
    step = np.diff(levels).min() / (levels[-1] - levels[0])
    if format.has_offsets:
        deepest_cut = min(2.2 * step * clipping, 0.3)
        cuts = np.linspace(-0.3 * step, deepest_cut, 5, dtype=np.float32)  # as shares of the span
        pairs = np.array(list(itertools.product(cuts, cuts)))
        span = high - low
        clipped_low = low + pairs[:, :1] * span
        clipped_high = high - pairs[:, 1:] * span
        scales, offsets = scaling.scales_and_offsets(clipped_low, clipped_high, format, dtype)
        return GroupScales(scales, offsets)

    positive, negative = scaling.covering_scales(low, high, format)
    if format.scales_are_bytes:
        exact = positive * np.geomspace(0.5, 1.5, 16, dtype=np.float32)[:, None]
    else:
        is_symmetric = np.array_equal(levels, -levels[::-1])
        covering = [positive] if is_symmetric else [positive, negative]
        smallest_factor = max(1 - 4 * step * clipping, 0.3)
        factors = np.linspace(1 + step, smallest_factor, 16 // len(covering), dtype=np.float32)
        exact = jnp.concatenate([factors[:, None] * scale for scale in covering])
    return GroupScales(scaling.stored_scales(exact, format, dtype), None)


def _best_with_feedback(
    values: jax.Array, feedback: jax.Array, weights: jax.Array, grids: GroupScales, format: Format
) -> tuple[jax.Array, GroupScales]:
    """Rounds the rows of `values` `[rows, out]` in turn on each of the `grids`, passing each row's error on.

    Returns each column's best result, and the grid `[out]` that gave it.
    """
    step, shift = grids.step_and_shift(format)

    def round_row(row: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        errors, loss = state
        target = values[row] + jnp.tensordot(feedback[row], errors, 1, precision="highest")
        nearest = _nearest(target, step, shift, format)
        errors = lax.dynamic_update_index_in_dim(errors, values[row] - nearest, row, 0)
        return errors, loss + weights[row] * (target - nearest) ** 2

    start = jnp.zeros((len(values), *step.shape)), jnp.zeros(step.shape)
    errors, loss = lax.fori_loop(0, len(values), round_row, start)
    errors, grid = _with_least_loss(loss, (errors, grids))
    return values - errors, grid


def _best_without_feedback(
    values: jax.Array, weights: jax.Array, format: Format, dtype: np.dtype
) -> GroupScales:
    """Returns the grid `[out]` on which the nearest levels are best for a group `[size, out]`."""

    def loss(grid: GroupScales) -> jax.Array:
        step, shift = grid.step_and_shift(format)
        errors = values - _nearest(values, step, shift, format)
        return _matmul(weights, errors**2)

    grids = _candidates(values, format, dtype, clipping=2)
    return _with_least_loss(lax.map(loss, grids), grids)


def _with_least_loss(loss: jax.Array, candidates: Tree) -> Tree:
    """Returns, of arrays `[..., candidates, out]`, the candidate of each column with the least loss."""
    best = jnp.argmin(jnp.nan_to_num(loss, nan=jnp.inf), axis=0)

    def picked(array: jax.Array) -> jax.Array:
        indices = jnp.expand_dims(best, range(array.ndim - 1))
        return jnp.take_along_axis(array, indices, axis=-2)[..., 0, :]

    return jax.tree.map(picked, candidates)


def _nearest(values: jax.Array, step: jax.Array, shift: jax.Array, format: Format) -> jax.Array:
    """Returns the values of a grid that are nearest to `values`."""
    return codebook_of(format.levels).nearest(_in_levels(values, step, shift)) * step + shift


def _in_levels(values: jax.Array, step: jax.Array, shift: jax.Array) -> jax.Array:
    """Returns `values` in units of the codebook's levels. A step of zero gives zero."""
    return (values - shift) / jnp.where(step == 0, jnp.inf, step)
