import dataclasses
import os
import subprocess

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import QuantizationError
from shardax.kernels.trust.samples import exact_values
from shardax.quant.formats import Format, Integer
from shardax.quant.gguf_formats import Q2K
from shardax.quant.quantizer import abstract_packed, quantize_array
from shardax.quant.streams import pack, unpack
from tests.meshes import mesh_of

FORMATS = [sx.Affine(), sx.Affine(3, 32), sx.Affine(8, 128), sx.Int8(), Integer(4, 32, False), sx.MXFP4()]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def assert_same_parts(found, expected):
    assert found.parts().keys() == expected.parts().keys()
    for name, part in expected.parts().items():
        np.testing.assert_array_equal(np.asarray(found.parts()[name]), part, strict=True)


@settings(max_examples=40)
@given(st.sampled_from(FORMATS), st.integers(1, 5), st.integers(1, 9), st.integers(-8, 8), st.booleans())
def test_each_value_is_within_a_step_of_its_source(format, blocks, outputs, exponent, fortran):
    kernel = (normal(2, 128 * blocks, outputs) * 4.0**exponent).copy("F" if fortran else "C")
    before, w = kernel.copy(), quantize_array(kernel, format)
    np.testing.assert_array_equal(kernel, before)
    assert all(isinstance(part, np.ndarray) for part in w.parts().values())
    steps = 2.0 ** (w.scales - 127.0) if format == sx.MXFP4() else np.abs(w.scales)
    errors = np.abs(exact_values(w) - kernel).reshape(2, w.scales.shape[1], -1, outputs).max(2)
    assert (errors <= steps * (0.501 if isinstance(format, Integer) else 1.001)).all()


@dataclasses.dataclass(frozen=True)
class Uneven(Format):
    """Levels in no order, with an offset."""

    bits = 2
    group_size = 16
    levels = (0.5, -2.0, 1.0, -0.25)
    has_offsets = True


LISTED = [sx.IQ4(), sx.NF4(), sx.FP8(), sx.FP8(32), sx.NVFP4(), sx.MXFP8(), sx.Int4(32), Uneven()]


@pytest.mark.parametrize("format", LISTED, ids=str)
@pytest.mark.parametrize("size", [1e-2, 300])
def test_any_format_that_lists_its_levels_gets_the_nearest_of_them(format, size):
    kernel = normal(128, 3) * np.float32(size)
    w = quantize_array(kernel, format)
    choices = []
    for code in np.flatnonzero(np.isfinite(format.levels)):
        words = pack(np.full(kernel.shape, code), format.bits, 0)
        choices.append(exact_values(w.with_parts(w.parts() | {"words": words}, None)))
    errors = np.abs(exact_values(w) - kernel)
    np.testing.assert_allclose(errors, np.abs(np.array(choices) - kernel).min(0), atol=1e-6 * size)
    assert np.sqrt(np.mean(errors**2)) < {2: 0.6, 4: 0.11, 8: 0.03}[format.bits] * size


def test_fp8_is_a_cast_under_the_scale_of_the_largest_value():
    kernel = normal(64, 5)
    w = quantize_array(kernel, sx.FP8())
    np.testing.assert_array_equal(w.scales[0], np.abs(kernel).max(0) / 448)
    cast = (kernel / w.scales).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(unpack(w.words, 8, 0), cast.view(np.uint8))


def test_a_divisor_spans_its_column_however_that_is_read_or_split():
    kernel = normal(512, 4)
    whole = quantize_array(kernel, sx.NVFP4())
    mesh = mesh_of(tp=2)
    split = jax.device_put(kernel, NamedSharding(mesh, P("tp")))
    assert_same_parts(quantize_array(split, sx.NVFP4()), whole)
    plan = sx.plan({"kernel": kernel}, {"kernel": kernel}, mesh=mesh, layouts=P("tp"), quantize=sx.NVFP4())
    assert_same_parts(plan.load()["kernel"], whole)


@pytest.mark.parametrize("format", [sx.Affine(), sx.MXFP4(), sx.IQ4()], ids=str)
def test_pieces_of_whole_groups_give_the_bits_of_the_whole(format):
    kernel = normal(576, 700).astype(ml_dtypes.bfloat16)
    whole, corner = quantize_array(kernel, format), quantize_array(kernel[192:, 500:], format)
    assert_same_parts(corner, jax.tree.map(lambda part: part[len(part) // 3 :, 500:], whole))


@pytest.mark.parametrize("format", FORMATS + LISTED, ids=str)
def test_zeros_stay_zeros(format):
    assert not exact_values(quantize_array(np.zeros((128, 2), np.float16), format)).any()


def test_mxfp4_ties_go_to_the_even_code():
    column = np.zeros((32, 1), np.float32)
    column[:9, 0] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.1]
    w = quantize_array(column, sx.MXFP4())
    assert w.scales.item() == 127
    assert unpack(w.words, 4, 0)[:9, 0].tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 8]


@pytest.mark.parametrize("format", [sx.Affine(), sx.Int8(), sx.NVFP4()], ids=str)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
def test_value_that_is_not_finite_names_the_parameter(format, value, word):
    kernel = normal(512, 3)
    kernel[300, 1] = value
    with pytest.raises(QuantizationError, match=rf"layers\.3\.up holds .*{word}"):
        quantize_array(kernel, format, name="layers.3.up")


def test_range_that_overflows_the_scales_is_refused():
    with pytest.raises(QuantizationError, match="overflows"):
        quantize_array(np.tile(np.float32([[3e38], [-3e38]]), (32, 1)), sx.Affine())


@pytest.mark.parametrize(
    ("shape", "dtype", "format", "message"),
    [
        ((100, 4), np.float32, sx.Affine(), "100 inputs.*multiple of 64"),
        ((6, 4), np.float32, sx.Int8(), "multiple of 4"),
        ((64,), np.float32, sx.Affine(), "float kernel"),
        ((64, 4), np.int32, sx.Affine(), "float kernel"),
        ((64, 4), np.float32, Q2K(), "scales are compressed. Choose Affine"),
        ((64, 4), np.float32, sx.Affine, "cannot be quantized"),
    ],
)
def test_what_cannot_be_quantized_is_refused_from_its_shape(shape, dtype, format, message):
    with pytest.raises(QuantizationError, match=f"head .*{message}"):
        abstract_packed(shape, dtype, format, name="head")


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("format", [sx.Affine(4, 64), sx.Affine(4, 128), sx.Int8()], ids=str)
def test_split_kernel_gives_the_same_bits_split_alike(explicit, format):
    kernel, sharding = normal(384, 8), NamedSharding(mesh_of(explicit, a=2, b=2, c=2), P("a", "b"))
    w = quantize_array(jax.device_put(kernel, sharding), format)
    assert_same_parts(w, quantize_array(kernel, format))
    assert w.sharding == w.words.sharding == sharding


def test_traced_and_abstract_kernels_agree_with_numpy():
    kernel = normal(2, 64, 4)
    expected = quantize_array(kernel, sx.Affine())
    assert_same_parts(jax.jit(jax.vmap(lambda k: quantize_array(k, sx.Affine())))(kernel), expected)
    assert_same_parts(quantize_array(jnp.asarray(kernel), sx.Affine()), expected)
    abstract = quantize_array(jax.ShapeDtypeStruct(kernel.shape, kernel.dtype), sx.Affine())
    assert abstract.parts() == jax.eval_shape(lambda: expected).parts()


MLX = """
import sys, mlx.core as mx, numpy as np
source, found = mx.array(np.load(sys.argv[1] + "/source.npy")), {}
for dtype in "float32", "float16", "bfloat16":
    w = source.astype(getattr(mx, dtype))
    cases = {f"{b} {size}": mx.quantize(w, size, b) for b in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128)}
    for name, parts in (cases | {"mxfp4": mx.quantize(w, mode="mxfp4")}).items():
        found |= {f"{dtype} {name}/{i}": np.array(part.view(mx.uint8)) for i, part in enumerate(parts)}
np.savez(sys.argv[1] + "/mlx.npz", **found)
"""


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.skipif("SHARDAX_PEERS_PYTHON" not in os.environ, reason="needs SHARDAX_PEERS_PYTHON, with MLX")
def test_affine_and_mxfp4_give_the_bits_of_mlx(tmp_path):
    source = normal(256, 256) * np.float32(2) ** np.linspace(-22, 8, 256, dtype=np.float32)[:, None]
    source[:6] = [[0], [1], [-3], [6], [1.5], [1e-9]]
    source[100:110] = np.abs(source[100:110]) + 1
    source[110:130] = np.round(normal(20, 256) * 8) / 4  # ties
    source[130:140, ::32] = np.nextafter(
        np.float32(6) * 4 ** np.arange(10, dtype=np.float32)[:, None] / 64, 1e9
    )
    np.save(tmp_path / "source.npy", source)
    subprocess.run([os.environ["SHARDAX_PEERS_PYTHON"], "-c", MLX, tmp_path], check=True, timeout=120)
    with np.load(tmp_path / "mlx.npz") as theirs:
        assert len(theirs) == 3 * (18 * 3 + 2)
        for key, expected in theirs.items():
            case, index = key.split("/")
            dtype, *settings = case.split()
            format = sx.MXFP4() if settings == ["mxfp4"] else sx.Affine(*map(int, settings))
            part = list(quantize_array(source.astype(dtype).T, format).parts().values())[int(index)]
            np.testing.assert_array_equal(np.ascontiguousarray(part.T).view(np.uint8), expected, err_msg=key)
