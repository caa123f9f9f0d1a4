import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import ShapeMismatchError
from shardax.kernels.trust.samples import exact_values, random_packed
from shardax.quant.dense_values import take_rows
from shardax.quant.formats import FP8, MXFP8, NF4, NVFP4, Integer
from shardax.quant.streams import pack
from tests.meshes import mesh_of

FORMATS = [
    *(sx.Affine(bits, 32) for bits in (2, 3, 4, 5, 6, 8)),
    *(sx.Int8(), Integer(4, 32, symmetric=False), sx.MXFP4(), MXFP8(), NVFP4(), FP8(), FP8(128), NF4()),
]


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_values_are_the_exact_ones_rounded_once(format):
    w = random_packed((2, 192, 5), format)
    np.testing.assert_array_equal(sx.dequantize(w, np.float32), exact_values(w).astype(np.float32))


@pytest.mark.parametrize("format", [sx.MXFP4(), MXFP8(), NVFP4()], ids=str)
def test_every_code_meets_every_scale_byte(format):
    codes = np.repeat(np.arange(256, dtype=np.uint8)[:, None] % (1 << format.bits - 1) * 2, 256, 1)
    codes[128:] += 1
    scales = np.repeat(np.arange(256, dtype=np.uint8)[None], format.groups(256), 0)
    w = sx.PackedArray(pack(codes, format.bits, 0), scales, format=format, dtype=np.float32)
    with np.errstate(over="ignore"):
        exact = exact_values(w).astype(np.float32)
    normal = np.s_[:, 0 if format == NVFP4() else 10 :]  # XLA flushes float32 subnormals to zero
    assert np.isnan(exact).any()
    np.testing.assert_array_equal(np.asarray(sx.dequantize(w))[normal], exact[normal])


def test_order_divisor_and_transposition_are_applied_in_the_compute_dtype():
    w = random_packed((2, 64, 3), Integer(4, 32), order=True, divisor=True).T
    assert sx.dequantize(w).dtype == jnp.bfloat16
    np.testing.assert_allclose(sx.dequantize(w, np.float32), exact_values(w), rtol=1e-6)


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("order", [False, True])
def test_weight_cut_inside_a_group_keeps_its_values_and_its_split(explicit, order):
    w = random_packed((384, 6), Integer(4, 128), order=order).T.astype(np.float32)
    split = sx.shard({"w": w}, P("a", "b"), mesh=mesh_of(explicit, a=2, b=4))["w"]
    exact, ids = exact_values(w), np.array([[5, 0], [-1, 2]])
    dense, rows = jax.jit(lambda w: (sx.dequantize(w), take_rows(w, ids)))(split)
    np.testing.assert_array_equal(dense, exact)
    np.testing.assert_array_equal(rows, exact[ids])
    assert dense.sharding.spec == (P("a") if order and not explicit else P("a", "b"))


def test_taking_rows_builds_no_table_and_marks_ids_out_of_range():
    w = random_packed((64, 4096), sx.Affine()).T.astype(np.float32)
    compiled = jax.jit(take_rows).lower(w, np.array([7, 4096, -4097])).compile()
    rows = compiled(w, np.array([7, 4096, -4097]))
    np.testing.assert_array_equal(rows[0], exact_values(w)[7])
    assert np.isnan(rows[1:]).all()
    assert compiled.memory_analysis().temp_size_in_bytes < w.size


def test_embedding_grouped_along_its_vocabulary_is_refused():
    with pytest.raises(ShapeMismatchError, match="grouped along hidden"):
        take_rows(random_packed((64, 8), sx.Affine()), np.array([0]))
