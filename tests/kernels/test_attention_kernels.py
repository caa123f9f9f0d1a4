"""Each form of attention against all scores at once. cuDNN's calls are emulated, and splash attention interpreted."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shardax.errors import BackendError, ShardaxError, ShardaxWarning
from shardax.kernels import slower
from shardax.kernels.attention import backends
from shardax.kernels.attention.backends import attend, choose_attention
from shardax.kernels.attention.blockwise import blockwise_attention
from shardax.kernels.attention.cudnn import Cudnn
from shardax.kernels.attention.flash import flash_attention
from shardax.kernels.attention.pieces import Rows
from shardax.kernels.attention.splash import Splash
from shardax.kernels.attention.visibility import apply_sinks, keys_up_to_queries
from shardax.kernels.problems import Device
from shardax.parallel.recompute import POLICIES
from tests.kernels import emulated_cudnn
from tests.meshes import mesh_of

slow = pytest.mark.slow
extended = pytest.mark.extended
emulated_cudnn.install()


def operands(time, packed, dim=8, value_dim=8, seed=0, rows=2):
    rng = np.random.default_rng(seed)
    shapes = (4, dim), (2, dim), (2, value_dim)
    arrays = [rng.normal(size=(rows, time, *shape)).astype(np.float32) for shape in shapes]
    starts = rng.random((rows, time)) < rng.choice([1, 4, 12], (rows, 1)) / time
    return *arrays, starts.cumsum(1, dtype=np.int32) if packed else None


def plain(query, key, value, segments, *, scale, window, offset=0, sinks=None):
    own = offset + jnp.arange(query.shape[1])
    distance = own[:, None] - jnp.arange(key.shape[1])
    seen = ((distance >= 0) & (distance < (window or np.inf)))[None]
    seen = seen if segments is None else seen & (jnp.asarray(segments)[:, own, None] == segments[:, None])
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", query, key.repeat(2, axis=2))
    scores = jnp.where(seen[:, None], scores, -jnp.inf)
    sink = jnp.broadcast_to(-jnp.inf if sinks is None else sinks[:, None, None], (*scores.shape[:3], 1))
    weights = jax.nn.softmax(jnp.concatenate([scores, sink], -1))[..., :-1]
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value.repeat(2, axis=2))


def blocks_of_8(query, key, value, segments, *, scale, window, offset=0, sinks=None):
    given = keys_up_to_queries(query, key, value, segments, offset=offset, window=window)
    return apply_sinks(*blockwise_attention(given, scale=scale, window=window, block=8), sinks)


def by_flash(kind, platform="cpu"):
    def run(query, key, value, segments, *, scale, window, offset=0, sinks=None):
        given = keys_up_to_queries(query, key, value, segments, offset=offset, window=window)
        return flash_attention(kind(scale, window, 128, platform), given, sinks)

    return run


by_cudnn = by_flash(Cudnn)
by_splash = by_flash(Splash)


@functools.cache
def with_gradients(kernel, window, offset):
    def results(query, key, value, segments, sinks, traced):
        def run(query, key, value, sinks):
            start = traced if offset is None else offset
            return kernel(query, key, value, segments, scale=0.3, window=window, offset=start, sinks=sinks)

        output, pull_back = jax.vjp(run, query, key, value, sinks)
        return jax.tree.leaves((output, pull_back(jnp.cos(output))))

    return jax.jit(results)


def assert_plain(kernel, window, arrays, *, time=None, offset=0, traced=False, sinks=False):
    query, *others = arrays
    query = query[:, offset : offset + time] if time else query
    sinks = np.array([-1, 0, 2, 5], np.float32) if sinks else None
    ours = with_gradients(kernel, window, None if traced else offset)(query, *others, sinks, offset)
    theirs = with_gradients(plain, window, None)(query, *others, sinks, offset)
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * max(np.abs(expected).max(), 1))


def slowly(*cases, marks=slow):
    return [pytest.param(*case, marks=marks) for case in cases]


@pytest.mark.parametrize(
    ("time", "window", "packed"),
    [(37, 10, True), *slowly((37, None, False), (37, 9, False), (17, 2, True), (5, 2, True))],
)
def test_blocks_equal_all_scores_at_once(time, window, packed):
    for seed in range(10):
        assert_plain(blocks_of_8, window, operands(time, packed, value_dim=6, seed=seed))


@pytest.mark.parametrize(
    ("window", "packed"),
    [*slowly((11, True)), *slowly((None, False), (11, False), (None, True), marks=[slow, extended])],
)
def test_blocks_take_a_run_of_queries_at_any_offset(window, packed):
    for offset in (0, 3, 16, 27):
        arrays = operands(40, packed, seed=offset)
        assert_plain(blocks_of_8, window, arrays, time=13, offset=offset, traced=True, sinks=True)
    assert_plain(blocks_of_8, window, arrays, time=13, offset=5)


@pytest.mark.parametrize(
    ("keys", "time", "window", "packed"),
    [
        *slowly((700, 450, 300, True), (300, 300, 70, False), (500, 130, None, False)),
        *slowly(
            (600, 600, None, True),
            (900, 900, 256, True),
            (2100, 2100, None, True),
            (700, 200, None, True),
            (700, 200, 450, False),
            (512, 256, 100, False),
            (512, 512, 40, True),
            (300, 1, 129, True),
            (300, 200, 1, True),
            marks=[slow, extended],
        ),
    ],
)
def test_cudnns_pieces_equal_all_scores_at_once(keys, time, window, packed):
    for seed, offset in enumerate(np.linspace(0, keys - time, 6, dtype=int).tolist()):
        arrays = operands(keys, packed, value_dim=16, seed=seed)
        assert_plain(
            by_cudnn, window, arrays, time=time, offset=offset, traced=time < keys, sinks=time < keys
        )


def pairs_of(piece, time, keys):
    """How often `piece` has each query of one row see each key, and the pairs that its kernel multiplies."""
    queries = np.asarray(piece.queries.take(jnp.arange(time)[None], -1))
    runs = np.asarray(piece.keys.take(jnp.arange(keys)[None], -1))
    counted = np.ones(time, bool) if piece.counted is None else np.asarray(piece.counted[0])
    times, work = np.zeros((time, keys), int), 0
    for index, (own, seen) in enumerate(zip(queries, runs, strict=True)):
        row, column = np.ogrid[: len(own), : len(seen)]
        sees = (
            (column <= row) & (row - column < (piece.window or keys)) if piece.causal else row + column >= 0
        )
        if piece.lengths is not None:
            sees &= (row < piece.lengths[0][index].item()) & (column < piece.lengths[1][index].item())
        work += sees.sum()
        if piece.mask is not None:
            sees &= np.asarray(piece.mask[index])
        rows, columns = np.nonzero(sees & ((own >= 0) & counted[own])[:, None])
        assert (seen[columns] >= 0).all()
        np.add.at(times, (own[rows], seen[columns]), 1)
    return times, work


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, *slowly(*zip(range(2, 40)), marks=[slow, extended])])
def test_each_key_that_a_query_sees_is_in_exactly_one_piece(seed):
    rng = np.random.default_rng(seed)
    time, earlier = int(rng.integers(1, 1200)), int(rng.choice([0, 1, 128, 700]))
    window = rng.choice([None, None, 2, 127, 128, 129, 256, 257, 511, int(rng.integers(1, 1500))])
    starts = rng.random(earlier + time) < rng.choice([0, 2, 10]) / time
    first = np.maximum.accumulate(np.arange(earlier + time) * starts)[None, earlier:]
    given = [first, first, np.zeros((1, 1), int) + earlier // 2, None][seed % 4]
    rows = Rows(1, time, earlier, None if given is None else jnp.asarray(given, jnp.int32), window)
    times = sum(pairs_of(piece, time, earlier + time)[0] for piece in rows.pieces(128))
    query, key = np.ogrid[earlier : earlier + time, : earlier + time]
    seen = (key <= query) & (query - key < (window or np.inf)) & (key >= (0 if given is None else given.T))
    np.testing.assert_array_equal(times, seen)


@slow
def test_cudnn_multiplies_nothing_of_other_documents_beyond_a_chunk():
    first = np.arange(2048) // 300 * 300
    pieces = Rows(1, 2048, 0, jnp.asarray(first[None], jnp.int32), None).pieces(128)
    work = sum(pairs_of(piece, 2048, 2048)[1] for piece in pieces)
    needed = (np.arange(2048) - first + 1).sum()
    assert needed <= work < 1.06 * needed


@pytest.mark.parametrize(
    ("keys", "time", "window", "packed"),
    [
        *slowly((500, 300, 200, True)),
        *slowly(
            (400, 400, None, True), (150, 150, 70, False), (500, 130, None, False), marks=[slow, extended]
        ),
    ],
)
def test_splash_attention_in_the_interpreter(keys, time, window, packed):
    for seed, offset in enumerate((0, (keys - time) // 3, keys - time)):
        arrays = operands(keys, packed, 64, 64, seed)
        assert_plain(by_splash, window, arrays, time=time, offset=offset, traced=time < keys, sinks=True)


@slow
@pytest.mark.parametrize(
    ("kernel", "half"), [(blocks_of_8, 8), (by_splash, 128)], ids=["blockwise", "splash"]
)
def test_blocks_of_other_documents_are_not_multiplied(kernel, half):
    query, key, value, _ = operands(2 * half, False, 64, 64, rows=1)
    value[:, :half] = np.nan  # which a weight of zero would not hide
    segments = np.arange(2 * half)[None] // half
    for found in with_gradients(kernel, None, 0)(query, key, value, segments, None, 0):
        assert np.isfinite(found[:, half:]).all()


@slow
def test_a_kernel_for_another_platform_gives_way_to_blocks():
    assert_plain(by_flash(Cudnn, "cuda"), 9, operands(30, True), time=20, offset=4, sinks=True)


@slow
def test_long_rows_go_back_through_cudnn_a_few_heads_at_a_time():
    in_turns = by_flash(functools.partial(Cudnn, workspace_bytes=1 << 16))
    assert_plain(in_turns, None, operands(128, False), sinks=True)
    program = str(with_gradients(in_turns, None, 0).trace(*operands(128, False), None, 0).jaxpr)
    assert re.search(r"f32\[2,128,2,8\].*= dot_product_attention_bwd", program)


@slow
def test_vmap_folds_into_cudnns_batch():
    query, key, value, segments = operands(200, True, rows=3)

    def gradient(kernel):
        def total(query, segments):
            return jnp.sin(kernel(query, key[:1], value[:1], segments, scale=0.3, window=None)).sum()

        return jax.jit(jax.vmap(jax.grad(total)))(query[:, None], segments[:, None])

    np.testing.assert_allclose(gradient(by_cudnn), gradient(plain), atol=2e-5)


@slow
@pytest.mark.parametrize("kernel", ["blockwise", "cudnn", pytest.param("splash", marks=extended)])
@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=extended)])
def test_a_row_split_over_devices_equals_the_whole(monkeypatch, kernel, explicit):
    """Each device has a run of the queries and all keys, in a `shard_map` that leaves the heads to the compiler."""
    monkeypatch.setattr(backends, "choose_attention", lambda *_: backends.Choice("xla", kernel))
    monkeypatch.setattr(backends, "Cudnn", functools.partial(Cudnn, platform="cpu", workspace_bytes=1))
    monkeypatch.setattr(backends, "Splash", functools.partial(Splash, platform="cpu"))

    def split(query, key, value, segments, *, offset, sinks, **options):
        def own_run(query, key, value, segments, sinks):
            offset = jax.lax.axis_index("seq") * query.shape[1]
            return attend(query, key, value, segments, offset=offset, sinks=sinks, **options)

        along = jax.P(None, "seq")
        query = jax.reshard(query, jax.P(None, "seq", "tp")) if explicit else query
        mapped = jax.shard_map(own_run, in_specs=(along, *[jax.P()] * 4), out_specs=along, axis_names={"seq"})
        return mapped(query, key, value, segments, sinks)

    with jax.set_mesh(mesh_of(explicit, seq=2, tp=2)):
        assert_plain(split, None, operands(80, True, 64, 64), sinks=True)


def test_a_document_is_a_run_of_equal_ids():
    query, key, value, _ = operands(6, False, rows=1)
    found = jax.jit(attend)(query, key, value, np.array([[7, 7, 0, 0, 7, 7]]))
    apart = jax.jit(attend)(*(array.reshape(3, 2, *array.shape[2:]) for array in (query, key, value)))
    np.testing.assert_allclose(found, apart.reshape(found.shape), atol=1e-6)


@slow
def test_blocks_have_forward_and_second_derivatives():
    query, *others = operands(19, True)

    def curvature(kernel):
        gradient = jax.grad(lambda query: jnp.sin(kernel(query, *others, scale=0.3, window=None)).sum())
        return jax.jit(lambda query: jax.jvp(gradient, (query,), (query,))[1])(query)

    np.testing.assert_allclose(curvature(blocks_of_8), curvature(plain), atol=2e-5)


@pytest.mark.parametrize(("window", "pairs"), [(None, 36), (9, 15), (10, 21)])
def test_the_loop_leaves_out_the_blocks_that_no_query_sees(window, pairs):
    program = jax.make_jaxpr(functools.partial(blocks_of_8, scale=1.0, window=window))(*operands(64, False))
    assert f"length={pairs}" in str(program)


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


@pytest.mark.parametrize(
    ("platform", "dtype", "dim", "told"),
    [
        ("cpu", jnp.bfloat16, 128, "xla (blockwise): this is a CPU"),
        ("gpu", jnp.float32, 128, "xla (blockwise): cuDNN takes bfloat16 and float16, not float32"),
        ("gpu", jnp.bfloat16, 128, "xla (blockwise): cuDNN compiles only for a GPU that is present"),
        ("gpu", jnp.bfloat16, 512, "xla (blockwise): on an sm90 GPU, cuDNN trains heads of a multiple of 8"),
        ("tpu", jnp.bfloat16, 128, "pallas (splash): this is a TPU"),
        ("tpu", jnp.bfloat16, 80, "xla (blockwise): splash attention takes heads of a multiple of 64"),
    ],
)
def test_the_choice_says_why(monkeypatch, platform, dtype, dim, told):
    monkeypatch.setattr(backends, "device_of", lambda *_: Device(platform, 90 * (platform == "gpu")))
    heads = jax.ShapeDtypeStruct((1, 9, 2, dim), dtype)
    assert str(choose_attention(heads, heads, heads, False, None, None)).startswith(told)


def test_the_choice_names_the_head_size_that_splash_refuses(monkeypatch):
    monkeypatch.setattr(backends, "device_of", lambda *_: Device("tpu", 0))
    keys = jax.ShapeDtypeStruct((1, 9, 2, 128), jnp.bfloat16)
    values = jax.ShapeDtypeStruct((1, 9, 2, 80), jnp.bfloat16)
    assert "not 80" in choose_attention(keys, keys, values, False, None, None).reason


def test_a_gpu_that_takes_the_slower_form_warns_once(monkeypatch):
    monkeypatch.setattr(backends, "device_of", lambda *_: Device("gpu", 90))
    monkeypatch.setattr(slower, "_announced", set())
    with pytest.warns(ShardaxWarning, match="not float32"):
        jax.eval_shape(lambda *arrays: attend(*arrays), *operands(1100, False))
    jax.eval_shape(lambda *arrays: attend(*arrays), *operands(1100, False))


@pytest.mark.parametrize(("kernel", "message"), [("cudnn", "cannot run: this is a CPU"), ("flash", "one of")])
def test_a_kernel_that_cannot_run_is_refused(kernel, message):
    with pytest.raises(BackendError, match=message):
        attend(*operands(4, False), kernel=kernel)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "4 queries and 6 keys. Give the offset"),
        ({"offset": 3}, "from offset 3 do not lie within 6 keys"),
        ({"offset": np.array(-1)}, "from offset -1"),
        ({"offset": 0.5}, "one integer"),
        ({"offset": 0, "window": 0}, "window must be"),
        ({"offset": 0, "segments": np.zeros((2, 4), int)}, r"an id for each key, \(2, 6\)"),
        ({"offset": 0, "sinks": np.zeros(2)}, "each of 4 heads"),
    ],
)
def test_operands_that_do_not_belong_together_are_refused(options, message):
    query, key, value, _ = operands(6, False)
    with pytest.raises(ShardaxError, match=message):
        attend(query[:, :4], key, value, **options)
