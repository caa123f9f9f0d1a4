"""The GPU kernels without a GPU: emulated, and lowered for CUDA."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.kernels import Choice, grouped_matmul, mesh_product
from shardax.kernels.joint_matmul import matmul_together
from shardax.kernels.problems import Device, Tiles
from shardax.kernels.trust.cases import compare
from shardax.kernels.trust.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.kernels.tuning.checks import ALL_CASES, PRODUCT_CASES
from shardax.quant.formats import FP8, MXFP8, NF4, NVFP4, Format, Integer
from shardax.quant.streams import pack
from tests.meshes import mesh_of

needs_pallas = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need jax 0.11.2")
SMALLEST = {"decode": Tiles(8, 32, 128, 2), "prefill": Tiles(32, 32, 128, 2), "hopper": Tiles(16, 64, 128, 2)}
KERNELS_AND_DTYPES = [(kernel, jnp.bfloat16) for kernel in SMALLEST] + [
    ("decode", jnp.float16),
    ("prefill", jnp.float16),
]


@dataclasses.dataclass(frozen=True)
class Uneven(Format):
    """A table of its own, with offsets, and with scale bytes that no kernel knows."""

    bits, group_size, has_offsets = 4, 32, True
    levels = tuple(code**3 / 100 for code in range(-8, 8))
    scale_levels = tuple(byte / 1000 for byte in range(256))


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(mesh_product, "device_of", lambda *_: Device("gpu", 90, 132))


@pytest.mark.slow
@pytest.mark.parametrize("case", PRODUCT_CASES, ids=str)
def test_kernel_matches_float64_without_a_race(case):
    x, (w,), sizes = case.operands()
    result = compare(case, [exact_product(x, exact_values(w), sizes)], interpret=True)
    assert result.status == "ok", result.detail


def test_check_runs_xlas_kernels_on_a_cpu_and_skips_the_others():
    for case, result in zip(ALL_CASES, sx.kernels.check(), strict=True):
        assert result.status == ("ok" if str(case).startswith(("fused", "blocked")) else "skipped"), result


@pytest.mark.slow
@pytest.mark.extended
def test_every_emulated_kernel_passes_its_check_against_xla():
    for case, result in zip(ALL_CASES, sx.kernels.check(interpret=True), strict=True):
        assert result.status == ("skipped" if str(case).startswith(("cuDNN", "dense")) else "ok"), result


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS_AND_DTYPES)
@pytest.mark.parametrize("format", [sx.MXFP4(), NVFP4(), MXFP8(), sx.Int8()], ids=str)
def test_every_code_and_scale_byte_is_exact_and_nan_stays_in_its_column(kernel, dtype, format):
    codes = np.zeros((32, 256), np.uint8)
    codes[np.arange(256) % 8, np.arange(256)] = np.arange(256) % (1 << format.bits)
    if format == NVFP4():
        scales = np.tile(np.arange(256, dtype=np.uint8)[::-1], (2, 1))
    else:
        scales = (np.arange(256) % 3 + 127).astype(np.uint8 if format.scales_are_bytes else dtype)[None]
        scales[0, 1] = 255 if format.scales_are_bytes else np.nan
    w = sx.PackedArray(pack(codes, format.bits, 0), scales, format=format, dtype=dtype)
    if format == sx.Int8():
        w.scales /= 256
    x = np.eye(8, 32, dtype=dtype)
    y = sx.matmul(x, w, implementation=Choice("interpret", kernel, SMALLEST[kernel]))
    exact = exact_product(x, exact_values(w)).astype(dtype).astype(np.float32)
    assert 0 < np.isnan(exact[0]).sum() <= 3
    np.testing.assert_array_equal(np.asarray(y, np.float32), exact)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_users_table_with_offsets_gets_the_kernels(dtype):
    w, x = random_packed((96, 8), Uneven()), np.linspace(-1, 2, 192).reshape(2, 96).astype(dtype)
    y = sx.matmul(x, w, implementation="interpret")
    assert relative_error(y, exact_product(x, exact_values(w))) < tolerance(dtype)


@pytest.mark.parametrize("grouped", [False, True])
def test_several_weights_share_a_launch_and_a_gradient(monkeypatch, grouped):
    choose = mesh_product.choose
    monkeypatch.setattr(mesh_product, "choose", lambda problem, _, announce: choose(problem, "interpret"))
    weights = [random_packed((*[3] * grouped, 64, n), NVFP4(), divisor=True, seed=n) for n in (40, 7, 16)]
    x, sizes = (
        np.linspace(-1, 2, 192).reshape(3, 64).astype(jnp.bfloat16),
        np.array([2, 0, 1]) if grouped else None,
    )

    def both(x):
        ys, pull_back = jax.vjp(lambda x: matmul_together(x, weights, sizes), x)
        return jnp.concatenate(ys, 1), *pull_back(list(map(jnp.ones_like, ys)))

    assert str(jax.make_jaxpr(both)(x)).count("pure_callback") == 1
    (y, gradient), dense = jax.jit(both)(x), np.concatenate(list(map(exact_values, weights)), -1)
    assert relative_error(y, exact_product(x, dense, sizes)) < tolerance(x.dtype)
    assert relative_error(gradient, exact_product(np.ones(y.shape), dense.mT, sizes)) < tolerance(x.dtype)


@needs_pallas
@pytest.mark.parametrize(("rows", "kernel"), [(1, "decode"), (32, "prefill"), (256, "hopper")])
def test_default_choice_and_its_gradient_lower_for_cuda(h100, rows, kernel):
    x = jax.ShapeDtypeStruct((rows, 8192), jnp.bfloat16)
    w = sx.quantize(jax.ShapeDtypeStruct((8192, 28672), jnp.bfloat16), sx.Affine())
    step = jax.jit(jax.value_and_grad(lambda x, w: sx.matmul(x, w).sum()))
    text = step.trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1 + (kernel == "hopper")
    assert f"packed_{kernel}" in text


@pytest.mark.slow
def test_any_shape_format_and_routing_is_right_in_the_emulator():
    integers = [
        sx.Affine(4, 8),
        sx.Affine(4, 32),
        sx.Affine(8, 96),
        Integer(4, 16, False),
        Integer(8, 128, False),
    ]

    @settings(max_examples=40)
    @example(sx.MXFP4(), 3, 1, 1, jnp.bfloat16, [])
    @example(NF4(), 70, 2, 16, jnp.float16, [1] * 33 + [20, 0, 9])
    @given(
        st.sampled_from([*integers, sx.Int8(), sx.MXFP4(), NVFP4(), FP8(128), NF4()]),
        st.sampled_from([1, 3, 17, 70, 130]),
        st.integers(1, 50),
        st.sampled_from([1, 6, 72, 96, 201]),
        st.sampled_from([jnp.bfloat16, jnp.float16, jnp.float32]),
        st.lists(st.integers(0, 40), max_size=4),
    )
    def check(format, rows, words, outputs, dtype, counts):
        w = random_packed((*[len(counts)] * bool(counts), 8 * words, outputs), format)
        x = np.random.default_rng(0).standard_normal((rows, 8 * words)).astype(dtype)
        sizes = [np.diff(np.minimum(np.cumsum(counts), rows), prepend=0)] if counts else []
        y = (grouped_matmul if counts else sx.matmul)(x, w, *sizes, implementation="interpret")
        assert relative_error(y, exact_product(x, exact_values(w), *sizes)) < tolerance(dtype)

    check()


@needs_pallas
@pytest.mark.parametrize("rows", [1, 16])
def test_kernels_lower_under_vmap_scan_and_remat(h100, rows):
    def model(x, w):
        layer = jax.checkpoint(lambda x, w: (sx.matmul(x, w), None))
        return jax.vmap(sx.matmul, (None, 0))(jax.lax.scan(layer, x, w)[0], w).sum()

    operands = np.ones((rows, 128), jnp.bfloat16), random_packed((2, 128, 128), sx.Int8())
    text = jax.jit(jax.value_and_grad(model)).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") >= 2


@needs_pallas
def test_product_that_runs_on_the_cpu_of_a_gpu_machine_is_right(h100):
    w, x = random_packed((64, 8), sx.Affine()), np.ones((1, 64), np.float32)
    assert relative_error(jax.jit(sx.matmul)(x, w), x @ exact_values(w)) < tolerance(np.float32)


@needs_pallas
@pytest.mark.parametrize("explicit", [False, True])
def test_split_weight_lowers_to_one_local_kernel(h100, explicit):
    w = sx.shard({"w": random_packed((256, 256), sx.Affine())}, P("tp"), mesh=mesh_of(explicit, dp=2, tp=2))[
        "w"
    ]
    step = jax.jit(jax.value_and_grad(lambda x, w: sx.matmul(x, w).sum()))
    text = step.trace(np.ones((32, 256), jnp.bfloat16), w).lower(lowering_platforms=("cuda",)).as_text()
    (launch,) = (line for line in text.splitlines() if "custom_call @mosaic_gpu" in line)
    assert "tensor<1x16x256xui32>" in launch


@pytest.mark.parametrize("rows", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_emulated_kernels_under_shard_map_with_a_cut_inside_a_group(rows):
    w, x = random_packed((384, 16), sx.Affine(4, 128)), np.linspace(-1, 2, rows * 384).astype(jnp.bfloat16)
    split, x = sx.shard({"w": w}, P("tp"), mesh=mesh_of(tp=2))["w"], x.reshape(rows, 384)
    y = sx.matmul(x, split, implementation="interpret")
    assert relative_error(y, exact_product(x, exact_values(w))) < tolerance(x.dtype)


@pytest.mark.parametrize("rows", [5, pytest.param(150, marks=pytest.mark.slow)])
def test_emulated_experts_that_are_split_over_devices(rows):
    w, x = random_packed((4, 32, 16), sx.MXFP4()), np.linspace(-1, 2, rows * 32).astype(jnp.bfloat16)
    split, x = sx.shard({"w": w}, P("ep"), mesh=mesh_of(ep=2))["w"], x.reshape(rows, 32)
    sizes = np.array([1, rows // 2, 0, rows // 3])
    y = grouped_matmul(x, split, sizes, implementation="interpret")
    assert relative_error(y, exact_product(x, exact_values(w), sizes)) < tolerance(x.dtype)
