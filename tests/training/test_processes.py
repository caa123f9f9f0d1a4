"""Two real processes with two devices each."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardax as sx
from tests.meshes import mesh_of
from tests.processes import run_processes
from tests.training.odd_models import assert_close, logical, ragged
from tests.training.runs import assert_padding_is_zero, in_shards, on_one_device

pytestmark = pytest.mark.slow

FLAT = sx.Flat("fsdp")


def train_together(folder):
    mesh = mesh_of(fsdp=4)
    for name, layout in {"adamw": FLAT, "adafactor": ragged(4), "muon": FLAT}.items():
        run = in_shards(name, layout, mesh)
        assert_padding_is_zero(run)
        np.savez(f"{folder}/{name}-{jax.process_index()}.npz", **logical(run))


def test_ten_steps_on_two_processes_match_one_device(tmp_path):
    run_processes(train_together, tmp_path)
    for name in ("adamw", "adafactor", "muon"):
        for process in range(2):
            with np.load(tmp_path / f"{name}-{process}.npz") as run:
                assert_close(dict(run), logical(on_one_device(name)))


def move_together():
    array = np.arange(7 * 12, dtype=np.float32).reshape(7, 12)
    stops = [
        (FLAT, mesh_of(fsdp=4)),
        (P(None, "tp"), mesh_of(tp=4)),
        (ragged(3), mesh_of(first=1, fsdp=3)),
        (sx.Flat("fsdp", within=P(None, "tp")), mesh_of(True, tp=2, fsdp=2)),
        (sx.Flat("fsdp", keep=1), mesh_of(fsdp=3)),
        (P(), mesh_of(fsdp=4)),
    ]
    moved = array
    for layout, mesh in stops:
        moved = sx.shard(moved, layout, mesh=mesh)
        (ours,), (direct,) = jax.tree.leaves(moved), jax.tree.leaves(sx.shard(array, layout, mesh=mesh))
        assert not ours.is_fully_addressable
        for shard, wanted in zip(ours.addressable_shards, direct.addressable_shards, strict=True):
            np.testing.assert_array_equal(shard.data, wanted.data)
    return np.asarray(moved).ravel().tolist()


def test_shard_moves_an_array_between_layouts_and_meshes_across_processes():
    assert run_processes(move_together) == [list(range(84))] * 2
