"""Real processes: two that save together, and new ones with fewer devices."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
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
