"""Orbax's chunks are each read once, within the budget, and a save keeps nothing behind."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.io.formats.orbax import chunk_grid, deprecated_calls
from shardax.state.converters import to_orbax
from tests.meshes import mesh_of

W = np.random.default_rng(0).normal(size=(1024, 2048)).astype(np.float32)


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module", params=[P(), P(None, "x")], ids=["one chunk", "columns"])
def stock(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("stock") / "saved"
    with ocp.StandardCheckpointer() as checkpointer:
        mesh = mesh_of(x=8 if any(request.param) else 1)
        checkpointer.save(path, {"p": {"weight": jax.device_put(W, NamedSharding(mesh, request.param))}})
    return path


def test_each_chunk_of_a_stock_checkpoint_is_read_once_whatever_reads_it(stock, tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_grid, "_LARGEST_BYTES", 2**20)
    like = {"kernel": jax.ShapeDtypeStruct(W.shape, W.dtype)}
    readers = [
        lambda source: sx.export(source, tmp_path / "packed", quantize=sx.Affine(4, 64)),
        lambda source: sx.plan(like, source, {"kernel": "p.weight"}, quantize=sx.Affine(4, 64)).load(
            budget=2**22
        ),
        lambda source: to_orbax(source, source, tmp_path / "again", False, None),
        lambda source: sx.diff(source, sx.open({"p.weight": W})),
    ]
    for read in readers:
        read(source := sx.open(stock))
        assert source.bytes_read == W.nbytes and not source["p.weight"].held
    np.testing.assert_array_equal(sx.open(tmp_path / "again")["p.weight"].load(), W)


def test_the_plan_counts_the_rest_of_each_chunk_as_fetched(stock):
    plan = sx.plan({"p.weight": W}, stock, mesh=AbstractMesh((4,), ("x",)), layouts=P(None, "x"))
    host = plan.hosts(devices_per_host=1)[1]
    np.testing.assert_array_equal(plan.local(1).load()["p.weight"], W[:, 512:1024])
    assert (host.needed, host.fetched) == (W.nbytes // 4, plan.checkpoint.bytes_read)


def test_a_restore_keeps_to_its_budget_and_reports_its_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_grid, "_LARGEST_BYTES", 2**17)
    sx.save(tmp_path, {"w": W.reshape(512, -1)})
    like, reports = {"w": jax.ShapeDtypeStruct((512, 4096), W.dtype)}, []
    options = {
        "mesh": mesh_of(x=2),
        "layouts": P(None, "x"),
        "progress": lambda done, _: reports.append(done),
    }
    sx.restore(tmp_path, like, **options)
    _, peak = peak_of(lambda: sx.restore(tmp_path, like, budget=2**21, **options))
    assert W.nbytes < peak < W.nbytes + 2**21 and reports[-2:] == [0, W.nbytes]


def test_a_save_leaves_no_host_copy_of_the_shards(tmp_path):
    # A CPU device packs four-bit values, so that NumPy must copy them, as it must from a GPU.
    array = jax.device_put(jnp.ones((8, 8), jnp.int4), NamedSharding(mesh_of(x=2), P("x")))
    sx.save(tmp_path / "saved", {"w": array})
    sx.open({"w": array})["w"].astype(np.int8).load()
    shard = array.addressable_shards[0].data
    assert shard._npy_value is None
    np.asarray(shard)
    assert shard._npy_value is not None  # so this is where JAX would have kept it


def test_restore_arguments_do_not_keep_the_old_state_alive():
    state = sx.shard({"w": W[:3, :1237]}, sx.Flat("x"), mesh=mesh_of(x=2))
    shape, args = state["w"].buffer.shape, sx.restore_args(state)
    assert any(array.shape == shape for array in jax.live_arrays())
    del state
    gc.collect()
    assert args and not any(array.shape == shape for array in jax.live_arrays())


def test_orbaxs_deprecated_calls_do_what_is_relied_on(tmp_path):
    keys = jax.tree_util
    path = (keys.DictKey("a"), keys.SequenceKey(0), keys.GetAttrKey("b"))
    assert list(map(deprecated_calls.key_name, path)) == ["a", "0", "b"]
    assert deprecated_calls.nested([(path[:2], 1), ((keys.DictKey("c"),), 2)]) == {"a": [1], "c": 2}
    nodes = ({}, [], None, 1, {"a": 1})
    assert list(map(deprecated_calls.is_empty_node, nodes)) == [True, True, True, False, False]
    assert list(map(deprecated_calls.is_empty_or_leaf, nodes)) == [True, True, True, True, False]
    info = ocp.type_handlers.ParamInfo(
        name="w", parent_dir=tmp_path, is_ocdbt_checkpoint=True, use_zarr3=False
    )
    spec = deprecated_calls.write_spec(info, (6, 4), (2, 4), np.dtype(np.float32), 3)
    assert tuple(spec["metadata"]["chunks"]) == (2, 4) and "ocdbt.process_3" in str(spec["kvstore"])
