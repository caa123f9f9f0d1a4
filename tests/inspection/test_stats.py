"""Statistics of stored and live tensors, against NumPy on the whole values."""

import json
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from click.testing import CliRunner
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.cli.main import main
from shardax.inspection import live, tallies
from shardax.layouts import buffers
from tests.files import saved
from tests.meshes import mesh_of
from tests.processes import run_processes

slow = pytest.mark.slow


def drawn(shape, dtype=np.float32, seed=0, faults=True):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape) * 2.0 ** rng.integers(-4, 4, shape)
    for special in [0, 0, -0.0, *[np.nan, np.nan, np.inf, -np.inf] * faults] if values.size > 20 else ():
        values.flat[rng.integers(values.size)] = special
    with np.errstate(invalid="ignore"):
        return np.asarray(values).astype(dtype)


def assert_as_numpy(found, array):
    with np.errstate(invalid="ignore"):
        values = np.asarray(array).astype(np.float64)
    finite = values[np.isfinite(values)]
    assert (found.shape, found.count) == (values.shape, values.size)
    assert (found.nans, found.infinities) == (np.isnan(values).sum(), np.isinf(values).sum())
    assert found.zeros == (values == 0).sum()
    assert (found.min, found.max, found.max_abs) == (finite.min(), finite.max(), np.abs(finite).max())
    assert found.rms == pytest.approx(np.sqrt(np.mean(finite**2)), rel=1e-5)
    assert found.norm == pytest.approx(np.linalg.norm(finite), rel=1e-5)
    assert found.mean == pytest.approx(finite.mean(), abs=1e-5 * found.rms)
    exponents, counts = np.unique(np.frexp(finite[finite != 0])[1] - 1, return_counts=True)
    assert found.histogram == dict(zip(exponents, counts, strict=True))
    for axis, channels in zip(range(values.ndim), found.channels, strict=True):
        peaks = np.abs(np.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1).max(axis=1)
        order = np.lexsort((np.arange(len(peaks)), -np.nan_to_num(peaks, posinf=np.inf), ~np.isnan(peaks)))[
            :8
        ]
        np.testing.assert_array_equal(channels, np.column_stack([order, peaks[order]]))


@pytest.fixture(params=["in host memory", "on the devices"])
def on_devices(request, monkeypatch):
    """A CPU's shards are read in place, so this takes the path of an accelerator by force."""
    if request.param == "on the devices":
        monkeypatch.setattr(buffers, "is_host_memory", lambda buffer: False)
        monkeypatch.setattr(buffers, "host_pieces", None)
        monkeypatch.setattr(live, "_VALUES_AT_ONCE", 40)


def test_a_checkpoint_is_read_once_and_has_numpys_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(tallies, "_VALUES_AT_ONCE", 40_000)
    halves = [ml_dtypes.bfloat16, np.float16]
    tensors = {f"large.{i}": drawn((3, 101, 400), dtype, i) for i, dtype in enumerate([*halves, np.float32])}
    others = [*halves, np.float64, ml_dtypes.float8_e5m2, np.int64, np.uint8, bool]
    tensors |= {f"small.{i}": drawn((9, 11), dtype, i, faults=i < 4) for i, dtype in enumerate(others)}
    tensors |= {"scalar": drawn(()), "vector": drawn((30,))}
    checkpoint = sx.open(saved(tmp_path, tensors))
    reports = []
    stats = sx.stats(checkpoint, budget=4 << 20, progress=lambda done, name: reports.append(done))
    for name, values in tensors.items():
        assert_as_numpy(stats[name], values)
    assert checkpoint.bytes_read == reports[-1] == sum(values.nbytes for values in tensors.values())
    assert reports == sorted(reports) and not stats.is_sampled
    assert_as_numpy(sx.stats(checkpoint["large.0"][1].T)["large.0"], tensors["large.0"][1].T)


def test_extreme_empty_and_wholly_bad_tensors(on_devices):
    tree = {
        "huge": np.float32([3e38, -3e38]),
        "tiny": np.float32([1e-30] * 2),
        "nan": np.float32([np.nan] * 2),
    }
    stats = sx.stats(
        jax.tree.map(jnp.asarray, tree | {"empty": np.zeros((0, 3)), "flags": np.array([True, False])})
    )
    assert stats["huge"].rms == pytest.approx(3e38) and stats["tiny"].rms == pytest.approx(
        1e-30, rel=1e-6, abs=0
    )
    assert stats["empty"].count == 0 and math.isnan(stats["nan"].rms) and stats["flags"].zeros == 1
    assert stats.not_finite == ["nan"] and "are in nan." in repr(stats)


@pytest.mark.parametrize(
    "layout",
    [
        sx.Flat("x"),
        pytest.param(P(None, "y"), marks=slow),
        pytest.param(sx.Ragged("x", (1, 0, 3)), marks=slow),
        pytest.param(sx.Flat("x", keep=1, within=P(None, "y")), marks=slow),
        pytest.param(sx.InMemory("host", sx.Flat("x")), marks=slow),
    ],
    ids=repr,
)
def test_padding_and_replicas_do_not_count(layout, on_devices):
    values = drawn((5, 2, 7), ml_dtypes.bfloat16)
    assert_as_numpy(sx.stats({"w": sx.shard(values, layout, mesh=mesh_of(x=3, y=2))})["w"], values)


@pytest.mark.parametrize("layout", [sx.Flat("x"), pytest.param(P("x"), marks=slow)], ids=repr)
def test_a_packed_weight_counts_by_its_values(tmp_path, layout):
    packed = sx.quantize(drawn((128, 12), faults=False), sx.Affine(4, 32))
    values = sx.dequantize(packed, jnp.float32)
    tree = {"w": sx.shard(packed, layout, mesh=mesh_of(x=2 if layout == P("x") else 3))}
    sx.save(tmp_path / "saved", tree)
    for source in (tree, tmp_path / "saved"):
        found = sx.stats(source)["w"]
        assert (found.count, found.dtype) == (values.size, str(sx.Affine(4, 32)))
        assert found.rms == pytest.approx(np.sqrt(np.mean(values**2)), rel=1e-5)
        assert found.channels[1][0][0] == np.abs(values).max(axis=0).argmax()


def test_a_training_state_and_its_gradients_are_taken_as_they_are():
    model = nnx.Sequential(nnx.Linear(7, 5, rngs=nnx.Rngs(0)), nnx.Dropout(0.0, rngs=nnx.Rngs(0)))
    state = {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param), "epoch": 3}
    state = sx.shard(state, sx.Flat("x"), mesh=mesh_of(x=3))
    stats = sx.stats(state)
    assert stats["optimizer.opt_state.0.mu.layers.0.kernel"].zeros == 35 and stats["epoch"].max == 3
    grads = jax.jit(sx.value_and_grad(lambda model, x: model(x).sum()))(state["model"], np.ones((3, 7)))[1]
    assert_as_numpy(sx.stats(grads)["layers.0.kernel"], np.full((7, 5), 3))
    frame = pd.DataFrame(sx.stats(state, "model.*.kernel").values())
    assert frame[["name", "count"]].values.tolist() == [["model.layers.0.kernel", 35]]


def test_a_sample_reads_little_and_says_so(tmp_path):
    values = np.float32(np.random.default_rng(0).normal(size=(400, 500)) * np.linspace(1, 2, 400)[:, None])
    checkpoint = sx.open(saved(tmp_path, {"w": values}))
    stats = sx.stats(checkpoint, sample=8000)
    assert checkpoint.bytes_read == 4 * stats["w"].count == 4 * 8000
    assert stats["w"].norm == pytest.approx(np.linalg.norm(values), rel=0.15)
    assert stats.is_sampled and "Only a sample" in repr(stats)


def test_what_has_no_values_is_refused():
    shapes = {"w": jax.ShapeDtypeStruct((2,), np.float32)}
    for call, message in [
        (lambda: sx.stats(shapes), "'w' has a shape but no values"),
        (lambda: jax.jit(sx.stats)({"w": np.ones(2)}), "return the arrays"),
        (lambda: sx.stats({}), "no array"),
        (lambda: sx.stats({"w": np.ones(2)}, "v*"), "matches no key"),
        (lambda: sx.stats({"w": np.ones(2)}, sample=0.1), "`sample`"),
        (lambda: sx.stats({"weight": np.ones(2)})["wieght"], "nearest"),
        (lambda: sx.stats({"a": {"b": np.nan}, "a.b": 1}), "Two arrays"),
        (lambda: sx.history(3), "`run`"),
    ]:
        with pytest.raises(sx.ShardaxError, match=message):
            call()


def test_a_managers_history_has_the_first_step_with_a_nan(tmp_path):
    with pytest.raises(sx.errors.CheckpointError, match="found none"):
        sx.history(tmp_path)
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, value in {0: 1.0, 9: 2.0, 10: np.nan, 11: np.nan}.items():
            tree = {"layers": [jnp.ones(4), jnp.full(4, value)]}
            manager.save(step, args=sx.args.Save(tree))
        history = sx.history(manager)
    assert list(history) == list(sx.history(tmp_path)) == [0, 9, 10, 11]
    assert history.first_not_finite == 10 and history[9]["layers.1"].norm == 4
    assert "Step 10 is the first: NaNs or infinities are in layers.1." in repr(history)
    assert repr(history).splitlines()[3].split() == ["layers.1", "2", "4", "nan", "nan"]


def test_the_command_exits_with_1_on_a_nan_only_if_asked(tmp_path):
    bad = str(saved(tmp_path / "bad", {"a.0": np.ones(3), "a.1": np.array([np.nan] * 3)}))
    good = str(saved(tmp_path / "good", {"a.0": np.ones(3)}))
    runs = [
        [bad, "--stats"],
        [bad, "--fail-on-nan"],
        [good, "--fail-on-nan"],
        [bad, "--fail-on-nan", "--sample", "1"],
    ]
    results = [CliRunner().invoke(main, ["inspect", *arguments]) for arguments in runs]
    assert [result.exit_code for result in results] == [0, 1, 0, 2]
    assert results[0].output == f"{sx.stats(bad)}\n" and "are in a.1." in results[0].output
    report = CliRunner().invoke(main, ["inspect", bad, "--stats", "--json"]).output
    assert json.loads(report, parse_constant=pytest.fail)["entries"]["a.1"]["nans"] == 3


def stats_of_a_spread_tree():
    values = drawn((5, 7))
    tree = sx.shard({"flat": values, "whole": values}, {"flat": sx.Flat("x"), "*": P()}, mesh=mesh_of(x=4))
    for found in sx.stats(tree | {"own": values}).values():
        assert_as_numpy(found, values)


@slow
def test_every_process_gets_the_figures_of_the_whole_array():
    run_processes(stats_of_a_spread_tree)
