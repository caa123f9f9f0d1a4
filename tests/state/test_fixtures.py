"""Checkpoints of every version so far must open for ever."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import shardax as sx
from shardax.io.formats.orbax import items
from shardax.io.formats.records import rank_file
from tests.fixtures.write_checkpoints import ROOT, model, state
from tests.meshes import mesh_of
from tests.state.states import assert_same

FLAT = sx.Flat("fsdp")


@pytest.mark.parametrize("version", range(1, items.VERSION + 1))
def test_a_stored_orbax_checkpoint_restores(version):
    path, like = ROOT / f"orbax-{version}", nnx.eval_shape(state) | {"step": 0, "run": ""}
    restored = sx.restore(path, like, mesh=mesh_of(fsdp=2), layouts=FLAT)
    assert_same(restored, state() | {"step": 100, "run": "fixture"})
    assert sx.open(path)["packed"].format == sx.Affine(4, 32)
    like["model"].head = nnx.Param(jnp.zeros((7, 5)))
    with pytest.raises(sx.errors.TieMismatchError):
        sx.restore(path, like)


@pytest.mark.parametrize("version", range(1, rank_file.FILE_VERSION + 1))
def test_stored_rank_records_load(version):
    path = ROOT / f"records-{version}"
    blank = sx.shard(model(), FLAT, mesh=mesh_of(fsdp=2))
    nnx.update(blank, jax.tree.map(jnp.zeros_like, nnx.state(blank)))
    records = [record for rank in range(2) for record in sx.records.repartition(path, rank, 2)]
    blank.count, expected = nnx.OptState(jnp.int32(0)), model()
    expected.count = nnx.OptState(jnp.int32(100 if version >= 3 else 0))
    assert_same(sx.records.load(blank, records, partial=version < 3), expected)
    assert_same(sx.open(path)["embed"].load(), model().embed[...])


def test_a_ragged_buffer_that_stock_orbax_stored_opens():
    assert_same(sx.open(ROOT / "stock-flat-1")["w"].load(), model().embed[...])
