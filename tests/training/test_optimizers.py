import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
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
    wrapped = sx.optimizer(tx, params)
    result = updated(wrapped, params)
    assert_close(result, updated(tx, odd_parameters()))
    assert_padding_is_zero(result)
    assert ("all_gather" in jax.jit(wrapped.update).lower(params, result[1], params).as_text()) == gathers


def test_tensor_parallel_pieces_on_an_explicit_mesh_see_their_whole_parameter():
    tx, mesh = OPTIMIZERS["adafactor"], mesh_of(True, fsdp=2, tp=2)
    with jax.set_mesh(mesh):
        params = sx.shard(odd_parameters(), TENSOR_PARALLEL)
        result = updated(sx.optimizer(tx, params), params)
    assert_close(result, updated(tx, odd_parameters()))


def test_state_of_another_shape_stays_replicated_where_the_mesh_would_divide_it():
    params = sx.shard({"square": values(64, 64)}, ragged(4), mesh=mesh_of(fsdp=4))
    tx = sx.optimizer(OPTIMIZERS["adafactor"], params)
    factors = jax.jit(tx.update)(params, tx.init(params), params)[1][0]
    assert all(leaf.sharding.is_fully_replicated for leaf in jax.tree.leaves(factors))


def test_unwrapped_adafactor_computes_something_else():
    tx, params = OPTIMIZERS["adafactor"], sx.shard(odd_parameters(), FLAT, mesh=mesh_of(fsdp=3))
    with pytest.raises(AssertionError):
        assert_close(updated(tx, params)[0], updated(tx, odd_parameters())[0], tolerance=1e-4)


def make_state():
    model = Odd()
    return model, nnx.Optimizer(model, sx.optimizer(OPTIMIZERS["adafactor"], model), wrt=nnx.Param)


@nnx.jit
def update(model, optimizer):
    optimizer.update(model, jax.tree.map(jnp.sin, nnx.state(model)))


def test_an_optimizer_follows_its_model_and_one_for_another_layout_is_refused_until_it_is_told():
    reference, (model, optimizer) = make_state(), sx.init(make_state, FLAT, mesh=mesh_of(fsdp=3))
    update(model, optimizer)
    optimizer.tx = reference[1].tx
    with pytest.raises(TrainingError, match=r"optimizer.tx = sx.optimizer\(optimizer.tx, model\)"):
        update(model, optimizer)
    optimizer.tx = sx.optimizer(optimizer.tx, model)
    update(model, optimizer)
    for _ in range(2):
        update(*reference)
    assert_close((model, optimizer), reference)


def test_an_optimizer_for_reordered_ragged_units_is_refused_unless_it_moved_with_its_model():
    def make(model):
        return model, nnx.Optimizer(model, sx.optimizer(optax.sgd(0.1, momentum=0.9), model), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        _, grads = sx.value_and_grad(lambda model, x: (model(x) ** 2).mean())(model, values(6, 4))
        optimizer.update(model, jax.tree.map(lambda grad: grad / 2, grads))

    mesh, layer = mesh_of(fsdp=3), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    before = make(sx.shard(layer, sx.Ragged("fsdp", units=(2, 1, 1)), mesh=mesh))
    reordered = sx.Ragged("fsdp", units=(1, 1, 2))
    together = sx.shard(before, reordered, mesh=mesh)
    model, optimizer = (sx.shard(part, reordered, mesh=mesh) for part in before)
    with pytest.raises(TrainingError, match=r"units=\(1, 1, 2\).*made for.*units=\(2, 1, 1\)"):
        step(model, optimizer)
    optimizer.tx = sx.optimizer(optimizer.tx, model)
    step(model, optimizer)
    step(*make(layer))
    assert_close(model, layer)
    step(*together)
    assert_close(together[0], layer)


def test_a_restored_optimizer_follows_the_new_layout(tmp_path):
    reference = make_state()
    update(*reference)
    sx.save(tmp_path, reference)
    restored = sx.restore(tmp_path, nnx.eval_shape(make_state), mesh=mesh_of(fsdp=3), layouts=ragged(3))
    update(*restored)
    update(*reference)
    assert_close(restored, reference)


def test_swapped_arguments_are_refused():
    with pytest.raises(TrainingError, match="transformation and then the model"):
        sx.optimizer(Odd(), optax.sgd(0.1))
