"""Each form of attention against all scores at once. The fused ones are emulated or lowered, and not run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shardax.errors import BackendError, ShardaxWarning
from shardax.kernels.attention import backends, cudnn
from shardax.kernels.attention.backends import attend, choose_attention, on_each_device
from shardax.kernels.attention.blockwise import blockwise_attention
from shardax.kernels.attention.cudnn import cudnn_attention
from shardax.kernels.attention.splash import splash_attention
from shardax.kernels.problems import Device
from shardax.parallel.recompute import POLICIES
from tests.meshes import mesh_of

slow = pytest.mark.slow


def operands(time, packed, dim=8, value_dim=8, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (4, dim), (2, dim), (2, value_dim)
    arrays = [rng.normal(size=(2, time, *shape)).astype(np.float32) for shape in shapes]
    return *arrays, (rng.random((2, time)) < 4 / time).cumsum(1, dtype=np.int32) if packed else None


def plain(query, key, value, segments, *, scale, window):
    distance = np.subtract.outer(*[np.arange(query.shape[1])] * 2)
    seen = ((distance >= 0) & (distance < (window or np.inf)))[None]
    seen = seen if segments is None else seen & (segments[:, :, None] == segments[:, None])
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key.repeat(2, axis=2))
    weights = jax.nn.softmax(jnp.where(seen[:, None], scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value.repeat(2, axis=2))


@functools.cache
def with_gradients(kernel, window):
    def results(query, key, value, segments):
        run = lambda *arrays: kernel(*arrays, segments, scale=0.3, window=window)  # noqa: E731
        output, pull_back = jax.vjp(run, query, key, value)
        return output, *pull_back(jnp.cos(output))

    return jax.jit(results)


def assert_plain(kernel, window, arrays):
    for ours, theirs in zip(*(with_gradients(k, window)(*arrays) for k in (kernel, plain)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


BLOCKS_OF_8 = functools.partial(blockwise_attention, block=8)


@pytest.mark.parametrize(
    ("time", "window", "packed"),
    [
        (37, 10, True),
        *(
            pytest.param(*case, marks=slow)
            for case in [(37, None, False), (37, 9, False), (17, 2, True), (5, 2, True)]
        ),
    ],
)
def test_blocks_equal_all_scores_at_once(time, window, packed):
    for seed in range(10):
        assert_plain(BLOCKS_OF_8, window, operands(time, packed, value_dim=6, seed=seed))


@slow
def test_blocks_have_forward_and_second_derivatives():
    query, *others = operands(19, True)

    def curvature(kernel):
        gradient = jax.grad(lambda query: jnp.sin(kernel(query, *others, scale=0.3, window=None)).sum())
        return jax.jit(lambda query: jax.jvp(gradient, (query,), (query,))[1])(query)

    np.testing.assert_allclose(curvature(BLOCKS_OF_8), curvature(plain), atol=2e-5)


@pytest.mark.parametrize(("window", "pairs"), [(None, 36), (9, 15), (10, 21)])
def test_the_loop_leaves_out_the_blocks_that_no_query_sees(window, pairs):
    program = jax.make_jaxpr(functools.partial(BLOCKS_OF_8, scale=1.0, window=window))(*operands(64, False))
    assert f"length={pairs}" in str(program)


@slow
def test_blocks_of_other_segments_are_not_multiplied():
    query, key, value, _ = operands(16, False)
    value[:, :8] = np.nan  # which a weight of zero would not hide
    segments = np.tile(np.arange(16, dtype=np.int32) // 8, (2, 1))
    assert np.isfinite(BLOCKS_OF_8(query, key, value, segments, scale=1.0, window=None)[:, 8:]).all()


@slow
@pytest.mark.parametrize("policy", [None, "none"])
def test_memory_is_linear_in_length_under_any_policy(policy):
    function = attend if policy is None else jax.checkpoint(attend, policy=POLICIES[policy])
    step = jax.jit(jax.grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), (0, 1, 2)))
    short, long = (
        step.lower(*operands(time, True)).compile().memory_analysis().temp_size_in_bytes
        for time in (2048, 8192)
    )
    assert short < long < 4 * short


@slow
@pytest.mark.parametrize(("window", "packed"), [(None, True), (130, True), (130, False)])
def test_the_calls_made_for_cudnn_give_the_same_in_xla(window, packed):
    assert_plain(
        functools.partial(cudnn_attention, implementation="xla", chunk=128), window, operands(400, packed)
    )


@slow
@pytest.mark.parametrize(("window", "packed"), [(None, True), (70, False)])
def test_splash_attention_in_the_interpreter(window, packed):
    assert_plain(functools.partial(splash_attention, interpret=True), window, operands(150, packed, 64, 64))


@slow
def test_a_tpu_gets_splash_attention_on_each_devices_rows_and_heads(monkeypatch):
    monkeypatch.setattr(backends, "device_of", lambda *_: Device("tpu"))
    step = jax.jit(jax.grad(lambda *arrays: attend(*arrays, window=700).sum(), (0, 1, 2)))
    with jax.set_mesh(mesh_of(data=2, tp=2)):
        text = step.trace(*operands(1100, True, 128, 128)).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == 3 and "1x2x1536x128" in text


@slow
def test_a_kernel_that_is_mapped_over_the_mesh_gives_the_same():
    def mapped(*arrays, **options):
        return on_each_device(functools.partial(BLOCKS_OF_8, **options), *arrays)

    with jax.set_mesh(mesh_of(data=2, tp=2, other=2)):
        assert_plain(mapped, None, operands(11, True))


@pytest.mark.parametrize(
    ("platform", "dtype", "dim", "told"),
    [
        ("cpu", jnp.bfloat16, 128, "xla (blockwise): this is a CPU"),
        ("gpu", jnp.float32, 128, "xla (blockwise): cuDNN takes bfloat16 and float16, not float32"),
        ("gpu", jnp.bfloat16, 128, "xla (blockwise): cuDNN compiles only for a GPU that is present"),
        ("tpu", jnp.bfloat16, 128, "pallas (splash): this is a TPU"),
        ("tpu", jnp.bfloat16, 80, "xla (blockwise): splash attention takes heads of a multiple of 64"),
    ],
)
def test_the_choice_says_why(monkeypatch, platform, dtype, dim, told):
    monkeypatch.setattr(backends, "device_of", lambda *_: Device(platform))
    heads = jax.ShapeDtypeStruct((1, 9, 2, dim), dtype)
    assert str(choose_attention(heads, heads, heads, False, None, None)).startswith(told)


def test_a_gpu_that_cudnn_refuses_gives_its_words():
    refusal = cudnn._refusal(jax.devices()[0], jnp.bfloat16, (2, 2), 64, False, None)
    assert refusal.startswith("cuDNN refuses it (")


def test_a_gpu_that_takes_the_slower_form_warns_once(monkeypatch):
    monkeypatch.setattr(backends, "device_of", lambda *_: Device("gpu", 90))
    monkeypatch.setattr(backends, "_announced", set())
    with pytest.warns(ShardaxWarning, match="not float32"):
        jax.eval_shape(lambda *arrays: attend(*arrays), *operands(1100, False))
    jax.eval_shape(lambda *arrays: attend(*arrays), *operands(1100, False))


@pytest.mark.parametrize(("kernel", "message"), [("cudnn", "cannot run: this is a CPU"), ("flash", "one of")])
def test_a_kernel_that_cannot_run_is_refused(kernel, message):
    with pytest.raises(BackendError, match=message):
        attend(*operands(4, False), kernel=kernel)
