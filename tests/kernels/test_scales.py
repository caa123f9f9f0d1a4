"""Scales of every size that a format can store, through each GPU kernel and both XLA paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardax as sx
from shardax.kernels import Choice, mesh_product
from shardax.kernels.problems import Device, Tiles
from shardax.kernels.trust.samples import exact_product, exact_values, random_packed, tolerance
from shardax.quant.formats import FP8, MXFP8, NF4, Integer

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
WAYS = {
    "decode": Choice("interpret", "decode", Tiles(16, 32, 128, 2)),
    "prefill": Choice("interpret", "prefill", Tiles(32, 32, 128, 2)),
    "hopper": Choice("interpret", "hopper", Tiles(16, 64, 128, 2)),
    "fused": Choice("xla", "fused"),
    "blocked": Choice("xla", "blocked"),
    "fused on a GPU": Choice("xla", "fused"),
    "blocked on a GPU": Choice("xla", "blocked"),
}
FORMATS = [
    (sx.Affine(4, 32), BF16),
    (sx.Affine(8, 16), F16),
    (Integer(4, 32, symmetric=False), F16),
    (Integer(4, 16), F32),
    (sx.Int8(), F32),
    (sx.MXFP4(), BF16),
    (MXFP8(), BF16),
    (FP8(32), F32),
    (NF4(32), F32),
]
# The powers of two by which the weights grow, and the inputs with them, so that the product stays finite.
SHIFTS = {
    (BF16, F16): [(19, 0), (-12, 0)],
    (BF16, BF16): [(124, -60), (40, 0), (-105, 60)],
    (F16, F16): [(17, -12), (-12, 8)],
    (F16, BF16): [(21, -14), (-22, 13)],
}


def shifted(w, power):
    """`w` times `2**power`, or as near to that as its scales and offsets can be stored."""
    parts = dict(w.parts())
    for part in parts.values():
        if jnp.issubdtype(part.dtype, jnp.floating):
            power = min(power, int(np.log2(float(jnp.finfo(part.dtype).max) / float(np.abs(part).max()))))
    for name in ("scales", "offsets"):
        part = parts.get(name)
        if part is not None and part.dtype != np.uint8:
            parts[name] = (part.astype(np.float64) * 2.0**power).astype(part.dtype)
        elif name == "scales":
            parts[name] = (part.astype(int) + power).astype(np.uint8)
    return sx.PackedArray(**parts, format=w.format, dtype=w.dtype)


def cases():
    for turn, way in enumerate(WAYS):
        for index, (format, scale_dtype) in enumerate(FORMATS):
            for dtype in (BF16,) if way == "hopper" else (BF16, F16):
                marks = [] if index == turn else [pytest.mark.slow, pytest.mark.extended]
                name = f"{way}, {format}, {np.dtype(dtype)}"
                yield pytest.param(way, format, scale_dtype, dtype, marks=marks, id=name)


@pytest.mark.parametrize(("way", "format", "scale_dtype", "dtype"), list(cases()))
def test_the_largest_and_the_smallest_scales_give_the_product(monkeypatch, way, format, scale_dtype, dtype):
    if way.endswith("GPU"):
        monkeypatch.setattr(mesh_product, "device_of", lambda *_: Device("gpu", 90))
    product = jax.jit(lambda x, w: sx.matmul(x, w, implementation=WAYS[way]))
    for power, input_power in SHIFTS[dtype, F16 if scale_dtype == F16 else BF16]:
        w = shifted(random_packed((64, 16), format, scale_dtype), power)
        x = (np.random.default_rng(0).standard_normal((9, 64)) * 2.0**input_power).astype(dtype)
        exact = exact_product(x, exact_values(w))
        largest = np.abs(exact).max()
        assert jnp.finfo(dtype).tiny * 16 < largest < jnp.finfo(dtype).max
        found = np.asarray(product(x, w), np.float64)
        np.testing.assert_allclose(found, exact, atol=tolerance(dtype) * largest, err_msg=f"2**{power}")
