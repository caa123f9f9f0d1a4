"""The contract with Orbax: it reads ours, we read its, and its manager drives us."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import shardax as sx
from shardax import errors
from shardax.state.save import stock_args
from tests.meshes import mesh_of
from tests.state.states import Awkward, assert_same, assert_same_buffers, training_state
from tests.training.odd_models import Odd, odd_parameters, ragged, values

FLAT = sx.Flat("fsdp")
FORMS = [{}, {"use_ocdbt": False}, {"use_zarr3": True}, {"use_ocdbt": False, "use_zarr3": True}]


def flat(tree, world=8):
    return sx.shard(tree, FLAT, mesh=mesh_of(fsdp=world))


@pytest.mark.parametrize("options", FORMS, ids=str)
def test_stock_orbax_restores_logical_shapes_from_ours(tmp_path, options):
    tree = odd_parameters() | {"nothing": jnp.zeros((16, 0))}
    with ocp.Checkpointer(sx.args.Handler(**options)) as checkpointer:
        checkpointer.save(tmp_path / "saved", args=sx.args.Save(flat(tree)))
    assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "saved"), tree)
    assert_same(sx.restore(tmp_path / "saved", tree), tree)


def test_stock_orbax_restores_ours_into_a_sharded_nnx_state(tmp_path):
    sx.save(tmp_path, nnx.state(flat(Odd())))
    wanted = nnx.state(sx.shard(Odd(), {"square": P("tp"), "*": P()}, mesh=mesh_of(tp=4)))
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same_buffers(checkpointer.restore(tmp_path, wanted), wanted)


@pytest.mark.slow
def test_a_manager_in_a_process_without_shardax_restores_ours(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=sx.args.Save(flat(training_state())))
    script = (
        "import json, sys; sys.modules['shardax'] = None; import orbax.checkpoint as ocp;"
        "print(json.dumps(ocp.CheckpointManager(sys.argv[1]).restore(1)['model']['embed'].tolist()))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, timeout=200, check=True
    )
    np.testing.assert_array_equal(json.loads(printed.stdout), Awkward().embed[...])


@pytest.mark.parametrize("options", FORMS, ids=str)
def test_a_stock_checkpoint_restores_into_any_layout(tmp_path, options):
    def make(seed):
        return {"model": nnx.Dict(w=nnx.Param(values(8, 5, seed=seed)), rngs=nnx.Rngs(seed)), "step": seed}

    saved = sx.shard(make(1), P("x"), mesh=mesh_of(x=8))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(tmp_path / "saved", {"model": nnx.state(saved["model"]), "step": 1})
    mesh = mesh_of(fsdp=3)
    restored = sx.restore(tmp_path / "saved", make(0), mesh=mesh, layouts=ragged(3))
    assert_same_buffers(restored, sx.shard(make(1), ragged(3), mesh=mesh))
    args = sx.restore_args({"model": nnx.state(make(0)["model"]), "step": 0}, mesh=mesh, layouts=ragged(3))
    attached = sx.attach(ocp.PyTreeCheckpointer().restore(tmp_path / "saved", restore_args=args), args)
    assert_same(attached, {"model": nnx.state(make(1)["model"]), "step": 1})


@pytest.mark.parametrize("make", [odd_parameters, lambda: nnx.state(Odd())])
def test_padded_buffers_that_standard_save_stored_restore(tmp_path, make):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", flat(make()))
    assert_same(sx.restore(tmp_path / "saved", make()), make())


def test_restore_args_are_orbax_s_and_carry_each_device_s_boxes():
    layout = sx.Ragged("fsdp", (2, 7, 0, 3))
    args = sx.restore_args({"w": values(3, 4)}, mesh=mesh_of(fsdp=4), layouts=layout)["w"]
    assert isinstance(args, ocp.ArrayRestoreArgs) and args.global_shape == (3, 4)
    assert [box.offsets for box in args.boxes[jax.devices()[1]]] == [(0, 2), (1, 0), (2, 0)]
    assert args.boxes[jax.devices()[2]] == ()


def test_restored_buffers_update_a_sharded_model_and_attach_to_the_whole_state(tmp_path):
    sx.save(tmp_path, flat(training_state()) | {"step": 7, "name": "run"})
    mesh = mesh_of(fsdp=3)
    state = sx.shard(training_state(1), ragged(3), mesh=mesh) | {"step": 0, "name": ""}
    args = sx.restore_args(state)
    buffers = ocp.PyTreeCheckpointer().restore(tmp_path, restore_args=args)
    wanted = sx.shard(training_state(), ragged(3), mesh=mesh)
    attached = sx.attach(buffers, args)
    assert attached.pop("name") == "run"
    assert_same_buffers(attached, wanted)
    named = buffers["model"].pop("named")  # Flax would take its key "0" for an index
    nnx.update(state["model"], nnx.restore_int_paths(buffers["model"]) | {"named": named})
    assert_same_buffers(state["model"], wanted["model"])


def test_restore_args_nest_among_a_user_s_own_and_attach_in_parts(tmp_path):
    params = odd_parameters()
    sx.save(tmp_path, {"state": flat((params, optax.adam(1e-3).init(params))), "other": np.arange(3)})
    like = flat((params, optax.adam(1e-3).init(params)), 5)
    args = {"state": sx.restore_args(like), "other": ocp.RestoreArgs()}
    buffers = ocp.PyTreeCheckpointer().restore(tmp_path, restore_args=args)
    assert_same_buffers(sx.attach(buffers, args)["state"], like)
    assert_same_buffers(sx.attach(buffers["state"][0], args["state"][0]), like[0])
    with pytest.raises(errors.ShapeMismatchError, match="with these args"):
        sx.attach(params, args["state"][0])


def test_a_background_save_holds_no_view_of_state_in_host_memory():
    """A GPU refuses to donate a buffer that is being viewed, where a CPU silently copies it."""
    where = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    moment = jax.device_put(np.arange(4096, dtype=np.float32), where)
    (held,) = stock_args({"moment": moment}, None).item["moment"].shards.values()
    assert not np.shares_memory(held, np.asarray(moment))
    np.testing.assert_array_equal(held, moment)


def test_a_stock_manager_saves_in_the_background_while_buffers_are_donated(tmp_path):
    advance = jax.jit(lambda tree: jax.tree.map(lambda buffer: buffer * 2, tree), donate_argnums=0)
    start = {"w": values(300, 301)}
    tree, host = flat(start), np.zeros(3)
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        for step in range(4):
            manager.save(
                step, args=ocp.args.Composite(state=sx.args.Save((tree, host)), note=ocp.args.JsonSave(step))
            )
            tree = advance(tree)
            host += 1
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.all_steps() == [2, 3]
        state = sx.args.Restore((start, host), mesh=mesh_of(fsdp=3), layouts=ragged(3))
        restored = manager.restore(2, args=ocp.args.Composite(state=state, note=ocp.args.JsonRestore()))
        assert manager.item_metadata(2)["state"][0]["w"].shape == (300, 301)
    assert restored["note"] == 2
    assert_same(restored["state"], ({"w": start["w"] * 4}, np.full(3, 2.0)))
    assert_same(sx.restore(tmp_path / "3", {"state": [start]}), {"state": [{"w": start["w"] * 8}]})


def test_a_manager_takes_a_handler_with_options_and_an_unnamed_item(tmp_path):
    registry = ocp.handlers.create_default_handler_registry(default=sx.args.Handler(use_ocdbt=False))
    with ocp.CheckpointManager(tmp_path, handler_registry=registry) as manager:
        manager.save(0, args=ocp.args.Composite(default=sx.args.Save(flat(Odd()))))
    assert (tmp_path / "0" / "default" / "square").is_dir()
    with ocp.CheckpointManager(tmp_path) as manager:
        assert_same(manager.restore(0, args=sx.args.Restore(nnx.eval_shape(Odd))), Odd())
    assert_same(sx.open(tmp_path / "0")["square"].load(), Odd().square[...])


def test_each_stored_byte_is_fetched_once_whatever_the_boxes(tmp_path):
    def fetched():
        metrics = ts.experimental_collect_matching_metrics("/tensorstore/kvstore/file/bytes_read")
        return sum(entry["value"] for metric in metrics for entry in metric["values"])

    array = values(1001, 301)
    sx.save(tmp_path, flat(array))
    stored = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    for layout, mesh in ((ragged(5), mesh_of(fsdp=5)), (P(None, "tp"), mesh_of(tp=7)), (P(), mesh_of(tp=3))):
        before = fetched()
        sx.restore(tmp_path, array, mesh=mesh, layouts=layout)
        assert 0.9 * stored < fetched() - before < 1.05 * stored


def test_open_lists_a_checkpoint_for_rules_and_exports_it_without_a_model(tmp_path):
    model = Awkward()
    sx.save(tmp_path / "saved", flat(model))
    checkpoint = sx.open(tmp_path / "saved")
    assert checkpoint["embed"].shape == (11, 5) and "head" not in checkpoint and checkpoint.bytes_read == 0
    gains = {key: view for key, view in checkpoint.items() if key.startswith("layers")}
    like = {"gains": jax.ShapeDtypeStruct((12, 5), jnp.float32)}
    rules = {"gains": sx.stack(sx.key("layers.{i}.gain"), over="i")}
    stacked = sx.plan(like, gains, rules, mesh=mesh_of(fsdp=3), layouts=FLAT).load()
    assert_same(stacked["gains"], jnp.stack([layer.gain[...] for layer in model.layers]))
    sx.export(checkpoint, tmp_path / "exported")
    assert_same(load_file(tmp_path / "exported" / "model.safetensors")["embed"], model.embed[...])
