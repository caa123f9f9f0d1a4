"""The attention that this device is given for training, against all scores at once in float32."""

import functools

import jax
import jax.numpy as jnp
import pytest

from shardax.kernels.attention.backends import attend, choose_attention
from shardax.kernels.tuning.samples import relative_error, tolerance
from tests.kernels.test_attention_kernels import operands, plain

KERNELS = {"cpu": "blockwise", "gpu": "cudnn", "tpu": "splash"}


@pytest.mark.parametrize(("window", "packed"), [(None, False), (None, True), (200, False), (200, True)])
def test_attention_and_its_gradients(platform, window, packed):
    *arrays, segments = operands(300 if platform == "cpu" else 2500, packed, 128, 128)
    arrays = [jnp.asarray(array, jnp.bfloat16) for array in arrays]
    assert choose_attention(*arrays, packed, window, None).kernel == KERNELS[platform]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def results(kernel, dtype, arrays, segments):
        run = functools.partial(kernel, segments=segments, scale=128**-0.5, window=window)
        output, pull_back = jax.vjp(run, *(array.astype(dtype) for array in arrays))
        return output, *pull_back(arrays[0].astype(dtype))

    found = results(attend, jnp.bfloat16, arrays, segments)
    with jax.default_matmul_precision("highest"):
        exact = results(plain, jnp.float32, arrays, segments)
    assert max(map(relative_error, found, jax.device_get(exact))) <= tolerance(jnp.bfloat16)
