"""One suite over every back end, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardax as sx
from shardax.errors import DtypeMismatchError, ShapeMismatchError
from shardax.kernels import Choice, grouped_matmul
from shardax.kernels.matmul import matmul_transposed
from shardax.kernels.trust.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.kernels.xla import blocked, fused
from shardax.quant.formats import FP8, MXFP8, NF4, NVFP4, Integer
from shardax.quant.gguf_formats import IQ4
from shardax.quant.local_weight import local_weight
from shardax.quant.streams import pack

FORMATS = [
    *(
        sx.Affine(bits, size)
        for bits, size in [(2, 64), (3, 64), (4, 64), (4, 96), (5, 32), (6, 64), (8, 32)]
    ),
    *(sx.Int8(), Integer(4, 32, symmetric=False), sx.MXFP4(), MXFP8(), NVFP4(), FP8(128), NF4(), IQ4()),
]
SLOWLY_INTERPRET = pytest.param("interpret", marks=pytest.mark.slow)
FUSED, BLOCKED = Choice("xla", "fused"), Choice("xla", "blocked")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_close(found, exact, dtype=np.float32):
    assert (found.shape, found.dtype) == (exact.shape, dtype)
    assert relative_error(found, exact) < tolerance(dtype)


def temporary_bytes(function, *operands):
    return jax.jit(function).lower(*operands).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_format_on_the_fused_the_blocked_and_the_reference_path(format):
    w, x = random_packed((192, 24), format), normal(3, 192)
    found = jax.jit(lambda x, w: [sx.matmul(x, w, implementation=i) for i in (FUSED, BLOCKED, "reference")])(
        x, w
    )
    for y in found:
        assert_close(y, x @ exact_values(w))


@pytest.mark.parametrize("implementation", ["reference", "xla", SLOWLY_INTERPRET])
@pytest.mark.parametrize(("rows", "outputs"), [(1, 8), (3, 72), (17, 8), (130, 72)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_ragged_edges_are_right_and_repeatable(implementation, rows, outputs, dtype):
    w, x = random_packed((128, outputs), sx.Affine(), dtype), normal(rows, 128, dtype=dtype)
    y = sx.matmul(x, w, implementation=implementation)
    assert_close(y, exact_product(x, exact_values(w)), dtype)
    np.testing.assert_array_equal(y, sx.matmul(x, w, implementation=implementation))


@pytest.mark.parametrize("implementation", ["reference", "xla", "interpret"])
def test_gradient_reaches_the_input_through_order_and_divisor(implementation):
    w = random_packed((64, 24), Integer(4, 32), order=True, divisor=True)
    x, cotangent = normal(2, 1, 64), normal(2, 1, 24)
    y, pull_back = jax.vjp(lambda x: sx.matmul(x, w, implementation=implementation), x)
    assert_close(y, x @ exact_values(w))
    assert_close(pull_back(cotangent)[0], cotangent @ exact_values(w).T)


def test_a_float16_gradient_survives_the_divisor_of_a_published_weight():
    words, scales = random_packed((64, 24), NVFP4()).words, np.full((4, 24), 120, np.uint8)
    w = sx.PackedArray(words, scales, divisor=np.full((1, 24), 2e4, "f"), format=NVFP4(), dtype=jnp.float16)
    cotangent = np.float16(normal(2, 24) / 500)
    (gradient,) = jax.vjp(lambda x: sx.matmul(x, w), np.ones((2, 64), np.float16))[1](cotangent)
    assert relative_error(gradient, exact_product(cotangent, exact_values(w).T)) < tolerance(np.float16)


@pytest.mark.parametrize("format", [NF4(), IQ4()], ids=str)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_table_that_is_read_in_16_bits_keeps_every_level_to_its_last_place(format, rows):
    words = pack(np.tile(np.arange(16, dtype=np.uint8), (64, 1)), 4, 0)
    w = sx.PackedArray(words, np.ones((format.groups(64), 16), np.float32), format=format, dtype=np.float32)
    product = jax.jit(lambda x: fused.fused_product(x, local_weight(jax.device_put(w))))
    for place in range(8):
        y = product(np.eye(rows, 64, place, jnp.bfloat16))
        np.testing.assert_allclose(y, [format.levels] * rows, atol=2**-15 * max(np.abs(format.levels)))


@pytest.mark.parametrize(("threads", "groups", "beyond"), [(2, 9, 1), (2, 64, 0), (12, 64, 6), (1, 9, 0)])
def test_inputs_keep_clear_of_what_uneven_threads_seem_to_write(threads, groups, beyond, monkeypatch):
    monkeypatch.setattr(fused.os, "cpu_count", lambda: threads)
    assert fused._overrun((1, groups, 1)) == beyond / groups


@pytest.mark.parametrize(("dtype", "summed"), [(jnp.float32, 1), (jnp.bfloat16, 1), (jnp.float32, 700 * 128)])
def test_loop_over_blocks_with_a_ragged_last_one_in_both_directions(dtype, summed, monkeypatch):
    monkeypatch.setattr(blocked, "_BLOCK_VALUES", 1)
    monkeypatch.setattr(blocked, "_SUMMED_BLOCK_VALUES", summed)
    w, x, back = (
        random_packed((320, 700), sx.Affine()),
        normal(5, 320, dtype=dtype),
        normal(5, 700, dtype=dtype),
    )
    compiled = jax.jit(lambda x, back, w: (sx.matmul(x, w), sx.matmul(back, w.T))).lower(x, back, w).compile()
    assert "while" in compiled.as_text()
    y, z = compiled(x, back, w)
    assert_close(y, exact_product(x, exact_values(w)), dtype)
    assert_close(z, exact_product(back, exact_values(w).T), dtype)


@pytest.mark.parametrize("format", [sx.Affine(), sx.Int8()], ids=str)
def test_one_compiled_function_runs_with_the_weight_it_is_given(format):
    def weight(*values):
        zero = 0 if format.has_offsets else 128
        words = pack(np.full((64, 2), values) + zero, format.bits, 0)
        scales = np.ones((1, 2), jnp.bfloat16)
        return sx.PackedArray(
            words, scales, 0 * scales if zero == 0 else None, format=format, dtype=jnp.bfloat16
        )

    x = jnp.ones((2, 64), jnp.bfloat16)
    compiled = jax.jit(sx.matmul).lower(x, weight(1, 2)).compile()
    assert compiled(x, weight(1, 2)).tolist() == [[64, 128], [64, 128]]
    assert compiled(x, weight(3, 4)).tolist() == [[192, 256], [192, 256]]


def test_stacked_weights_pass_through_scan_vmap_and_remat():
    w, x = random_packed((2, 64, 64), sx.Affine()), normal(1, 64)
    first, second = dense = exact_values(w)
    layer = jax.checkpoint(lambda x, w: (sx.matmul(x, w), None))
    y, pull_back = jax.vjp(lambda x: jax.lax.scan(layer, x, w)[0], x)
    assert_close(y, x @ first @ second)
    assert_close(pull_back(x)[0], x @ second.T @ first.T)
    assert_close(jax.vmap(sx.matmul, (None, 0))(x, w), x @ dense)
    assert_close(jax.vmap(sx.matmul, (0, None))(x, jax.tree.map(lambda part: part[0], w)), x @ first)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_one_row_never_builds_the_dense_weight(format):
    w = jax.eval_shape(lambda: random_packed((768, 256), format))
    assert temporary_bytes(sx.matmul, normal(1, 768, dtype=jnp.bfloat16), w) < 0.6 * w.size


def test_many_rows_and_their_gradient_keep_no_dense_weight():
    w, x = random_packed((1024, 16384), sx.Affine()), normal(8, 1024)
    kept = jax.eval_shape(lambda x, w: jax.vjp(lambda x: sx.matmul(x, w), x)[1], x, w)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept)) <= w.nbytes
    assert temporary_bytes(jax.grad(lambda x, w: jnp.sin(sx.matmul(x, w)).sum()), x, w) < w.size


def test_layers_are_decoded_one_at_a_time():
    layers = [random_packed((256, 256), sx.Affine())] * 12
    assert (
        temporary_bytes(lambda x, ws: functools.reduce(sx.matmul, ws, x), normal(8, 256), layers)
        < 3 * 4 * 256**2
    )


@pytest.mark.parametrize("choice", [FUSED, BLOCKED], ids=["fused", "blocked"])
def test_nan_spreads_to_its_own_row_and_column_only(choice):
    w, x = random_packed((64, 8), FP8()), normal(3, 64, dtype=jnp.bfloat16)
    w.words[5, 2] |= 0x7F00
    x[0, 0] = np.nan
    expected = np.zeros((3, 8), bool)
    expected[0] = expected[:, 2] = True
    np.testing.assert_array_equal(jnp.isnan(sx.matmul(x, w, implementation=choice)), expected)


@pytest.mark.parametrize("shape", [(256,), (1, 1, 256), (5, 256)])
def test_dense_bfloat16_weight_is_never_copied(shape):
    x, w = normal(*shape, dtype=jnp.bfloat16), normal(256, 512, dtype=jnp.bfloat16)
    for product, operand in (sx.matmul, w), (matmul_transposed, w.T):
        assert_close(product(x, operand), exact_product(x, w.astype(np.float64)), jnp.bfloat16)
    # XLA's library has bfloat16 products on some CPUs only, and two plain rows show whether it has here.
    plain = temporary_bytes(functools.partial(jnp.dot, preferred_element_type=jnp.float32), w.T[:2], w)
    for product, operand in (sx.matmul, w), (matmul_transposed, w.T):
        assert temporary_bytes(product, x, operand) < plain + w.size


def test_float64_is_summed_in_float64():
    w, x = random_packed((64, 8), sx.Affine()), normal(2, 64, dtype=np.float64)
    with jax.enable_x64():
        assert relative_error(sx.matmul(x, w), x @ exact_values(w)) < 1e-14


def test_no_rows_give_an_empty_result():
    assert sx.matmul(np.zeros((2, 0, 64), np.float32), random_packed((64, 8), sx.Affine())).shape == (2, 0, 8)


@pytest.mark.parametrize(
    ("x", "shape", "error", "message"),
    [
        (normal(2, 8), (64, 8), ShapeMismatchError, r"x is \(2, 8\) and w is \(64, 8\).*w\.T"),
        (normal(2, 64), (2, 64, 8), ShapeMismatchError, "grouped_matmul"),
        (np.float32(1), (64, 8), ShapeMismatchError, r"x is \(\)"),
        (np.ones((2, 64), np.int32), (64, 8), DtypeMismatchError, "x is int32"),
    ],
)
def test_operands_that_do_not_fit_are_named(x, shape, error, message):
    with pytest.raises(error, match=message):
        sx.matmul(x, random_packed(shape, sx.Affine()))


@pytest.mark.parametrize("implementation", ["reference", "xla", SLOWLY_INTERPRET])
@pytest.mark.parametrize("rows", [4, 45])
def test_packed_experts_under_any_routing(implementation, rows):
    w = random_packed((5, 64, 8), Integer(4, 32), order=True, divisor=True)
    x, cotangent, dense = (
        normal(rows, 64, dtype=jnp.bfloat16),
        normal(rows, 8, dtype=jnp.bfloat16),
        exact_values(w),
    )

    @jax.jit
    def both(sizes):
        y, pull_back = jax.vjp(lambda x: grouped_matmul(x, w, sizes, implementation=implementation), x)
        return y, *pull_back(cotangent)

    @settings(max_examples=8 if implementation == "interpret" else 40)
    @given(st.lists(st.integers(0, rows), min_size=5, max_size=5))
    def check(stops):
        sizes = np.diff(sorted(stops), prepend=0)
        y, gradient = both(sizes)
        assert_close(y, exact_product(x, dense, sizes), jnp.bfloat16)
        assert_close(gradient, exact_product(cotangent, dense.mT, sizes), jnp.bfloat16)

    check()


def test_large_experts_give_the_product_in_tiles_of_every_height():
    w, x = random_packed((8, 512, 512), sx.Affine()), normal(80, 512)
    dense, product = exact_values(w), jax.jit(grouped_matmul)
    assert str(product.trace(x, w, np.ones(8, int)).jaxpr).count("while[") == 4
    on_each_edge = [4, 5, 8, 9, 16, 0, 1, 33]
    random = np.random.default_rng(0)
    skewed = [random.multinomial(80, random.dirichlet(np.full(8, 0.5))) for _ in range(10)]
    for sizes in map(np.array, [on_each_edge, [0] * 8, [0] * 7 + [80], *skewed]):
        assert_close(product(x, w, sizes), exact_product(x, dense, sizes))


@pytest.mark.slow
@pytest.mark.parametrize("format", [*FORMATS, None], ids=str)
def test_every_format_on_the_fused_path_for_experts(format):
    w = normal(12, 196, 24) if format is None else random_packed((12, 192, 24), format)
    x, sizes = normal(19, w.shape[1]), np.array([0, 5, 1, 0, 0, 9, 1, 1, 0, 0, 0, 1])
    assert sx.kernels.explain(x, w).kernel == "fused"
    dense = w.astype(np.float64) if format is None else exact_values(w)
    assert_close(grouped_matmul(x, w, sizes), exact_product(x, dense, sizes))


@pytest.mark.parametrize("native", [False, True])
def test_blocks_are_right_whether_or_not_the_cpu_multiplies_bfloat16(native, monkeypatch):
    monkeypatch.setattr(blocked, "cpu_multiplies_bfloat16", lambda: native)
    w, x = random_packed((128, 40), sx.Affine()), normal(9, 128, dtype=jnp.bfloat16)
    y = blocked.blocked_product(jnp.asarray(x), local_weight(jax.device_put(w)))
    assert_close(y.astype(x.dtype), exact_product(x, exact_values(w)), x.dtype)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize("sizes", [[0, 1, 0, 0], [30, 0, 2, 9]])
def test_dense_experts_and_both_gradients_match_ragged_dot(implementation, sizes):
    x, w, sizes = normal(sum(sizes) + 2, 16), normal(4, 16, 8), np.array(sizes)

    def results(product):
        loss = jax.value_and_grad(lambda x, w: jnp.sin(product(x, w, sizes)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(loss)(x, w))

    ours = results(functools.partial(grouped_matmul, implementation=implementation))
    for found, expected in zip(ours, results(jax.lax.ragged_dot), strict=True):
        assert_close(found, np.asarray(expected))


@pytest.mark.parametrize("packed", [False, True])
def test_experts_that_nobody_chose_are_neither_multiplied_nor_copied(packed):
    w = random_packed((64, 128, 128), sx.Affine()) if packed else np.ones((64, 128, 128), jnp.bfloat16)
    (w.scales if packed else w)[2:] = np.nan
    x, sizes = normal(2, 128, dtype=jnp.bfloat16), np.array([1, 1] + [0] * 62)
    compiled = jax.jit(grouped_matmul).lower(x, w, sizes).compile()
    assert np.isfinite(compiled(x, w, sizes)).all()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 8


@pytest.mark.parametrize("sizes", [[1, 1], [1.0, 1.0, 1.0], [3, 3, 3], [-1, 2, 0]])
def test_impossible_group_sizes_are_refused(sizes):
    with pytest.raises(ShapeMismatchError, match="group_sizes"):
        grouped_matmul(normal(4, 8), normal(3, 8, 2), sizes)
