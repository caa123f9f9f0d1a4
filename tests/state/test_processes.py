"""Real processes: two that save together, and new ones with fewer devices."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax import distributed
from shardax.io.formats.orbax.chunk_grid import plan_chunks
from tests.meshes import mesh_of
from tests.processes import run_processes
from tests.state.states import Awkward, assert_same, assert_same_buffers, training_state
from tests.training.odd_models import ragged

pytestmark = pytest.mark.slow

FLAT = sx.Flat("fsdp")
FORMS = {"ocdbt": {}, "files": {"use_ocdbt": False}, "zarr3": {"use_zarr3": True}}
LAYOUTS = {
    "ragged": sx.Ragged("fsdp", (3, 0, 1, 2)),
    "stacked": sx.Flat("fsdp", keep=1),
    "columns": P(None, "fsdp"),
    "replicated": P(),
    "*": FLAT,
}


def numbered():
    shapes = {"flat": (301, 257), "ragged": (211, 401), "stacked": (3, 61, 403), "columns": (9, 8)}
    shapes |= {"replicated": (5, 3), "short": (3,), "scalar": (), "empty": (16, 0)}
    arrays = {
        name: np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
        for name, shape in shapes.items()
    }
    return arrays | {"narrow": (np.arange(77) - 9).astype(jnp.bfloat16).reshape(7, 11)}


def assert_local_shards_equal(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        for shard, wanted in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
            np.testing.assert_array_equal(shard.data, wanted.data)


def save_together(folder):
    folder, mesh = Path(folder), mesh_of(fsdp=4)
    tree = sx.shard(numbered(), LAYOUTS, mesh=mesh)
    for name, options in FORMS.items():
        with ocp.AsyncCheckpointer(sx.args.Handler(**options)) as checkpointer:
            checkpointer.save(folder / name, args=sx.args.Save(tree))
        restored = sx.restore(folder / name, numbered(), mesh=mesh, layouts=ragged(4))
        assert_local_shards_equal(restored, sx.shard(numbered(), ragged(4), mesh=mesh))
    for seed in (1, 0):
        sx.save(folder / "state", sx.shard(training_state(seed), FLAT, mesh=mesh), overwrite=True)
    flat = {"flat": tree["flat"]}
    for rank in tree["flat"].placement.local_ranks():
        sx.records.write(folder / "records" / f"{rank}.safetensors", sx.records.take(flat, rank, save_id="a"))
    with pytest.raises(sx.errors.RecordError, match="another process"):
        sx.records.take(flat, 3 - 3 * jax.process_index(), save_id="a")
    chunks = {
        name: plan_chunks(tree[name].placement, 4, (0, 0, 1, 1))[1] for name in ("flat", "ragged", "stacked")
    }
    return {
        name: sum(len({f.process for f in chunk.fragments}) > 1 for chunk in found)
        for name, found in chunks.items()
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    shared_chunks = run_processes(save_together, folder)
    assert all(shared_chunks[0].values()), "the shards must end in mid-chunk for these tests to mean anything"
    return folder


@pytest.mark.parametrize("form", FORMS)
def test_two_processes_save_shards_that_end_in_mid_chunk_exactly(saved, form):
    assert_same(ocp.PyTreeCheckpointer().restore(saved / form), numbered())


def test_what_two_processes_overwrote_restores_in_one(saved):
    assert_same(
        sx.restore(saved / "state", training_state(2) | {"step": jnp.int32(0)}),
        training_state() | {"step": jnp.int32(7)},
    )
    assert_same(sx.open(saved / "records")["flat"].load(), numbered()["flat"])


def restore_with_fewer(path):
    world = jax.device_count()
    mesh, like = mesh_of(fsdp=world), nnx.eval_shape(training_state)
    restored = sx.restore(path, like, mesh=mesh, layouts=ragged(world))
    assert_same_buffers(restored, sx.shard(training_state(), ragged(world), mesh=mesh))
    assert_same(sx.restore(path, {"model": like["model"]}), {"model": Awkward()})
    listed = ocp.PyTreeCheckpointer().metadata(path).item_metadata["model"]["embed"]
    return [world, listed.shape, sx.open(path)["optimizer.opt_state.0.nu.embed"].shape]


@pytest.mark.parametrize("devices", [1, 3])
def test_a_save_on_8_devices_is_listed_and_restored_by_a_new_process_with_fewer(tmp_path, devices):
    sx.save(tmp_path, sx.shard(training_state(), FLAT, mesh=mesh_of(fsdp=8)))
    assert run_processes(restore_with_fewer, tmp_path, processes=1, devices=devices) == [
        [devices, [11, 5], [11, 5]]
    ]


def save_and_restore_on_uneven_hosts(folder):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("fsdp",))
    dense = {"w": np.arange(35, dtype=np.float32).reshape(7, 5)}
    tree = sx.shard(dense, sx.Flat("fsdp"), mesh=mesh)
    sx.save(f"{folder}/run", tree)
    restored = sx.restore(f"{folder}/run", tree)
    sx.plan(dense, dense).export(restored, f"{folder}/export")
    sx.save(f"{folder}/run", restored, overwrite=True)
    named = ocp.options.MultiprocessingOptions(active_processes={0, 1})
    options = ocp.CheckpointManagerOptions(multiprocessing_options=named, create=False)
    with ocp.CheckpointManager(f"{folder}/steps", options=options) as manager:
        manager.save(1, args=sx.args.Save(restored))
    return [np.asarray(sx.open(f"{folder}/{name}")["w"]).sum().item() for name in ("export", "steps/1")]


def test_hosts_may_have_different_numbers_of_devices(tmp_path):
    (tmp_path / "steps").mkdir()
    assert run_processes(save_and_restore_on_uneven_hosts, tmp_path, devices=(1, 2)) == [[595, 595]] * 2


def interrupt_and_go_on(folder, victims):
    """Presses Ctrl-C at many moments of a save and a restore, and then does both undisturbed."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore Ctrl-C
    dense = {f"w{index}": np.full((301, 41), index, np.float32) for index in range(20)}
    tree = sx.shard(dense, FLAT, mesh=mesh_of(fsdp=jax.device_count()))
    path = f"{folder}/run"

    def work():
        sx.save(path, tree, overwrite=True)
        sx.plan(dense, dense).export(tree, f"{folder}/export")

    work()
    began = time.monotonic()
    work()
    seconds, stopped = time.monotonic() - began, 0
    is_armed = False
    dropped = []
    sys.unraisablehook = dropped.append  # Python drops an interrupt that falls into a finalizer

    def press():
        if is_armed:
            signal.raise_signal(signal.SIGINT)

    for moment in range(10):
        timer = threading.Timer(seconds * moment / 20, press)
        try:
            is_armed = jax.process_index() in victims
            with distributed.together():
                timer.start()
                work()
                timer.join()
        except (KeyboardInterrupt, sx.ShardaxError):
            stopped += 1
        is_armed = False
        timer.join()
        assert all(
            shard.data.max() == 19
            for shard in jax.tree.leaves(sx.restore(path, tree)["w19"])[0].addressable_shards
        )
    work()
    litter = [name for _, folders, files in os.walk(folder) for name in folders + files if ".shardax" in name]
    return stopped, sum(event.exc_type is KeyboardInterrupt for event in dropped), litter


@pytest.mark.parametrize(
    ("processes", "victims"), [pytest.param(1, [0], marks=pytest.mark.extended), (2, [1])]
)
def test_work_goes_on_after_ctrl_c(tmp_path, processes, victims):
    outcomes = run_processes(interrupt_and_go_on, tmp_path, victims, processes=processes, devices=1)
    _, dropped, _ = outcomes[victims[0]]
    for stopped, _, litter in outcomes:
        assert stopped == 10 - dropped
        assert litter == []
