import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.layouts.composite import Frozen
from shardax.nn.stock_layers import bind_packed

FORMAT = sx.Affine(bits=4, group_size=64)


def test_a_stock_layer_given_a_packed_kernel_runs_after_binding():
    layer = nnx.Linear(64, 3, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    packed = sx.quantize(layer.kernel[...], FORMAT)
    layer.kernel = Frozen(packed)
    x = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
    bound = bind_packed({"layer": layer})["layer"]
    np.testing.assert_allclose(bound(x), x @ np.asarray(sx.dequantize(packed)) + 1, atol=1e-5)


def test_a_dense_layer_keeps_its_class():
    assert type(bind_packed(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))) is nnx.Linear


def test_a_subclass_keeps_its_own_behaviour_around_the_packed_product():
    class Doubled(nnx.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    layer = Doubled(64, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    packed = sx.quantize(layer, FORMAT)
    assert isinstance(packed, Doubled)
    np.testing.assert_allclose(jax.jit(lambda m: m(jnp.ones((1, 64))))(packed), [[128, 128]], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "expected"), [(None, jnp.float32), (jnp.bfloat16, jnp.bfloat16)])
def test_packed_layers_give_the_dtype_that_stock_layers_give(dtype, expected):
    linear = nnx.Linear(64, 2, dtype=dtype, rngs=nnx.Rngs(0))
    embed = nnx.Embed(4, 64, dtype=dtype, rngs=nnx.Rngs(0))
    x, ids = jnp.ones((1, 64), jnp.bfloat16), jnp.array([1])
    for linear_, embed_ in ((linear, embed), sx.quantize((linear, embed), FORMAT)):
        assert linear_(x).dtype == embed_(ids).dtype == embed_.attend(x).dtype == expected


def test_layers_of_one_shape_share_a_compiled_function():
    traces = []

    @jax.jit
    def run(layer, x):
        traces.append(None)
        return layer(x)

    for value in (1, 3):
        layer = nnx.Linear(64, 2, kernel_init=nnx.initializers.constant(value), rngs=nnx.Rngs(0))
        np.testing.assert_allclose(run(sx.quantize(layer, FORMAT), jnp.ones((1, 64))), 64 * value, rtol=1e-6)
    assert len(traces) == 1
