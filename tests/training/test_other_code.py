"""Equinox, moving averages, closures and direct calls: what other people's code does with a flat model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import LayoutError, ShardaxWarning, TrainingError
from shardax.layouts.trees import copy_of
from tests.meshes import mesh_of
from tests.training.test_whole_batch import assert_close

FLAT = sx.Flat("fsdp")
X = np.random.default_rng(0).normal(size=(6, 7)).astype(np.float32)


class Scaled(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    scale: float
    repeats: int

    def __init__(self):
        self.mlp = eqx.nn.MLP(7, 7, 4, 1, key=jax.random.key(0))
        self.dropout, self.scale, self.repeats = eqx.nn.Dropout(0.25, inference=True), 0.1, 2

    def __call__(self, x):
        for _ in range(self.repeats):
            x = self.scale * self.dropout(self.mlp(x))
        return x


def assert_same_module(ours, theirs):
    (arrays, rest), (expected, expected_rest) = (
        eqx.partition(m, eqx.is_array) for m in (sx.unshard(ours), theirs)
    )
    assert_close(arrays, expected)
    assert [(type(leaf), leaf) for leaf in jax.tree.leaves(rest)] == [
        (type(leaf), leaf) for leaf in jax.tree.leaves(expected_rest)
    ]


def test_an_equinox_model_trains_as_under_its_own_transform():
    def loss(model, reference, x):
        return ((jax.vmap(model)(x) + jax.vmap(reference)(x)) ** 2).sum(-1).mean()

    def trained(transform, model, reference):
        @eqx.filter_jit
        def step(model, reference):
            grads = transform(loss)(model, reference, X)[1]
            params = eqx.filter(model, eqx.is_inexact_array)
            return eqx.apply_updates(model, tx.update(grads, tx.init(params), params)[0])

        return step(model, reference)

    tx = sx.optimizer(optax.sgd(1.0, momentum=0.9))
    ours = trained(sx.value_and_grad, sx.init(Scaled, FLAT, mesh=mesh_of(fsdp=3)), Scaled())
    assert_same_module(ours, trained(eqx.filter_value_and_grad, Scaled(), Scaled()))


def test_an_equinox_model_is_saved_restored_exported_and_planned(tmp_path):
    model = sx.shard(Scaled(), FLAT, mesh=mesh_of(fsdp=3))
    assert_same_module(model, Scaled())
    sx.save(tmp_path / "saved", model)
    for like in (model, eqx.filter_eval_shape(Scaled)):
        restored = sx.restore(tmp_path / "saved", like, mesh=mesh_of(fsdp=2), layouts=FLAT)
        assert_same_module(restored, Scaled())
    sx.export(model, tmp_path / "exported")
    for like in (Scaled, eqx.filter_eval_shape(Scaled)):
        plan = sx.plan(like, tmp_path / "exported", mesh=mesh_of(fsdp=2), layouts=FLAT)
        assert_same_module(plan.load(), Scaled())


def test_a_python_float_of_a_plain_tree_is_still_trained():
    params = {"w": sx.shard(X[0], FLAT, mesh=mesh_of(fsdp=2)), "b": 0.0, "activation": jnp.abs}
    params["dtype"] = jnp.float32
    _, grads = sx.value_and_grad(lambda p, x: (p["activation"](x @ p["w"]) + p["b"]).mean())(params, X)
    assert grads["b"] == 1 and grads["activation"] is None and grads["dtype"] is None


def linear():
    return nnx.Linear(7, 5, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("glob", ["kernel", "model.kernel"])
def test_a_moving_average_follows_its_model(glob):
    def make():
        model = linear()
        return {"model": model, "ema": nnx.EMA(model, 0.5)}

    state = sx.shard(make(), {glob: FLAT, "*": P()}, mesh=mesh_of(fsdp=3))
    nnx.update(state["model"], jax.tree.map(lambda weight: 3 * weight, nnx.state(state["model"])))
    state["ema"].update(state["model"])
    average = sx.unshard(state["ema"].apply_to(state["model"]))
    np.testing.assert_allclose(average.kernel[...], 2 * linear().kernel[...], rtol=1e-6)


@pytest.mark.parametrize(
    "clone", [nnx.clone, lambda model: nnx.merge(*nnx.split(model), copy=True), sx.unshard, copy_of]
)
def test_assigning_to_a_padded_variable_changes_no_copy_of_it(clone):
    model = sx.shard(linear(), FLAT, mesh=mesh_of(fsdp=3))
    other = clone(model)
    model.kernel[...] *= 3
    np.testing.assert_array_equal(sx.unshard(other).kernel[...], linear().kernel[...])
    np.testing.assert_array_equal(sx.unshard(model).kernel[...], 3 * linear().kernel[...])


@pytest.mark.parametrize(
    "use", [lambda w: w[-1], lambda w: w * X[0, :5], lambda w: X[0, :5] + w, lambda w: w + 1, jnp.sin]
)
def test_a_padded_variable_cannot_be_indexed_or_computed_with(use):
    with pytest.raises((LayoutError, TypeError), match="FlatArray"):
        use(sx.shard(linear(), FLAT, mesh=mesh_of(fsdp=3)).bias[...])


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_flat_model_may_be_closed_over(explicit, whole_batch):
    mesh = mesh_of(explicit, fsdp=3)
    model, x = sx.shard(linear(), FLAT, mesh=mesh), sx.global_batch(X, mesh)

    def step(model, reference, x):
        loss = lambda model, x: ((model(x) + sx.unshard(reference)(x)) ** 2).mean()  # noqa: E731
        return sx.value_and_grad(loss, whole_batch=whole_batch)(model, x)[0]

    if explicit and not whole_batch:
        with pytest.raises(TrainingError, match="cannot close over.*Leave out whole_batch=False"):
            jax.jit(step)(model, model, x)
        return
    expected = 4 * (linear()(X) ** 2).mean()
    assert_close(jax.jit(step)(model, model, x), expected)
    assert_close(jax.jit(lambda x: step(model, model, x))(x), expected)


def test_a_large_model_that_a_loss_closes_over_is_asked_for_as_an_argument():
    def step(model, reference):
        loss = lambda model, x: model(x).mean() + sx.unshard(reference).sum()  # noqa: E731
        return sx.value_and_grad(loss, whole_batch=False)(model, X)

    large = sx.shard((linear(), jax.ShapeDtypeStruct((1024, 1024), jnp.float32)), FLAT, mesh=mesh_of(fsdp=3))
    with pytest.warns(ShardaxWarning, match="held whole on every device. Pass it"):
        jax.eval_shape(step, *large)


RNGS, IDS, IMAGES = nnx.Rngs(0), np.array([1, 2]), np.ones((1, 4, 7), np.float32)
LAYERS = {
    "Embed": lambda: (nnx.Embed(6, 4, rngs=RNGS), IDS),
    "our Embed": lambda: (sx.nn.Embed(6, 4, rngs=RNGS), IDS),
    "Linear to one feature": lambda: (nnx.Linear(6, 1, use_bias=False, rngs=RNGS), X.T),
    "our Linear": lambda: (sx.nn.Linear(6, 1, use_bias=False, rngs=RNGS), X.T),
    "LayerNorm": lambda: (nnx.LayerNorm(7, rngs=RNGS), X),
    "Conv": lambda: (nnx.Conv(7, 2, 3, rngs=RNGS), IMAGES),
    "attention": lambda: (nnx.MultiHeadAttention(2, 7, 4, decode=False, rngs=RNGS), IMAGES),
    "Equinox's Linear": lambda: (eqx.nn.Linear(7, 2, key=jax.random.key(0)), X[0]),
    "Equinox's Embedding": lambda: (eqx.nn.Embedding(6, 4, key=jax.random.key(0)), 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_padded_layer_that_is_called_directly_says_how_to_call_it(name):
    layer, inputs = LAYERS[name]()
    flat = sx.shard(layer, FLAT, mesh=mesh_of(fsdp=5))
    with pytest.raises(LayoutError, match="in flat shards.*sx.unshard"):
        flat(inputs)
    assert jax.tree.structure(sx.unshard(flat)) == jax.tree.structure(layer)


def test_the_graph_of_a_flat_model_takes_whole_weights():
    graph, state = nnx.split(sx.shard(linear(), FLAT, mesh=mesh_of(fsdp=3)))
    assert_close(nnx.merge(graph, sx.unshard(state))(X), linear()(X))


def test_padded_linen_variables_are_refused_by_linen():
    embed = linen.Embed(6, 4)
    with pytest.raises(Exception, match="embedding.*shape|shape.*embedding"):
        embed.apply(sx.shard(embed.init(jax.random.key(0), IDS), FLAT, mesh=mesh_of(fsdp=5)), IDS)
