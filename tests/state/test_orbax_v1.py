"""Orbax's v1 API with our arguments, and stock saves of flat and packed state."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from orbax.checkpoint.experimental import v1

import shardax as sx
from tests.meshes import mesh_of
from tests.processes import run_processes
from tests.state.states import assert_same

FLAT, RAGGED = sx.Flat("fsdp"), sx.Ragged("fsdp", units=(2, 1, 0))


def make():
    packed = sx.quantize(nnx.Linear(64, 6, rngs=nnx.Rngs(1)), sx.Int4(32))
    return {"model": nnx.Linear(7, 5, rngs=nnx.Rngs(0)), "packed": packed}


@pytest.fixture(scope="module")
def dense():
    return make()


@pytest.mark.parametrize("layout", [FLAT, RAGGED], ids=str)
def test_save_and_load_take_any_layout_to_any_other(dense, layout, tmp_path):
    v1.save(tmp_path / "run", sx.args.Save(sx.shard(dense, layout, mesh=mesh_of(fsdp=3))))
    wanted = sx.args.Restore(dense, mesh=mesh_of(fsdp=2), layouts=sx.Ragged("fsdp", units=(1, 2)))
    assert_same(v1.load(tmp_path / "run", wanted), dense)
    assert_same(sx.restore(tmp_path / "run", dense), dense)
    assert v1.metadata(tmp_path / "run").metadata["model"]["kernel"].shape == (7, 5)


def test_a_checkpointer_saves_in_the_background_beside_grains_iterator(dense, tmp_path):
    grain = pytest.importorskip("grain")
    rows = grain.MapDataset.range(100).to_iter_dataset(grain.ReadOptions(num_threads=0))
    iterator, state = iter(rows), sx.shard(dense, RAGGED, mesh=mesh_of(fsdp=3))
    assert [next(iterator) for _ in range(3)] == [0, 1, 2]
    with v1.training.Checkpointer(tmp_path) as checkpointer:
        saving = checkpointer.save_checkpointables_async(1, {"state": sx.args.Save(state), "data": iterator})
        for array in jax.tree.leaves(state["model"].kernel):
            array.delete()  # as the next step would, by donating it
        assert saving.result()
    with v1.training.Checkpointer(tmp_path) as checkpointer:
        wanted = sx.args.Restore(dense, mesh=mesh_of(fsdp=2), layouts=FLAT)
        items = checkpointer.load_checkpointables(1, {"state": wanted, "data": iter(rows)})
    assert_same(items["state"], dense)
    assert next(items["data"]) == 3


def test_other_items_are_saved_and_loaded_as_without_shardax(tmp_path):
    assert sx.args.Save
    tree = {"w": np.ones(2), "step": 3}
    v1.save_checkpointables(tmp_path / "run", {"params": tree, "notes": tree})
    assert "PyTreeHandler" in (tmp_path / "run" / "_CHECKPOINT_METADATA").read_text()
    assert_same(
        v1.load_checkpointables(tmp_path / "run", {"params": tree, "notes": None}),
        {"params": tree, "notes": tree},
    )


def test_a_run_moves_over_from_plain_trees(tmp_path):
    tree = {"w": jnp.arange(35.0).reshape(7, 5)}
    v1.save(tmp_path / "plain", tree)
    flat = v1.load(tmp_path / "plain", sx.args.Restore(tree, mesh=mesh_of(fsdp=3), layouts=FLAT))
    v1.save(tmp_path / "flat", sx.args.Save(flat))
    assert_same(v1.load(tmp_path / "flat", tree), tree)


@pytest.mark.slow
def test_it_loads_without_shardax(tmp_path):
    v1.save(tmp_path / "run", sx.args.Save(sx.shard({"w": jnp.ones((7, 5))}, FLAT, mesh=mesh_of(fsdp=3))))
    program = (
        "import sys; from orbax.checkpoint.experimental import v1; print(v1.load(sys.argv[1])['w'].sum())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, tmp_path / "run"], text=True).strip()
        == "35.0"
    )


LATE = """
import sys, numpy as np, pytest
import shardax as sx
from orbax.checkpoint.experimental import v1

tree = {"w": np.ones(3)}
with v1.training.Checkpointer(sys.argv[1]) as checkpointer:
    checkpointer.save(1, sx.args.Save(tree))
    with pytest.raises(Exception) as raised:
        checkpointer.load(1, sx.args.Restore(tree))
    assert "from shardax import args" in f"{raised.value} {raised.value.__cause__}"
assert v1.training.Checkpointer(sys.argv[1]).load(1, sx.args.Restore(tree))["w"].sum() == 3
assert sx.restore(f"{sys.argv[1]}/1", tree)["w"].sum() == 3
"""


@pytest.mark.slow
@pytest.mark.extended
def test_a_checkpointer_that_is_older_than_our_handler_saves_and_says_how_to_load(tmp_path):
    subprocess.run([sys.executable, "-c", LATE, tmp_path], check=True)


def save_and_load_together(folder):
    tree = {"w": np.arange(35, dtype=np.float32).reshape(7, 5)}
    flat = sx.shard(tree, FLAT, mesh=mesh_of(fsdp=4))
    with v1.training.Checkpointer(folder) as checkpointer:
        for step in (1, 2):
            checkpointer.save_checkpointables_async(step, {"state": sx.args.Save(flat)}, force=True)
        checkpointer.wait()
        wanted = sx.args.Restore(tree, mesh=mesh_of(fsdp=4), layouts=P())
        return (
            checkpointer.load_checkpointables(2, {"state": wanted})["state"]["w"].addressable_data(0).tolist()
        )


@pytest.mark.slow
def test_two_processes_save_and_load_through_a_checkpointer(tmp_path):
    assert run_processes(save_and_load_together, tmp_path) == [np.arange(35).reshape(7, 5).tolist()] * 2


@pytest.mark.parametrize(
    "layout",
    [
        FLAT,
        RAGGED,
        sx.Flat("fsdp", keep=1),
        sx.Flat("fsdp", within=P(None, "tp")),
        sx.Ragged("fsdp", units=(1, 3, 2), keep=1, within=P("tp")),
    ],
    ids=str,
)
def test_what_stock_orbax_saves_of_padded_buffers_is_read_as_logical_arrays(layout, tmp_path):
    tree = {"w": jnp.arange(80.0).reshape(4, 10, 2)}
    ocp.PyTreeCheckpointer().save(tmp_path / "run", sx.shard(tree, layout, mesh=mesh_of(fsdp=3, tp=2)))
    assert_same(sx.restore(tmp_path / "run", tree, mesh=mesh_of(fsdp=7), layouts=FLAT), tree)
    np.testing.assert_array_equal(sx.open(tmp_path / "run")["w"], tree["w"])


@pytest.mark.parametrize("layout", [None, RAGGED], ids=str)
def test_the_state_of_a_flat_and_packed_model_that_stock_orbax_saved_restores(dense, layout, tmp_path):
    state = sx.shard(dense, layout, mesh=mesh_of(fsdp=3)) if layout else dense
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", {name: nnx.state(part) for name, part in state.items()})
    assert_same(sx.restore(tmp_path / "run", dense), dense)
    other = dense | {"packed": sx.quantize(nnx.Linear(64, 6, rngs=nnx.Rngs(1)), sx.Int4(16))}
    with pytest.raises(sx.errors.FormatError, match="packed.kernel .* is not packed as"):
        sx.restore(tmp_path / "run", other)


def test_a_stock_load_takes_a_padded_buffer_only_into_its_own_layout(tmp_path):
    tree = {"w": np.arange(12, dtype=np.float32).reshape(4, 3)}
    saved, other = (
        sx.shard(tree, sx.Ragged("fsdp", units=u), mesh=mesh_of(fsdp=2)) for u in ((2, 1), (1, 2))
    )
    v1.save(tmp_path / "run", saved)
    assert_same(v1.load(tmp_path / "run", saved), tree)
    with pytest.raises(ValueError, match="flat1-4x3"):
        v1.load(tmp_path / "run", other)
    assert_same(v1.load(tmp_path / "run", sx.args.Restore(other)), tree)
