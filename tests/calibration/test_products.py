"""Finding the inputs of a weight, however a model multiplies by it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardax.calibration.forward import Forward
from shardax.calibration.weight_views import WeightView
from shardax.errors import QuantizationError
from shardax.nn.matrices import Matrix

GUESS = Matrix(is_custom=True, is_guess=True)


def stages_of(run, shape, inputs):
    forward = Forward(
        {"w": jax.ShapeDtypeStruct(shape, "float32")},
        lambda m, x: run(m["w"], x),
        np.zeros(inputs, "float32"),
        {0: GUESS},
    )
    return [
        (own.first, own.count, own.stack, own.inputs, own.outputs, len(stage.products))
        for stage in forward.stages()
        for own in stage.matrices
    ]


def scanned(w, x):
    return jax.lax.scan(lambda x, w: (jax.checkpoint(jnp.matmul)(x, w), None), x, w)[0]


@pytest.mark.parametrize(
    ("run", "shape", "inputs", "expected"),
    [
        (lambda w, x: x @ w.astype("bfloat16").T, (6, 8), (2, 8), [(0, 1, 1, 8, 6, 1)]),
        (lambda w, x: w @ x.T, (6, 8), (2, 8), [(0, 1, 1, 8, 6, 1)]),
        (lambda w, x: jnp.einsum("bnh,nhd->bd", x, w), (2, 4, 6), (3, 2, 4), [(0, 1, 1, 8, 6, 1)]),
        (lambda w, x: x @ w.reshape(8, 6), (2, 4, 6), (3, 8), [(0, 1, 1, 8, 6, 1)]),
        (lambda w, x: jnp.einsum("bd,ndh->bnh", x, w), (2, 8, 6), (3, 8), [(0, 2, 1, 8, 6, 1)]),
        (lambda w, x: jnp.einsum("bed,cedh->cbeh", x, w), (2, 5, 8, 6), (3, 5, 8), [(0, 10, 5, 8, 6, 1)]),
        (lambda w, x: x @ w[0] @ w[1], (2, 8, 8), (3, 8), [(0, 1, 1, 8, 8, 1), (1, 1, 1, 8, 8, 1)]),
        (scanned, (2, 8, 8), (3, 8), [(0, 1, 1, 8, 8, 1), (1, 1, 1, 8, 8, 1)]),
        (lambda w, x: (x @ w + jnp.sin(x) @ w) @ w, (8, 8), (3, 8), [(0, 1, 1, 8, 8, 2)]),
        (lambda w, x: jax.lax.ragged_dot(x, w, jnp.array([1, 2])), (2, 8, 6), (3, 8), [(0, 2, 2, 8, 6, 1)]),
        (lambda w, x: w[x.astype(int)] + w[:3, None], (8, 6), (3, 2), []),
    ],
)
def test_a_product_is_read_as_rows_times_matrices(run, shape, inputs, expected):
    assert stages_of(run, shape, inputs) == expected


@pytest.mark.parametrize(
    "run",
    [
        lambda w, x: x @ jnp.tanh(w),
        lambda w, x: x[:, :4] @ w[:4],
        lambda w, x: jax.lax.cond(x.sum() > 0, lambda: x @ w, lambda: x),
    ],
)
def test_a_product_that_cannot_be_followed_is_refused_by_name(run):
    with pytest.raises(QuantizationError, match="cannot see the inputs of 1 weights, such as w"):
        stages_of(run, (8, 8), (3, 8))


@pytest.mark.slow
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.randoms())
def test_a_view_holds_the_elements_that_numpy_gives(shape, random):
    array = np.arange(np.prod(shape)).reshape(shape)
    view = WeightView.whole(0, tuple(shape))
    for _ in range(3):
        order = random.sample(range(array.ndim), array.ndim)
        array = array.transpose(order)
        view = WeightView(0, view.offset, tuple(view.axes[axis] for axis in order))
        start = random.randrange(len(array))
        if sliced := view.sliced((start, *[0] * (array.ndim - 1)), array[start:].shape):
            array, view = array[start:], sliced
        sizes = random.sample(array.shape, array.ndim)
        merged = (sizes[0] * sizes[1], *sizes[2:], 1)
        if reshaped := view.reshaped(merged):
            array, view = array.reshape(merged), reshaped
        positions = np.array(view.offset)
        for sub_axis in view.cut_at([2, 6]).sub_axes:
            positions = positions[..., None] + sub_axis.stride * np.arange(sub_axis.size)
        np.testing.assert_array_equal(positions.reshape(view.shape), array)
