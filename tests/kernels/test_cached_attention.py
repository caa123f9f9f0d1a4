"""Attention to a cache against NumPy. The GPU kernel is emulated and lowered here, and run by `check`."""

import functools

import jax
import numpy as np
import pytest

from shardax.errors import ShardaxWarning
from shardax.kernels import slower
from shardax.kernels.attention import cached
from shardax.kernels.attention.cached import attend_to_cache
from shardax.kernels.attention.token_kernel import TokenCase
from shardax.kernels.problems import Device
from shardax.kernels.trust.cases import compare
from shardax.kernels.tuning.checks import TOKEN_CASES
from tests.meshes import mesh_of

needs_pallas = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need jax 0.11.2")
needs_bfloat16_slices = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="a CPU widens all of it")


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(cached, "device_of", lambda *_: Device("gpu", 90, 132))
    monkeypatch.setattr(slower, "_announced", set())


def step(case, window=None, **options):
    return jax.jit(
        functools.partial(attend_to_cache, value_dim=case.value_dim, scale=None, window=window, **options)
    )


def in_float64(case, query, cache):
    """The output and the log-sum-exp."""
    outputs, log_sums = [], []
    for heads, (start, size), length in zip(query[:, 0], cache.rings, cache.lengths, strict=True):
        seen = np.asarray(cache.entries[start : start + min(size, length)], np.float64)
        seen = seen.repeat(case.heads // case.kv_heads, axis=1)
        scores = np.einsum("hd,khd->kh", heads.astype(np.float64), seen[..., : case.dim])
        weights = np.exp(scores * case.dim**-0.5)
        outputs.append(np.einsum("kh,khd->hd", weights / weights.sum(0), seen[..., -case.value_dim :]))
        log_sums.append(np.log(weights.sum(0)))
    return [np.stack(rows)[:, None] for rows in (outputs, log_sums)]


def lowered(case, **options):
    traced = step(case, **options).trace(*case.operands(), None)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("case", TOKEN_CASES, ids=str)
def test_kernel_matches_float64_and_reads_no_unused_slot(case):
    result = compare(case, in_float64(case, *case.operands()), interpret=True)
    assert result.status == "ok", result.detail


def test_the_kernel_reads_nothing_for_an_empty_ring_and_takes_64_bit_lengths():
    case = TokenCase(2, 1, 16, 16, 32, ((20, 7), (0, 0)))
    query, cache = case.operands()
    with jax.enable_x64():
        wide = jax.device_put(cache._replace(lengths=cache.lengths.astype(np.int64)))
        output, _ = case.by_kernel(jax.device_put(query), wide, interpret=True)
    first = cache._replace(rings=cache.rings[:1], lengths=cache.lengths[:1])
    np.testing.assert_allclose(
        np.asarray(output[:1], float), in_float64(case, query[:1], first)[0], atol=0.02
    )


def test_xla_matches_float64_over_several_spans_and_ignores_unused_slots():
    case = TokenCase(4, 2, 8, 8, 16, ((300, 290), (70, 200), (40, 1)), "float32")
    operands = case.operands()
    for ours, exact in zip(step(case)(*operands, None), in_float64(case, *operands), strict=True):
        np.testing.assert_allclose(ours, exact, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "used", "window"), [(200, 0, None), (200, 150, None), (6, 4, 6), (6, 17, 6)]
)
def test_a_chunk_sees_the_cache_and_itself_as_far_as_its_window(size, used, window):
    case, rng = TokenCase(2, 1, 8, 8, 16, ((size, used),), "float32"), np.random.default_rng(0)
    query, own = (rng.standard_normal((1, 9, *shape), np.float32) for shape in [(2, 8), (1, 16)])
    _, before = case.operands()
    in_order = before.entries[before.rings[0, 0] + np.arange(max(0, used - size), used) % size]
    entries = np.concatenate([in_order, own[0]])[:, 0]
    for place, ours in enumerate(step(case, window)(query, before, own)[0][0]):
        seen = entries[: len(in_order) + place + 1][-(window or len(entries)) :]
        weights = np.exp(query[0, place] @ seen[:, :8].T / 8**0.5)
        np.testing.assert_allclose(ours, weights @ seen[:, 8:] / weights.sum(1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=needs_bfloat16_slices)])
def test_the_spans_that_a_step_reads_follow_its_tokens_and_not_the_cache(dtype, monkeypatch):
    case, counts, loop = TokenCase(2, 1, 8, 8, 16, ((40_000, 130),), dtype), [], jax.lax.fori_loop

    def counted(first, stop, *rest):
        jax.debug.callback(lambda stop: counts.append(int(stop)), stop)
        return loop(first, stop, *rest)

    monkeypatch.setattr(jax.lax, "fori_loop", counted)
    query, before = case.operands()
    compiled = step(case).lower(query, before, None).compile()
    jax.block_until_ready(compiled(query, before, None))
    assert counts == [2]
    assert 0 < compiled.memory_analysis().temp_size_in_bytes < before.entries.nbytes / 10


@needs_pallas
def test_a_gpu_takes_the_kernel_on_each_device_unless_blockwise_is_asked_for(h100):
    case = TokenCase(4, 2, 64, 64, 128, ((2000, 5),))
    assert lowered(case).count("custom_call @mosaic_gpu") == 2
    assert "stablehlo.while" in (text := lowered(case, kernel="blockwise")) and "mosaic_gpu" not in text
    with jax.set_mesh(mesh_of(dp=2, tp=2)):
        text = lowered(case, head_axes=("tp",))
    first, _ = (line for line in text.splitlines() if "custom_call @mosaic_gpu" in line)
    assert "x1x128xbf16>" in first


@needs_pallas
def test_a_gpu_says_once_why_it_has_no_kernel(h100):
    case = TokenCase(4, 2, 64, 64, 128, ((2000, 5),), "float32")
    with pytest.warns(ShardaxWarning, match="bfloat16 or float16"):
        lowered(case)
    lowered(case)
