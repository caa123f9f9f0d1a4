"""`evaluate`, the reductions among auxiliary outputs, and the choice of what is trained and cast."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import TrainingError
from tests.meshes import mesh_of

FLAT = sx.Flat("fsdp")
X = np.random.default_rng(0).normal(size=(12, 7)).astype(np.float32)


def two_layers():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(7, 5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs))


def with_metrics(model, x):
    y = model(x)
    metrics = {
        "rows": y,
        "count": sx.Sum(len(x)),
        "positive": sx.Sum((y > 0).sum(axis=0)),
        "total": sx.Sum(y.sum()),
        "largest": sx.Max(y.max(axis=0)),
        "not a number": sx.Max(jnp.where(x[:, 0] == X[5, 0], jnp.nan, 0).sum()),
    }
    return sx.Mean(jnp.where(y > 0, y, 0).sum(), (y > 0).sum()), metrics


@pytest.mark.parametrize("whole_batch", [False, True])
def test_evaluation_and_training_reduce_as_one_device_would(whole_batch):
    y, model = np.asarray(two_layers()(X)), sx.shard(two_layers(), FLAT, mesh=mesh_of(fsdp=3))
    options = {"microbatches": 2, "whole_batch": whole_batch}
    evaluated = jax.jit(sx.evaluate(with_metrics, **options))(model, X)
    trained = jax.jit(sx.value_and_grad(with_metrics, has_aux=True, **options))(model, X)[0]
    expected = [y, 12, (y > 0).sum(axis=0), y.sum(), y.max(axis=0), np.nan]
    for loss, metrics in (evaluated, trained):
        np.testing.assert_allclose(loss, y[y > 0].mean(), rtol=1e-5)
        names = ("rows", "count", "positive", "total", "largest", "not a number")
        for name, value in zip(names, expected, strict=True):
            np.testing.assert_allclose(metrics[name], value, atol=1e-5, err_msg=name)
        assert metrics["count"].dtype == metrics["positive"].dtype == jnp.int32


def test_gather_dtype_casts_what_is_sent_or_trained_and_nothing_else():
    names = ("sent", "trained", "table")
    params = sx.shard(dict.fromkeys(names, X[0]), {"sent": FLAT, "*": P()}, mesh=mesh_of(fsdp=2))
    seen = []

    def loss(params, x):
        seen.append([params[name].dtype for name in names])
        return (x @ params["trained"]).mean()

    for transform in (sx.value_and_grad, sx.evaluate):
        jax.eval_shape(transform(loss, wrt="trained", gather_dtype=jnp.bfloat16), params, X)
    assert seen == [[jnp.bfloat16, jnp.bfloat16, jnp.float32]] * 2


def paths(grads):
    return [".".join(map(str, path)) for path, _ in nnx.to_flat_state(grads)]


def gradients(model, wrt):
    return jax.eval_shape(sx.value_and_grad(lambda model, x: model(x).mean(), wrt=wrt), model, X)[1]


def test_a_string_in_wrt_is_a_glob_and_never_a_tag():
    model = two_layers()
    model.layers[0].bias.set_metadata(tag="chosen")
    assert paths(gradients(model, "layers.1.*")) == ["layers.1.bias", "layers.1.kernel"]
    assert paths(gradients(model, ["*.1.kernel", nnx.WithTag("chosen")])) == [
        "layers.0.bias",
        "layers.1.kernel",
    ]
    with pytest.raises(TrainingError, match="'chosen' matches no parameter.*'layers.1.kernel'.*WithTag"):
        gradients(model, ["*.bias", "chosen"])


def test_matching_serves_the_optimizer_too():
    model, wrt = sx.shard(two_layers(), FLAT, mesh=mesh_of(fsdp=2)), sx.matching("layers.1.*")

    @jax.jit
    def step(model):
        optimizer = nnx.Optimizer(model, sx.optimizer(optax.sgd(1.0)), wrt=wrt)
        optimizer.update(model, sx.value_and_grad(lambda model, x: model(x).mean(), wrt=wrt)(model, X)[1])
        return sx.unshard(model)

    first, second = step(model).layers
    np.testing.assert_array_equal(first.bias[...], 0)
    np.testing.assert_allclose(second.bias[...], -1 / 3, rtol=1e-6)


def test_a_global_batch_is_split_and_checked():
    mesh = mesh_of(fsdp=3, tp=2)
    batch = sx.global_batch({"x": X, "ids": np.arange(12)}, mesh, "fsdp")
    assert batch["x"].sharding.shard_shape(X.shape) == (4, 7)
    np.testing.assert_array_equal(batch["ids"], np.arange(12))
    with pytest.raises(TrainingError, match=r"rows\['x'\] has shape \(4, 7\).*multiple of 6"):
        sx.global_batch({"x": X[:4]}, mesh)
    split = sx.global_batch({"x": X[:, :6], "odd": X, "ids": np.arange(12)}, mesh, P("fsdp", "tp"))
    assert [array.sharding.shard_shape(array.shape) for array in split.values()] == [(4,), (4, 7), (4, 3)]
    with pytest.raises(TrainingError, match="no axis 'data'"):
        sx.global_batch(X, mesh, "data")
