"""Code that was written for stock sharding means the same."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import ShardaxWarning, TrainingError
from tests.meshes import mesh_of
from tests.training.runs import assert_padding_is_zero

FLAT = sx.Flat("fsdp")
X = np.random.default_rng(0).normal(size=(12, 7)).astype(np.float32)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = nnx.Linear(7, 5, rngs=rngs), nnx.Linear(5, 5, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x))))


def assert_close(ours, theirs):
    for a, b in zip(jax.tree.leaves(sx.unshard(ours)), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-6, rtol=1e-5)


def preference(model, x):
    chosen, rejected = jnp.split(model(x).sum(axis=-1), 2)
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def rows_meet(model, x):
    y = model(x)
    negatives = optax.softmax_cross_entropy_with_integer_labels(y @ y.T, jnp.arange(len(x))).mean()
    return negatives + preference(model, x), y.max(axis=0)


def stepped(transform, model, *args):
    def step(model, *args):
        return *transform(model, *args), nnx.state(model, nnx.BatchStat, nnx.RngCount)

    return jax.jit(step)(model, *args)


@pytest.mark.parametrize(
    "layouts, sizes",
    [
        (FLAT, {"fsdp": 5}),  # which does not divide the rows
        (sx.Ragged("fsdp", (2, 0, 1)), {"data": 2, "fsdp": 3}),
    ],
)
def test_rows_that_meet_statistics_and_dropout_are_those_of_one_device(layouts, sizes):
    model = sx.shard(Net(), layouts, mesh=mesh_of(**sizes))
    ours = stepped(sx.value_and_grad(rows_meet, has_aux=True), model, X)
    assert_close(ours, stepped(nnx.value_and_grad(rows_meet, has_aux=True), Net(), X))
    assert_padding_is_zero(ours[1])


def test_microbatches_keep_chosen_and_rejected_rows_together():
    layer = nnx.Linear(7, 5, rngs=nnx.Rngs(0))
    gradients = sx.value_and_grad(lambda model, x: sx.Mean(preference(model, x), 1), microbatches=3)
    ours = jax.jit(gradients)(sx.shard(layer, FLAT, mesh=mesh_of(fsdp=2)), X)
    assert_close(ours, nnx.value_and_grad(preference)(layer, X))


def with_constraints(mesh):
    def loss(params, x):
        y = jax.lax.with_sharding_constraint(x @ params["w"], NamedSharding(mesh, P("fsdp")))
        return (y**2).mean()

    return loss


def with_logical_rules(mesh):
    def loss(params, x):
        y = linen.with_logical_constraint(x @ params["w"], ("batch", None), [("batch", "fsdp")], mesh)
        return (y**2).mean()

    return loss


def with_shard_map(mesh):
    def loss(params, x):
        centred = lambda y: y - jax.lax.pmean(y.mean(), "fsdp")  # noqa: E731
        return (
            jax.shard_map(centred, mesh=mesh, in_specs=P("fsdp"), out_specs=P("fsdp"))(x @ params["w"]) ** 2
        ).mean()

    return loss


@pytest.mark.parametrize("make", [with_constraints, with_logical_rules, with_shard_map])
def test_a_model_may_name_the_batch_axis_unless_it_runs_on_each_device(make):
    mesh, params = mesh_of(fsdp=3), {"w": X[:7, :5]}
    flat, loss = sx.shard(params, FLAT, mesh=mesh), make(mesh)
    ours = jax.jit(sx.value_and_grad(loss))(flat, X)
    assert_close(ours, jax.jit(jax.value_and_grad(loss))(params, X))
    with pytest.raises(TrainingError, match="Leave out whole_batch=False"):
        jax.jit(sx.value_and_grad(loss, whole_batch=False))(flat, X)


def test_the_compiler_is_asked_to_split_the_rows_but_no_table():
    def loss(params, x, table):
        return ((x @ params) * table).mean(), (x + 1, table + 1)

    mesh = mesh_of(fsdp=2)
    gradients = sx.value_and_grad(loss, has_aux=True)
    (_, (rows, table)), _ = jax.jit(gradients)(sx.shard(X[:7, :4], FLAT, mesh=mesh), X, X[0, :4])
    assert rows.sharding.shard_shape(rows.shape) == (6, 7)
    assert table.sharding.is_fully_replicated


@pytest.mark.parametrize("ambient", [False, True])
def test_explicit_axes_are_left_to_the_compiler_unless_the_loss_needs_their_types(ambient):
    mesh, layer = mesh_of(explicit=True, fsdp=4), nnx.Linear(7, 5, rngs=nnx.Rngs(0))
    model, x = sx.shard(layer, FLAT, mesh=mesh), sx.global_batch(X, mesh)
    table = sx.shard(X[0, :5], P(), mesh=mesh)

    def pairs(model, x, table=1):
        chosen, rejected = (model(x) * table).sum(axis=-1).reshape(2, -1)
        return -jax.nn.log_sigmoid(chosen - rejected).mean()

    def square(model, x, table):
        return ((model(x) * table) ** 2).mean()

    def check(loss, *tables):
        ours = jax.jit(sx.value_and_grad(lambda model, x: loss(model, x, *tables)))(model, x)
        with jax.set_mesh(None):
            assert_close(ours, nnx.value_and_grad(loss)(layer, X, *map(np.asarray, tables)))

    with jax.set_mesh(mesh if ambient else None):
        check(pairs)
        check(square, table)
        with pytest.warns(ShardaxWarning, match="Each device computes the whole batch"):
            check(pairs, table)


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_the_decoder_trains_on_the_whole_batch_with_tensor_parallelism(explicit):
    config = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
    plain = sx.models.create(config | {"num_hidden_layers": 3, "num_attention_heads": 2})
    tokens = np.random.default_rng(0).integers(64, size=(4, 9))
    loss = lambda model, tokens: model.log_probs(tokens[:, :-1], tokens[:, 1:]).mean()  # noqa: E731
    mesh = mesh_of(explicit, fsdp=2, tp=2)
    model = sx.shard(plain, sx.Flat("fsdp", within=sx.Axes(heads="tp", mlp="tp")), mesh=mesh)
    ours = jax.jit(sx.value_and_grad(loss))(model, sx.global_batch(tokens, mesh, "fsdp"))
    assert_close(ours, jax.jit(nnx.value_and_grad(loss))(plain, tokens))
