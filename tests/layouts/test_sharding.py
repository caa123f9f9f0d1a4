import copy
import math

import equinox as eqx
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
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import ConfigError, GeometryError, LayoutError
from shardax.layouts import buffers, initialisation, reshard
from shardax.layouts.flat_array import placement_of
from shardax.layouts.overlaps import overlaps
from tests.meshes import mesh_of
from tests.strategies import layouts_for, shapes


def numbered(shape):
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def shards(array):
    return [np.asarray(shard.data).tolist() for shard in array.buffer.addressable_shards]


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(7, 4, rngs=rngs)
        self.up = nnx.Linear(4, 6, rngs=rngs, kernel_metadata={"axes": ("embed", "mlp")})
        self.again = self.up
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = self.embed.embedding


def test_flat_shards_are_equal_and_zero_padded():
    flat = sx.shard(numbered((7, 1)), sx.Flat("x"), mesh=mesh_of(x=5))
    assert shards(flat) == [[1, 2], [3, 4], [5, 6], [7, 0], [0, 0]]
    assert shards(sx.shard(np.float32(3), sx.Flat("x"), mesh=mesh_of(x=3))) == [[3], [0], [0]]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (sx.Ragged("x", units=(2, 1, 0, 1)), [6, 3, 0, 3]),
        (sx.Ragged("x", units=(1, 1, 1, 1), block=5), [5, 5, 2, 0]),
        (sx.Ragged("x", units=(0, 0.5, 0, 1), block="row"), [0, 4, 0, 8]),
    ],
)
def test_ragged_shares_follow_units_and_blocks(layout, expected):
    ragged = sx.shard(numbered((3, 4)), layout, mesh=mesh_of(x=4))
    assert [np.count_nonzero(shard) for shard in shards(ragged)] == expected
    assert [value for shard in shards(ragged) for value in shard if value] == list(range(1, 13))


def test_flat_within_a_split_flattens_each_piece_and_keeps_the_layer_axis():
    layout = sx.Flat("fsdp", keep=1, within=P(None, None, "tp"))
    flat = sx.shard(numbered((2, 3, 2)), layout, mesh=mesh_of(tp=2, fsdp=2))
    assert shards(flat) == [
        [[[1, 3]], [[7, 9]]],
        [[[5, 0]], [[11, 0]]],
        [[[2, 4]], [[8, 10]]],
        [[[6, 0]], [[12, 0]]],
    ]


def check_move(data):
    values = numbered(data.draw(shapes))
    array = values
    for _ in range(2):
        layout, mesh = data.draw(layouts_for(values.shape))
        array = sx.shard(array, layout, mesh=mesh)
        fresh = sx.shard(values, layout, mesh=mesh)
        np.testing.assert_array_equal(*jax.tree.leaves([array, fresh]))
        assert placement_of(array) == placement_of(fresh)
    np.testing.assert_array_equal(sx.unshard(array), values, strict=True)


@given(st.data())
def test_moving_between_any_layouts_and_meshes_keeps_values_and_padding(data):
    check_move(data)


@settings(max_examples=12)
@given(st.data())
def test_the_accelerator_path_moves_the_same_values(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buffers, "is_host_memory", lambda buffer: False)
        check_move(data)


@settings(max_examples=20)
@given(st.data())
def test_shard_and_unshard_work_under_jit_and_grad(data):
    values = numbered(data.draw(shapes))
    layout, mesh = data.draw(layouts_for(values.shape))
    array = sx.shard(values, layout, mesh=mesh)

    @jax.jit
    def run(array):
        grads = jax.grad(lambda array: (sx.unshard(array) ** 2).sum() / 2)(array)
        return grads, sx.shard(sx.unshard(array), layout, mesh=mesh)

    with jax.set_mesh(mesh):
        results = run(array)
    for result in results:
        np.testing.assert_array_equal(*jax.tree.leaves([result, array]))


def test_each_element_is_sent_once_and_only_to_its_new_holder():
    like = jax.ShapeDtypeStruct((4, 1024), np.float32)
    source = sx.shard(like, sx.Flat("x"), mesh=AbstractMesh((8,), ("x",))).placement
    target = sx.shard(like, sx.Flat("x"), mesh=AbstractMesh((3,), ("x",))).placement
    received = [sum(overlap.box.size for overlap in found) for found in overlaps(source, target, range(3))]
    assert received == [1366, 1366, 1364]


def test_shards_past_two_to_the_31_elements_index_correctly():
    like = jax.ShapeDtypeStruct((3, 2**32 + 1), np.int8)
    source = sx.shard(like, sx.Flat("x"), mesh=mesh_of(x=2))
    target = sx.shard(like, sx.Ragged("x", (1, 3)), mesh=mesh_of(x=2)).placement
    assert source.placement.pieces(1)[0].box.offsets == (1, 2**31 + 1)
    assert jax.eval_shape(sx.unshard, source).shape == like.shape
    (found,) = overlaps(source.placement, target, [1])
    second = tuple(overlap for overlap in found if overlap.holders == (1,))
    shard = jax.ShapeDtypeStruct(source.placement.local_shape, np.int8)
    assert f"{2**31}:{3 * 2**31 + 1}" in reshard.pack.lower(shard, second, 3 * 2**31 + 1).as_text()
    messages = [jax.ShapeDtypeStruct((overlap.box.size,), np.int8) for overlap in found]
    contents = tuple((overlap,) for overlap in found)
    assert reshard.unpack.eval_shape(messages, contents, target.local_shape).shape == target.local_shape


def test_an_nnx_model_keeps_its_ties_and_replicates_its_state():
    model = Tied(nnx.Rngs(0))
    flat = sx.shard(model, sx.Flat("x"), mesh=mesh_of(x=3))
    assert flat.head is flat.embed.embedding and flat.again is flat.up
    assert flat.head[...].buffer.shape == (30,) and flat.head.shape == model.head.shape == (7, 4)
    assert flat.norm.mean.shape == (6,) and flat.norm.mean[...].sharding.spec == P()
    assert flat.dropout.rngs.key[...].sharding.mesh.size == 3
    restored = sx.unshard(copy.deepcopy(flat))
    assert nnx.graphdef(restored) == nnx.graphdef(model)
    np.testing.assert_array_equal(restored.up.kernel[...], model.up.kernel[...])


def test_moments_follow_their_parameter_through_a_table_written_for_the_model():
    model = Tied(nnx.Rngs(0))
    tx = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adam)(1e-3))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    table = {"up.kernel": P(None, "x"), "head": sx.Flat("x"), "norm.*": P(), "*.bias": P("x")}
    state = sx.shard({"model": model, "optimizer": optimizer}, table, mesh=mesh_of(x=3))
    inner = state["optimizer"].opt_state[1]
    assert inner.inner_state[0].mu["again"]["kernel"][...].sharding.spec == P(None, "x")
    assert inner.inner_state[0].nu["embed"]["embedding"][...].buffer.shape == (30,)
    assert inner.hyperparams["learning_rate"].shape == ()
    alone = sx.shard(optimizer, sx.Flat("x"), mesh=mesh_of(x=5)).opt_state[1]
    assert alone.inner_state[0].mu["again"]["kernel"][...].buffer.shape == (25,)
    assert alone.hyperparams["learning_rate"].shape == ()


def test_a_linen_train_state_is_split_by_its_logical_annotations():
    init = linen.with_logical_partitioning(linen.initializers.normal(), ("embed", "mlp"))
    dense = linen.Dense(6, kernel_init=init)
    params = dense.init(jax.random.key(0), jnp.ones(4))["params"]
    state = TrainState.create(apply_fn=dense.apply, params=params, tx=optax.adam(1e-3))
    split = sx.shard(state, sx.Axes(mlp="x"), mesh=mesh_of(x=3))
    assert split.params["kernel"].value.sharding.spec == P(None, "x")
    assert split.opt_state[0].mu["kernel"].value.sharding.spec == P(None, "x")
    flat = sx.shard(split, {"params.*": sx.Flat("x")}, mesh=mesh_of(x=5))
    assert flat.opt_state[0].nu["bias"].buffer.shape == (10,) and flat.step.shape == ()
    np.testing.assert_array_equal(sx.unshard(flat).params["kernel"].value, params["kernel"].value)


def test_axes_replicates_what_does_not_divide():
    model = Tied(nnx.Rngs(0))
    assert sx.shard(model, sx.Axes(mlp="x"), mesh=mesh_of(x=3)).up.kernel[...].sharding.spec == P(None, "x")
    assert sx.shard(model, sx.Axes(mlp="x"), mesh=mesh_of(x=4)).up.kernel[...].sharding.spec == P()


def test_flax_sharding_annotations_do_not_reach_flat_moments():
    mesh = mesh_of(x=2)
    with jax.set_mesh(mesh):
        model = nnx.Linear(3, 4, rngs=nnx.Rngs(0), kernel_metadata={"out_sharding": (None, "x")})
        flat = sx.shard(model, sx.Flat("x"))
        optimizer = nnx.Optimizer(flat, optax.adam(1e-3), wrt=nnx.Param)
    assert sx.unshard(optimizer).opt_state[0].mu["kernel"].shape == (3, 4)
    assert sx.unshard(flat).kernel.out_sharding == (None, "x")


def test_a_scan_over_the_kept_axis_sees_one_flat_layer():
    values = numbered((3, 5, 2))
    flat = sx.shard(values, sx.Flat("x", keep=1), mesh=mesh_of(x=4))
    _, layers = jax.jit(lambda flat: jax.lax.scan(lambda _, layer: (None, sx.unshard(layer)), None, flat))(
        flat
    )
    np.testing.assert_array_equal(layers, values)


@pytest.mark.parametrize("explicit", [False, True])
def test_init_gives_the_values_of_an_ordinary_init(explicit):
    mesh, layout = mesh_of(explicit, x=3), sx.Ragged("x", (1, 0, 2))
    made = sx.init(lambda: Tied(nnx.Rngs(0)), layout, mesh=mesh)
    moved = sx.shard(Tied(nnx.Rngs(0)), layout, mesh=mesh)
    assert made.head is made.embed.embedding and nnx.graphdef(made) == nnx.graphdef(moved)
    for a, b in zip(*(jax.tree.leaves(nnx.state(m, nnx.Param)) for m in (made, moved)), strict=True):
        assert a.sharding == b.sharding
        np.testing.assert_allclose(a, b, rtol=1e-6)


def test_an_abstract_tree_is_sharded_without_devices():
    mesh = AbstractMesh((1024,), ("x",))
    flat = sx.shard(nnx.eval_shape(lambda: Tied(nnx.Rngs(0))), sx.Flat("x"), mesh=mesh)
    assert flat.head.get_value().buffer == jax.ShapeDtypeStruct(
        (1024,), np.float32, sharding=NamedSharding(mesh, P("x"))
    )
    assert sx.unshard(flat).head.shape == (7, 4)


def test_no_layouts_keeps_each_layout_on_a_new_mesh():
    tree = sx.shard(
        {"a": numbered((7,)), "b": numbered((6,))}, {"a": sx.Flat("x"), "b": P("x")}, mesh=mesh_of(x=2)
    )
    moved = sx.shard(tree, None, mesh=mesh_of(x=3))
    assert shards(moved["a"]) == [[1, 2, 3], [4, 5, 6], [7, 0, 0]]
    assert moved["b"].sharding == NamedSharding(mesh_of(x=3), P("x"))


def test_a_flat_buffer_that_was_gathered_still_moves_rightly():
    flat = sx.shard(numbered((7, 1)), sx.Ragged("x", (1, 2, 1)), mesh=mesh_of(x=3))
    for copied in (jax.device_get(flat), jax.device_put(flat, NamedSharding(mesh_of(x=3), P()))):
        np.testing.assert_array_equal(sx.unshard(copied), numbered((7, 1)))


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        (sx.Flat("y"), r"w: the mesh has no axis 'y'.*'x': 4"),
        (sx.Axes(mlp="x"), "no parameter names its axes"),
        (sx.Ragged("x", (1, 2)), "2 units for 4 devices"),
        (P("x"), r"cannot cut axis 0 of \(6, 4\) into 4.*\[1, 2, 3, 6\]"),
        (P(None, None, "x"), "more axes"),
        (sx.Flat("x", keep=3), "keeps more axes"),
        (sx.Flat("x", within=P(None, "x")), "both splits and flattens"),
        ({"v": P()}, "w has no layout"),
        ("x", "Expected a PartitionSpec"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_by_name(layouts, message):
    with pytest.raises(LayoutError, match=message):
        sx.shard({"w": numbered((6, 4))}, layouts, mesh=mesh_of(x=4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: sx.Ragged("x", (1, -1)),
        lambda: sx.Ragged("x", (0, 0)),
        lambda: sx.Ragged("x", (1, float("nan"))),
        lambda: sx.Ragged("x", (1, 1), block=0),
        lambda: sx.Flat(("x", "x")),
        lambda: sx.Flat("x", keep=-1),
        lambda: sx.shard(numbered((2,)), sx.Flat("x")),
    ],
)
def test_a_layout_that_means_nothing_is_refused(make):
    with pytest.raises(LayoutError):
        make()


def test_a_size_that_overflows_is_refused():
    with pytest.raises(GeometryError, match="overflows"):
        sx.shard(jax.ShapeDtypeStruct((2**40, 2**40), np.int8), sx.Flat("x"), mesh=mesh_of(x=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((2, 256, 256), sx.Flat("x")),
        ((3, 3, 128, 128), sx.Flat("x")),
        ((512, 256), sx.Ragged("x", (1, 2) * 4)),
    ],
)
def test_init_holds_no_large_parameter_whole_and_computes_a_few_at_a_time(monkeypatch, shape, layout):
    def make():
        return [jax.random.uniform(jax.random.key(seed), shape) for seed in range(2)]

    def measuring(function, jit=jax.jit):
        if function.__name__ == "build":
            return jit(function)
        compiled = jit(function).lower().compile()
        temporaries.append(compiled.memory_analysis().temp_size_in_bytes)
        return compiled

    temporaries, mesh = [], mesh_of(x=8)
    expected = sx.shard(make(), layout, mesh=mesh)
    monkeypatch.setattr(initialisation, "_BATCH_BYTES", 1)
    monkeypatch.setattr(jax, "jit", measuring)
    made = sx.init(make, layout, mesh=mesh)
    assert len(temporaries) == 2 and max(temporaries) < 4 * math.prod(shape) / 2
    assert list(map(shards, made)) == list(map(shards, expected))


@pytest.mark.parametrize(
    "place",
    [
        lambda tree, mesh: sx.init(lambda: tree, P(), mesh=mesh),
        lambda tree, mesh: sx.shard(tree, P(), mesh=mesh, dtype=jnp.bfloat16),
        lambda tree, mesh: jax.jit(lambda: sx.shard(tree, P(), mesh=mesh))(),
    ],
)
@pytest.mark.parametrize("value", [2**40 + 5, 1e300])
def test_a_numpy_value_that_32_bits_cannot_hold_is_refused(place, value):
    with pytest.raises(sx.errors.RangeError, match=r"table: .* does not fit in (int|float)32"):
        place({"table": np.array([1, value])}, mesh_of(fsdp=2))


def test_an_equinox_constant_need_not_fit_32_bits():
    class Hashed(eqx.Module):
        table: jax.Array
        prime: int

    def make():
        return Hashed(jnp.ones(3), 2**61 - 1)

    layout, mesh = sx.Flat("fsdp"), mesh_of(fsdp=2)
    for model in (sx.init(make, layout, mesh=mesh), sx.shard(make(), layout, mesh=mesh)):
        assert model.prime == 2**61 - 1 and shards(model.table) == [[1, 1], [1, 0]]


def test_init_refuses_a_model_that_exists():
    with pytest.raises(ConfigError, match="Use `shard`"):
        sx.init(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), P(), mesh=mesh_of(x=2))


@pytest.mark.parametrize("width", [3, 7])
def test_the_moments_of_two_models_each_follow_their_own(width):
    models = {"actor": nnx.Linear(3, 4, rngs=nnx.Rngs(0)), "critic": nnx.Linear(width, 4, rngs=nnx.Rngs(0))}
    optimizers = {
        f"{k}_optimizer": nnx.Optimizer(m, optax.adam(1.0), wrt=nnx.Param) for k, m in models.items()
    }
    tree = sx.shard(models | optimizers, {"actor.*": P(), "critic.*": sx.Flat("x")}, mesh=mesh_of(x=2))
    assert tree["actor_optimizer"].opt_state[0].mu["kernel"].shape == (3, 4)
    assert (
        tree["critic_optimizer"].opt_state[0].mu["kernel"][...].addressable_shards[0].data.size == 2 * width
    )


def test_a_modules_bare_array_is_replicated_so_that_it_trains_and_restores(tmp_path):
    class Shifted(nnx.Module):
        def __init__(self, first):
            self.gain, self.shift = nnx.Param(jnp.ones(4)), jnp.arange(4.0) + first

    model = sx.shard(Shifted(1), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3))
    loss, _ = sx.value_and_grad(lambda model, x: (x * model.gain * model.shift).mean())(
        model, np.ones((3, 4))
    )
    assert loss == 2.5
    sx.save(tmp_path / "saved", model)
    assert sx.restore(tmp_path / "saved", Shifted(0)).shift.tolist() == [1, 2, 3, 4]


def test_an_axis_may_have_any_name():
    assert sx.Axes(self="tp").mapping == (("self", ("tp",)),)
