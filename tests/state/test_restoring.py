import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.kernels.trust.samples import random_packed
from shardax.quant import formats
from tests.meshes import mesh_of
from tests.state.states import Awkward, assert_same, assert_same_buffers, training_state
from tests.strategies import layouts_for, shapes
from tests.training.odd_models import Odd, batch_of, masked_loss, ragged, values

FLAT = sx.Flat("fsdp")


@settings(max_examples=30)
@given(st.data())
def test_any_layout_restores_exactly_into_any_other(tmp_path_factory, data):
    shape, dtype = (
        data.draw(shapes),
        data.draw(st.sampled_from([np.float32, jnp.bfloat16, jnp.float8_e4m3fn])),
    )
    tree = {"w": np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)}
    (source, source_mesh), (target, mesh) = data.draw(layouts_for(shape)), data.draw(layouts_for(shape))
    path = tmp_path_factory.mktemp("layouts") / "saved"
    sx.save(path, sx.shard(tree, source, mesh=source_mesh))
    restored = sx.restore(path, tree, mesh=mesh, layouts=target)
    assert_same(restored, tree)
    assert_same_buffers(restored, sx.shard(tree, target, mesh=mesh))


@pytest.mark.parametrize("shape", [(301, 257), (3, 40001), (256, 512), (5, 61, 401)])
@pytest.mark.parametrize("layout", [FLAT, sx.Flat("fsdp", keep=1), ragged(8)], ids=str)
def test_arrays_of_many_chunks_restore_exactly(tmp_path, shape, layout):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    sx.save(tmp_path, sx.shard(array, layout, mesh=mesh_of(fsdp=8)))
    assert_same(
        sx.restore(tmp_path, array, mesh=mesh_of(fsdp=3), layouts=layout if layout != ragged(8) else FLAT),
        array,
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "saved"
    sx.save(path, sx.shard(training_state(), FLAT, mesh=mesh_of(fsdp=8)) | {"step": 7})
    return path


@pytest.mark.parametrize("explicit", [False, True])
def test_the_whole_state_round_trips_with_moments_in_the_layout_asked_for(saved, explicit):
    mesh, like = mesh_of(explicit, fsdp=3), nnx.eval_shape(lambda: training_state(1)) | {"step": 0}
    with jax.set_mesh(mesh):
        restored = sx.restore(saved, like, layouts=ragged(3))
    assert_same_buffers(restored, sx.shard(training_state(), ragged(3), mesh=mesh))
    assert restored["model"].head is restored["model"].embed
    assert type(restored["step"]) is int


def test_the_next_dropout_mask_matches_an_unbroken_run(tmp_path):
    model = Awkward(depth=1)
    model.dropout(jnp.ones(64))
    sx.save(tmp_path, model)
    restored = sx.restore(tmp_path, Awkward(seed=5, depth=1))
    np.testing.assert_array_equal(restored.dropout(jnp.ones(64)), model.dropout(jnp.ones(64)))


def test_without_layouts_each_leaf_keeps_that_of_the_target(saved):
    layouts, mesh = {"embed": P(None, "fsdp"), "*": ragged(5)}, mesh_of(fsdp=5)
    restored = sx.restore(saved, {"model": sx.shard(Awkward(1), layouts, mesh=mesh)})
    assert_same_buffers(restored, {"model": sx.shard(Awkward(), layouts, mesh=mesh)})


def test_parameters_alone_or_one_leaf_restore_on_the_default_device(saved):
    params = nnx.state(Awkward(1), nnx.Param)
    assert_same(sx.restore(saved, {"model": params}), {"model": nnx.state(Awkward(), nnx.Param)})
    head = sx.restore(saved, {"model": {"head": jax.ShapeDtypeStruct((11, 5), jnp.float32)}})
    assert_same(head["model"]["head"], Awkward().embed[...])


def test_training_on_8_flat_resumes_on_3_ragged_with_the_same_losses(tmp_path):
    @nnx.jit
    def step(state, batch):
        loss, grads = sx.value_and_grad(masked_loss)(state["model"], batch)
        state["optimizer"].update(state["model"], grads)
        return loss

    def make():
        model = Odd()
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.Param)}

    state = sx.shard(make(), FLAT, mesh=mesh_of(fsdp=8))
    for seed in range(3):
        step(state, batch_of(seed=seed))
    sx.save(tmp_path, state)
    resumed = sx.restore(tmp_path, nnx.eval_shape(make), mesh=mesh_of(fsdp=3), layouts=ragged(3))
    assert_same(resumed, state)
    for seed in range(3, 7):
        np.testing.assert_allclose(
            step(resumed, batch_of(seed=seed)), step(state, batch_of(seed=seed)), rtol=1e-6
        )


def test_a_linen_train_state_with_boxes_restores_into_its_fresh_form(tmp_path):
    layer = linen.Dense(6, kernel_init=linen.with_partitioning(linen.initializers.normal(), ("embed", "mlp")))

    def make(seed):
        params = layer.init(jax.random.key(seed), jnp.ones((1, 5)))["params"]
        return TrainState.create(apply_fn=None, params=params, tx=tx)

    tx = optax.adam(1e-2)
    state = sx.shard(
        make(0).replace(step=3), sx.Flat("fsdp", within=sx.Axes(mlp="tp")), mesh=mesh_of(fsdp=2, tp=2)
    )
    sx.save(tmp_path, state)
    restored = sx.restore(tmp_path, make(1), mesh=mesh_of(fsdp=3), layouts=FLAT)
    assert restored.step == 3
    assert_same(restored.replace(step=state.step), state)


def test_host_values_strings_and_empty_nodes_come_back_as_they_were(tmp_path):
    def make(n):
        numbers = {"int": n, "float": n / 3, "bool": n > 0, "wide": np.int64(2**40 * n), "complex": n * 1j}
        arrays = [
            np.arange(3) * 2**40 * n,
            np.arange(3) > n,
            np.arange(6, dtype=np.float32).reshape(2, 3).T * n,
        ]
        return {**numbers, "arrays": arrays, "run": {"name": f"run {n}"}, "empty": (None, {}, [], ())}

    sx.save(tmp_path, make(1))
    for options in ({}, {"mesh": mesh_of(fsdp=3), "layouts": P()}):
        restored = sx.restore(tmp_path, make(0), **options)
        assert_same(restored, make(1))
        assert type(restored["wide"]) is np.int64 and restored["empty"] == (None, {}, [], ())


@pytest.mark.parametrize(
    "format",
    [
        sx.Affine(3, 32),
        sx.Int8(),
        sx.MXFP4(),
        formats.NVFP4(),
        formats.NF4(),
        formats.FP8(),
        formats.MXFP8(),
        formats.Integer(4, 32, False),
    ],
    ids=str,
)
def test_packed_weights_restore_bit_for_bit_in_another_layout(tmp_path, format):
    weight = random_packed((128, 6), format, order=format == sx.Int8(), divisor=format == formats.NVFP4())
    tree = {"plain": weight, "turned": weight.T}
    sx.save(tmp_path, sx.shard(tree, FLAT, mesh=mesh_of(fsdp=5)))
    layouts, mesh = {"plain": P("tp"), "turned": P("tp")}, mesh_of(tp=2)
    restored = sx.restore(tmp_path, jax.eval_shape(lambda tree: tree, tree), mesh=mesh, layouts=layouts)
    assert_same_buffers(restored, sx.shard(tree, layouts, mesh=mesh))
    assert_same(sx.open(tmp_path)["turned"].T.load(), weight)


def test_a_dense_layer_takes_a_saved_packed_weight_when_asked_and_runs_it(tmp_path):
    make = lambda: nnx.Linear(64, 6, rngs=nnx.Rngs(0))  # noqa: E731
    packed = sx.quantize(make(), sx.Affine(4, 32))
    sx.save(tmp_path, packed)
    with pytest.raises(sx.errors.TrainabilityMismatchError, match="kernel is trainable"):
        sx.restore(tmp_path, nnx.eval_shape(make))
    restored = sx.restore(tmp_path, nnx.eval_shape(make), change_trainability=True)
    np.testing.assert_array_equal(restored(values(2, 64)), packed(values(2, 64)))


def test_a_flat_buffer_that_jit_replicated_is_saved_rightly(tmp_path):
    mesh, array = mesh_of(fsdp=3), values(7, 5)
    flat = sx.shard({"w": array}, ragged(3), mesh=mesh)
    sx.save(tmp_path, jax.device_put(flat, jax.NamedSharding(mesh, P())))
    assert_same(sx.restore(tmp_path, {"w": array}), {"w": array})


def test_a_string_in_a_variable_is_restored(tmp_path):
    sx.save(tmp_path, nnx.Dict(phase=nnx.Variable("decay"), w=nnx.Param(1.0)))
    restored = sx.restore(tmp_path, nnx.Dict(phase=nnx.Variable("warmup"), w=nnx.Param(0.0)))
    assert restored.phase.get_value() == "decay"


def test_a_key_may_end_in_a_slash_or_be_that_of_another_arrays_chunk(tmp_path):
    tree = {key: values(3, seed=seed) for seed, key in enumerate(("scope/", "layer", "layer/0", "/top"))}
    sx.save(tmp_path, tree)
    assert_same(sx.restore(tmp_path, jax.tree.map(jnp.zeros_like, tree)), tree)
