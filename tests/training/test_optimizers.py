import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import TrainingError
from tests.meshes import mesh_of
from tests.training.odd_models import Odd, assert_close, logical, odd_parameters, ragged, values
from tests.training.runs import OPTIMIZERS, assert_padding_is_zero, flat_leaves, in_shards, on_one_device

FLAT = sx.Flat("fsdp")
TENSOR_PARALLEL = {
    "square": sx.Flat("fsdp", within=P(None, "tp")),
    "bias": sx.Flat("fsdp", within=P("tp")),
    "*": FLAT,
}
QUICK = {("adamw", "flat", 8), ("adafactor", "ragged", 5), ("muon", "flat", 3)}


@pytest.mark.parametrize(
    ("name", "kind", "world"),
    [
        pytest.param(name, kind, world, marks=() if (name, kind, world) in QUICK else pytest.mark.slow)
        for name in OPTIMIZERS
        for kind in ("flat", "ragged")
        for world in (1, 3, 5, 8)
    ],
)
def test_ten_steps_match_one_device_and_the_padding_stays_zero(name, kind, world):
    run = in_shards(name, FLAT if kind == "flat" else ragged(world), mesh_of(explicit=world == 5, fsdp=world))
    assert_close(run, on_one_device(name))
    assert_padding_is_zero(run)
    large = [path for path, array in flat_leaves(run["optimizer"]).items() if array.shape == (64, 64)]
    assert len(large) == sum(array.size >= 64 * 64 for array in logical(run["optimizer"]).values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ten_steps_match_one_device_with_tensor_parallelism(name):
    run = in_shards(name, TENSOR_PARALLEL, mesh_of(fsdp=2, tp=2))
    assert_close(run, on_one_device(name))
    assert_padding_is_zero(run)


@jax.jit(static_argnums=0)
def updated(tx, params):
    """The parameters and the state after two steps."""

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.tree.map(jnp.sin, params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=2)[0]


@pytest.mark.parametrize(
    ("tx", "gathers"),
    [
        (OPTIMIZERS["adamw"], False),
        (optax.lamb(1e-2), False),
        (optax.adagrad(1e-2), False),  # its state does not start at zero
        (optax.apply_if_finite(optax.inject_hyperparams(optax.adam)(1e-2), 3), False),
        (optax.MultiSteps(optax.lion(1e-2), 2), False),
        pytest.param(
            optax.chain(optax.centralize(), optax.add_noise(0.01, 0.5, key=0), optax.sgd(0.1)),
            True,
            marks=pytest.mark.slow,
        ),
        (OPTIMIZERS["adafactor"], True),
    ],
    ids=["masked adamw", "lamb", "adagrad", "skipping", "accumulating", "noisy", "adafactor"],
)
def test_a_plain_pytree_is_gathered_only_for_what_is_not_elementwise(tx, gathers):
    params = sx.shard(odd_parameters(), ragged(3), mesh=mesh_of(fsdp=3))
    wrapped = sx.optimizer(tx)
    result = updated(wrapped, params)
    assert_close(result, updated(tx, odd_parameters()))
    assert_padding_is_zero(result)
    assert ("all_gather" in jax.jit(wrapped.update).lower(params, result[1], params).as_text()) == gathers


def test_tensor_parallel_pieces_on_an_explicit_mesh_see_their_whole_parameter():
    tx, mesh = OPTIMIZERS["adafactor"], mesh_of(True, fsdp=2, tp=2)
    with jax.set_mesh(mesh):
        params = sx.shard(odd_parameters(), TENSOR_PARALLEL)
        result = updated(sx.optimizer(tx), params)
    assert_close(result, updated(tx, odd_parameters()))


def test_state_of_another_shape_stays_replicated_where_the_mesh_would_divide_it():
    params = sx.shard({"square": values(64, 64)}, ragged(4), mesh=mesh_of(fsdp=4))
    tx = sx.optimizer(OPTIMIZERS["adafactor"])
    factors = jax.jit(tx.update)(params, tx.init(params), params)[1][0]
    assert all(leaf.sharding.is_fully_replicated for leaf in jax.tree.leaves(factors))


SHAPE_READERS = {
    "adafactor": OPTIMIZERS["adafactor"],
    "muon": OPTIMIZERS["muon"],
    "masked adamw": OPTIMIZERS["adamw"],
    "clipping by block": optax.chain(optax.clip_by_block_rms(0.1), optax.sgd(1.0)),
    "adaptive clipping": optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(1.0)),
}


def stepped(model, tx, transform=sx.value_and_grad):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, transform(lambda model, x: (model(x) ** 2).mean())(model, values(12, 8))[1])

    step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))
    return model


def linear():
    return nnx.Linear(8, 4, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("name", SHAPE_READERS)
def test_an_unwrapped_optimizer_is_right_where_the_devices_divide_the_rows_and_else_names_the_cure(name):
    tx = SHAPE_READERS[name]
    even = stepped(sx.shard(linear(), FLAT, mesh=mesh_of(fsdp=4)), tx)
    assert_close(even, stepped(linear(), tx, nnx.value_and_grad))
    assert even.kernel[...].sharding.shard_shape((8, 4)) == (2, 4)
    with pytest.raises((TrainingError, ValueError), match=r"sx\.optimizer"):
        stepped(sx.shard(linear(), FLAT, mesh=mesh_of(fsdp=3)), tx)


@pytest.mark.parametrize("name", ["adafactor", "muon", "masked adamw"])
def test_an_optimizer_that_reads_shapes_refuses_padded_buffers_whatever_takes_the_gradient(name):
    with pytest.raises(TrainingError, match=r"sx\.optimizer"):
        SHAPE_READERS[name].init(sx.shard(odd_parameters(), FLAT, mesh=mesh_of(fsdp=3)))


def test_the_verbs_wrap_the_optimizers_that_they_meet(tmp_path):
    tx, mesh = OPTIMIZERS["adafactor"], mesh_of(fsdp=3)

    def make():
        model = Odd()
        return (
            model,
            nnx.Optimizer(model, tx, wrt=nnx.Param),
            TrainState.create(apply_fn=None, params=odd_parameters(), tx=tx),
        )

    sx.save(tmp_path, make())
    found = [
        sx.shard(make(), FLAT, mesh=mesh),
        sx.init(make, FLAT, mesh=mesh),
        sx.restore(tmp_path, make(), mesh=mesh, layouts=FLAT),
    ]
    for _, optimizer, state in found:
        assert optimizer.tx == state.tx == sx.optimizer(tx) != tx
    assert sx.shard(make(), P(), mesh=mesh)[1].tx is tx


def test_a_step_leaves_the_moments_in_one_form_with_their_metadata():
    model = nnx.Linear(7, 5, kernel_metadata={"axes": ("in", "out")}, rngs=nnx.Rngs(0))
    model = sx.shard(model, FLAT, mesh=mesh_of(fsdp=3))
    optimizer = nnx.Optimizer(model, sx.optimizer(optax.adam(0.1)), wrt=nnx.Param)
    before = jax.tree.structure(optimizer)
    update(model, optimizer)
    assert jax.tree.structure(optimizer) == before
    assert optimizer.opt_state[0].mu["kernel"].axes == ("in", "out")


def test_muon_takes_weights_that_explicit_axes_split():
    model = stepped(
        sx.shard(linear(), FLAT, mesh=mesh_of(explicit=True, fsdp=4)), sx.optimizer(OPTIMIZERS["muon"])
    )
    assert_close(model, stepped(linear(), OPTIMIZERS["muon"], nnx.value_and_grad))
    assert model.kernel[...].sharding.shard_shape((8, 4)) == (2, 4)


def test_an_nnx_state_without_variables_trains_with_optax_alone():
    tx, plain = optax.adam(0.1), nnx.as_pure(nnx.state(Odd()))
    flat = sx.shard(plain, FLAT, mesh=mesh_of(fsdp=3))
    assert_close(updated(sx.optimizer(tx), flat)[0], updated(tx, plain)[0])


def make_state():
    model = Odd()
    return model, nnx.Optimizer(model, sx.optimizer(OPTIMIZERS["adafactor"]), wrt=nnx.Param)


@nnx.jit
def update(model, optimizer):
    optimizer.update(model, jax.tree.map(jnp.sin, nnx.state(model)))


@pytest.mark.parametrize("apart", [sx.Ragged("fsdp", units=(1, 1, 2)), P()], ids=str)
def test_moments_in_another_layout_than_their_parameters_are_right(apart):
    reference, (model, optimizer) = (
        make_state(),
        sx.init(make_state, sx.Ragged("fsdp", (2, 1, 1)), mesh=mesh_of(fsdp=3)),
    )
    update(model, optimizer)
    model = sx.shard(model, apart)
    update(model, optimizer)
    for _ in range(2):
        update(*reference)
    assert_close((model, optimizer), reference)


def test_a_restored_optimizer_follows_the_new_layout(tmp_path):
    reference = make_state()
    update(*reference)
    sx.save(tmp_path, reference)
    restored = sx.restore(tmp_path, nnx.eval_shape(make_state), mesh=mesh_of(fsdp=3), layouts=ragged(3))
    update(*restored)
    update(*reference)
    assert_close(restored, reference)


def test_swapped_arguments_are_refused():
    with pytest.raises(TrainingError, match="optax transformation, but got Odd"):
        sx.optimizer(Odd(), optax.sgd(0.1))
