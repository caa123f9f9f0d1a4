import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import QuantizationError
from tests.calibration.small import correlated


def layer(format):
    return sx.quantize(nnx.Linear(64, 8, use_bias=False, rngs=nnx.Rngs(0)), format)


@pytest.mark.parametrize("format", [sx.IQ4(), sx.Affine(3, 32)], ids=str)
def test_training_the_scales_brings_a_packed_layer_nearer_and_keeps_its_form(format):
    x = correlated(64, 64)
    wanted = nnx.Linear(64, 8, use_bias=False, rngs=nnx.Rngs(0))(x)
    packed = layer(format)

    def loss(changes, model):
        return jnp.square(sx.nn.with_scales(model, changes)(x) - wanted).mean()

    changes = sx.nn.scale_changes(packed)
    tx = optax.adam(3e-3)
    state = tx.init(changes)

    @jax.jit
    def step(changes, state):
        value, grads = jax.value_and_grad(loss)(changes, packed)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(changes, updates), state, value

    first = step(changes, state)[2]
    np.testing.assert_allclose(first, jnp.square(packed(x) - wanted).mean(), rtol=1e-5)
    for _ in range(40):
        changes, state, _ = step(changes, state)
    merged = sx.nn.merge_scales(packed, changes)
    assert jnp.square(merged(x) - wanted).mean() < 0.8 * first
    before, after = (model.kernel.get_value() for model in (packed, merged))
    assert after.words is before.words
    assert after.scales.dtype == before.scales.dtype


def test_what_has_no_float_scales_or_is_another_models_is_refused():
    with pytest.raises(QuantizationError, match="no packed weight with float scales"):
        sx.nn.scale_changes(layer(sx.MXFP4()))
    with pytest.raises(QuantizationError, match="are for kernel"):
        sx.nn.with_scales({"other": layer(sx.IQ4())}, sx.nn.scale_changes(layer(sx.IQ4())))
