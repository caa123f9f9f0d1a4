import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ShardaxWarning, TrainingError
from tests.meshes import mesh_of
from tests.training.odd_models import assert_close, values


def sharded(model, world=4):
    return sx.shard(model, sx.Flat("fsdp"), mesh=mesh_of(fsdp=world))


class Dropping(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(64))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def dropped(model, x):
    outputs = model.dropout(x * model.gain[...])
    return outputs.mean(), outputs


def distinct_rows(*arrays):
    return len(np.unique(np.concatenate(arrays), axis=0))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_dropout_masks_differ_between_devices_microbatches_and_steps(microbatches):
    model, x = sharded(Dropping()), np.ones((4 * microbatches, 64), np.float32)
    step = nnx.jit(sx.value_and_grad(dropped, has_aux=True, microbatches=microbatches))
    (_, first), grads = step(model, x)
    (_, second), _ = step(model, x)
    assert distinct_rows(first, second) == 8 * microbatches
    assert model.dropout.rngs.count[...] == 2 * microbatches
    assert_close(sx.unshard(grads)["gain"][...], np.mean(first, axis=0) / 64)


def test_the_counters_of_a_stack_of_two_layers_advance():
    stack = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))
    model = Dropping()
    model.dropout = stack

    def loss(model, x):
        return nnx.vmap(lambda dropout: dropout(x * model.gain[...]))(model.dropout).mean()

    model = sharded(model)
    sx.value_and_grad(loss)(model, np.ones((4, 64), np.float32))
    assert model.dropout.rngs.count[...].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("make", "world", "microbatches"),
    [(jax.random.key, 1, 1), (jax.random.key, 2, 2), (jax.random.PRNGKey, 2, 1)],
)
def test_a_key_that_the_model_splits_itself_advances(make, world, microbatches):
    def loss(model, x):
        model.key[...], own = jax.random.split(model.key[...])
        noise = jax.random.normal(own, x.shape)
        return (noise * model.gain[...]).mean(), noise

    model = Dropping()
    model.key = nnx.Variable(make(0))
    model, x = sharded(model, world), np.ones((world * microbatches, 64), np.float32)
    step = nnx.jit(sx.value_and_grad(loss, has_aux=True, microbatches=microbatches))
    assert distinct_rows(step(model, x)[0][1], step(model, x)[0][1]) == 2 * len(x)


def test_microbatches_of_a_batch_that_is_not_split_warn():
    step = sx.evaluate(lambda gain, x: sx.Sum(x.sum()), batch_spec=jax.P(), microbatches=2)
    with pytest.warns(ShardaxWarning, match="whole batch again"):
        jax.eval_shape(step, sharded(jnp.ones(8)), np.ones((4, 2), np.float32))


def test_one_device_draws_the_masks_that_flax_draws():
    x = np.ones((2, 64), np.float32)
    result = sx.value_and_grad(dropped, has_aux=True)(sharded(Dropping(), 1), x)
    assert_close(result, nnx.value_and_grad(dropped, has_aux=True)(Dropping(), x))


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, nnx.Rngs])
def test_a_key_among_the_arguments_differs_on_each_device(make):
    def loss(gain, x, key):
        noise = jax.random.normal(key() if callable(key) else key, x.shape)
        return (noise * gain).mean(), noise

    key = make(0)
    (_, noise), _ = sx.value_and_grad(loss, has_aux=True)(sharded(jnp.ones(8), 2), np.ones((2, 8)), key)
    assert distinct_rows(noise) == 2
    assert not callable(key) or key.default.count[...] == 1


class Normed(nnx.Module):
    def __init__(self, axis_name):
        self.kernel = nnx.Param(values(5, 7))
        self.norm = nnx.BatchNorm(7, axis_name=axis_name, rngs=nnx.Rngs(0))


def normed(model, x):
    return jnp.sin(model.norm(x @ model.kernel[...]) + 1).mean()


def test_batch_statistics_over_the_batch_axis_equal_one_device():
    model, reference, x = sharded(Normed("fsdp")), Normed(None), values(12, 5, scale=1)
    assert_close(
        nnx.jit(sx.value_and_grad(normed))(model, x), nnx.jit(nnx.value_and_grad(normed))(reference, x)
    )
    assert_close(model, reference)
    assert np.any(reference.norm.mean[...])


def test_batch_statistics_of_one_device_s_rows_are_refused_and_left_alone():
    model = sharded(Normed(None))
    with pytest.raises(TrainingError, match=r"model.norm.mean.*axis_name=\('fsdp',\)"):
        sx.value_and_grad(normed)(model, values(12, 5))
    assert not np.any(model.norm.mean[...])


def test_a_flat_variable_that_the_loss_updates_stays_flat():
    class Tally(nnx.Variable):
        pass

    model = nnx.Dict(gain=nnx.Param(values(5)), seen=Tally(jnp.ones(5)))

    def loss(model, x):
        model.seen[...] += jax.lax.psum(x.sum(axis=0), "fsdp")
        return (x @ model.gain[...]).mean()

    model, x = sharded(model), values(8, 5)
    sx.value_and_grad(loss, microbatches=2)(model, x)
    assert model.seen.shape == (8,)
    assert_close(sx.unshard(model).seen[...], 1 + x.sum(axis=0))


def test_a_new_variable_is_refused():
    def loss(model, x):
        model.inputs = nnx.Intermediate(x)
        return dropped(model, x)[0]

    with pytest.raises(TrainingError, match=r"added the Variable model.inputs.*nnx.pop"):
        sx.value_and_grad(loss)(sharded(Dropping()), np.ones((4, 64), np.float32))


def test_a_weight_that_the_loss_sets_from_the_batch_is_refused():
    def loss(model, x):
        model.gain[...] = jax.lax.pmean(x.std(axis=0), "fsdp")
        return dropped(model, x)[0]

    with pytest.raises(TrainingError, match=r"assigns to the weight model\.gain"):
        sx.value_and_grad(loss)(sharded(Dropping()), np.ones((4, 64), np.float32))


def test_a_model_s_own_checkpoint_is_kept():
    def loss(model, x):
        return nnx.remat(lambda model, x: jnp.sin(jnp.sin(x @ model.kernel[...])))(model, x).mean()

    model, x = sharded(Normed(None)), values(12, 5)
    step = jax.jit(sx.value_and_grad(loss))
    assert_close(step(model, x), jax.jit(nnx.value_and_grad(loss))(Normed(None), x))
    assert step.lower(model, x).as_text().count("stablehlo.sine") == 3  # the inner one runs again


def test_a_key_that_the_loss_closes_over_warns_only_if_it_draws_for_the_rows():
    def step(params, x, key, shape):
        loss = lambda params, x: (params * x * jax.random.bernoulli(key, shape=shape)).mean()  # noqa: E731
        return sx.value_and_grad(loss)(params, x)

    trace = jax.jit(step, static_argnums=3).trace
    arguments = (sharded(values(5)), values(8, 5), jax.random.key(0))
    trace(*arguments, (5,))
    with pytest.warns(ShardaxWarning, match="Pass the key as an argument"):
        trace(*arguments, (2, 5))


def test_python_numbers_are_trained_and_updated_outside_jit_too():
    def loss(model, x):
        model.calls.set_value(model.calls.get_value() + 1)
        return (model.gain.get_value() * model.scale.get_value() * x).mean()

    layers = {"gain": nnx.Param(jnp.ones(5)), "scale": nnx.Param(2.0), "calls": nnx.BatchStat(0)}
    model, x = nnx.Dict(layers | {"gain": sharded(layers["gain"])}), values(8, 5)
    _, grads = sx.value_and_grad(loss)(model, x)
    assert model.calls.get_value() == 1
    assert_close(grads["scale"].get_value(), x.mean())
    _, grads = sx.value_and_grad(lambda tree, x: (tree[0] * tree[1] * x).mean())(
        [sharded(jnp.ones(5)), 2.0], x
    )
    assert_close(grads[1], x.mean())


@pytest.mark.parametrize(
    ("start", "message"),
    [(nnx.BatchStat(jnp.int32(0)), "floats in model.total"), (jnp.zeros(()), "model.total")],
)
def test_an_update_that_would_be_truncated_or_lost_is_refused(start, message):
    def loss(model, x):
        total = model.total[...] + jax.lax.psum(x.sum(), "fsdp")
        if isinstance(model.total, nnx.Variable):
            model.total.set_value(total)
        else:
            model.total = total
        return (model.gain[...] * x).mean()

    model = nnx.Dict(gain=sharded(nnx.Param(jnp.ones(5))), total=start)
    with pytest.raises(TrainingError, match=message):
        sx.value_and_grad(loss)(model, values(8, 5))
