"""The attention that this device is given for training, against all scores at once in float32."""

import functools

import jax
import jax.numpy as jnp
import pytest

from shardax.kernels.attention.backends import attend, choose_attention
from shardax.kernels.trust.samples import relative_error, tolerance
from tests.kernels.test_attention_kernels import operands, plain

KERNELS = {"cpu": "blockwise", "gpu": "cudnn", "tpu": "splash"}


@pytest.mark.parametrize(
    ("window", "packed", "continued"),
    [(None, False, False), (None, True, True), (200, False, True), (1500, True, False)],
)
def test_attention_and_its_gradients(platform, window, packed, continued):
    *arrays, segments = operands(300 if platform == "cpu" else 3500, packed, 128, 128)
    query, key, value = (jnp.asarray(array, jnp.bfloat16) for array in arrays)
    offset = 100 if continued else 0
    query = query[:, offset : -offset or None]
    sinks = jnp.arange(4.0) if continued else None
    assert choose_attention(query, key, value, packed, window, None).kernel == KERNELS[platform]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def results(kernel, dtype, arrays, segments, traced):
        options = {"scale": 128**-0.5, "window": window, "sinks": sinks, "offset": traced if continued else 0}
        run = functools.partial(kernel, segments=segments, **options)
        output, pull_back = jax.vjp(run, *(array.astype(dtype) for array in arrays))
        return output, *pull_back(arrays[0].astype(dtype))

    found = results(attend, jnp.bfloat16, (query, key, value), segments, offset)
    with jax.default_matmul_precision("highest"):
        exact = results(plain, jnp.float32, (query, key, value), segments, offset)
    assert max(map(relative_error, found, jax.device_get(exact))) <= tolerance(jnp.bfloat16)
