import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import TrainingError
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
@pytest.mark.parametrize("whole_batch", [True, False])
def test_dropout_masks_differ_between_devices_microbatches_and_steps(microbatches, whole_batch):
    model, x = sharded(Dropping()), np.ones((4 * microbatches, 64), np.float32)
    step = nnx.jit(
        sx.value_and_grad(dropped, has_aux=True, microbatches=microbatches, whole_batch=whole_batch)
    )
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
@pytest.mark.parametrize("whole_batch", [True, False])
def test_a_key_that_the_model_splits_itself_advances(make, world, microbatches, whole_batch):
    def loss(model, x):
        model.key[...], own = jax.random.split(model.key[...])
        noise = jax.random.normal(own, x.shape)
        return (noise * model.gain[...]).mean(), noise

    model = Dropping()
    model.key = nnx.Variable(make(0))
    model, x = sharded(model, world), np.ones((world * microbatches, 64), np.float32)
    step = nnx.jit(sx.value_and_grad(loss, has_aux=True, microbatches=microbatches, whole_batch=whole_batch))
    assert distinct_rows(step(model, x)[0][1], step(model, x)[0][1]) == 2 * len(x)


def test_microbatches_of_a_batch_that_is_not_split_are_refused():
    step = sx.evaluate(lambda gain, x: sx.Sum(x.sum()), batch_spec=jax.P(), microbatches=2)
    with pytest.raises(TrainingError, match="No argument of the loss has rows"):
        jax.eval_shape(step, sharded(jnp.ones(8)), np.ones((4, 2), np.float32))


def test_any_number_of_devices_draws_the_masks_that_flax_draws():
    x = np.ones((2, 64), np.float32)
    result = sx.value_and_grad(dropped, has_aux=True)(sharded(Dropping(), 3), x)
    assert_close(result, nnx.value_and_grad(dropped, has_aux=True)(Dropping(), x))


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey, nnx.Rngs])
@pytest.mark.parametrize("options", [{"whole_batch": False}, {"microbatches": 2}], ids=str)
def test_a_key_among_the_arguments_differs_for_each_part_of_the_batch(make, options):
    def loss(gain, x, key):
        noise = jax.random.normal(key() if callable(key) else key, x.shape)
        return (noise * gain).mean(), noise

    key = make(0)
    (_, noise), _ = sx.value_and_grad(loss, has_aux=True, **options)(
        sharded(jnp.ones(8), 2), np.ones((2, 8)), key
    )
    assert distinct_rows(noise) == 2
    assert not callable(key) or key.default.count[...] == options.get("microbatches", 1)


class Normed(nnx.Module):
    def __init__(self, axis_name):
        self.kernel = nnx.Param(values(5, 7))
        self.norm = nnx.BatchNorm(7, axis_name=axis_name, rngs=nnx.Rngs(0))


def normed(model, x):
    return jnp.sin(model.norm(x @ model.kernel[...]) + 1).mean()


@pytest.mark.parametrize("axis_name", [None, "fsdp"])
def test_batch_statistics_equal_one_device(axis_name):
    model, reference, x = sharded(Normed(axis_name)), Normed(None), values(12, 5, scale=1)
    assert_close(
        nnx.jit(sx.value_and_grad(normed, whole_batch=axis_name is None))(model, x),
        nnx.jit(nnx.value_and_grad(normed))(reference, x),
    )
    assert_close(model, reference)
    assert np.any(reference.norm.mean[...])


def test_batch_statistics_of_one_device_s_rows_are_refused_and_left_alone():
    model = sharded(Normed(None))
    with pytest.raises(TrainingError, match=r"model.norm.mean.*axis_name=\('fsdp',\)"):
        sx.value_and_grad(normed, whole_batch=False)(model, values(12, 5))
    assert not np.any(model.norm.mean[...])


def test_a_flat_variable_that_the_loss_updates_stays_flat():
    class Tally(nnx.Variable):
        pass

    model = nnx.Dict(gain=nnx.Param(values(5)), seen=Tally(jnp.ones(5)))

    def loss(model, x):
        model.seen[...] += x.sum(axis=0)
        return (x @ model.gain[...]).mean()

    model, x = sharded(model), values(8, 5)
    sx.value_and_grad(loss, microbatches=2)(model, x)
    assert model.seen[...].buffer.shape == (8,)
    assert_close(sx.unshard(model).seen[...], 1 + x.sum(axis=0))


@pytest.mark.parametrize("world", [4, 3])
def test_whatever_the_loss_does_to_its_model_is_done_as_under_flax(world):
    def loss(model, x):
        model.sow(nnx.Intermediate, "inputs", x)
        model.gain[...] = jnp.clip(model.gain[...] * x.std(axis=0), 0, 0.25)
        model.total = model.total + x.max()
        model.count.set_value(model.count[...] + 0.5)
        model.label = "seen"
        del model.spare
        return (model.gain[...] * x).mean()

    def make():
        model = Dropping()
        model.total, model.count, model.spare = jnp.zeros(()), nnx.BatchStat(jnp.int32(0)), nnx.BatchStat(1.0)
        return model

    model, reference, x = sharded(make(), world), make(), values(8, 64)
    assert_close(nnx.jit(sx.value_and_grad(loss))(model, x), nnx.jit(nnx.value_and_grad(loss))(reference, x))
    assert_close(model, reference)
    assert model.label == "seen" and model.gain[...].addressable_shards[0].data.size == -(-64 // world)


def test_a_narrow_gather_does_not_round_the_master_weights_that_an_assignment_leaves_alone():
    def loss(model, x):
        model.kernel[...] = jnp.minimum(model.kernel[...], 0.25)
        return (x @ model.kernel[...]).mean()

    model = sharded(Normed(None))
    nnx.jit(sx.value_and_grad(loss, gather_dtype=jnp.bfloat16))(model, values(12, 5))
    np.testing.assert_array_equal(sx.unshard(model).kernel[...], np.minimum(values(5, 7), 0.25))


@pytest.mark.parametrize("options", [{}, {"microbatches": 2}], ids=str)
def test_a_callback_runs_once_for_each_call_of_the_loss(options):
    calls = []

    def loss(model, x):
        outputs = jnp.tanh(x @ model.kernel[...])
        jax.debug.callback(calls.append, outputs.sum())
        return sx.Mean(outputs.sum(), (x > 0).sum()) + model.kernel[...].sum()

    jax.block_until_ready(
        jax.jit(sx.value_and_grad(loss, **options))(sharded(Normed(None), 2), values(12, 5))
    )
    jax.effects_barrier()
    assert len(calls) == options.get("microbatches", 1)


def test_weights_that_a_transformation_of_nnx_hands_back_count_as_unchanged():
    def loss(model, x):
        branch = lambda model, x: jnp.sin(x @ model.kernel[...])  # noqa: E731
        return nnx.cond(x.sum() > 0, branch, nnx.jit(nnx.remat(branch)), model, x).mean()

    model = sharded(Normed(None))
    before = model.kernel.get_raw_value()
    found = sx.value_and_grad(loss)(model, values(12, 5))
    assert model.kernel.get_raw_value() is before
    assert_close(found, nnx.value_and_grad(loss)(Normed(None), values(12, 5)))


def test_a_layer_that_is_named_like_a_collection_gets_a_gradient():
    params = {"cache": {"kernel": values(4)}, "head": {"kernel": values(4, seed=1)}}
    loss = lambda p, x, sizes: (x * p["cache"]["kernel"] * p["head"]["kernel"]).mean() * sizes[0]  # noqa: E731
    arguments = (values(4, 4), np.uint32([3, 4]))  # two uint32 that are no key
    for options in ({}, {"whole_batch": False}, {"microbatches": 2}):
        assert_close(
            sx.value_and_grad(loss, **options)(sharded(params), *arguments),
            jax.value_and_grad(loss)(params, *arguments),
        )


def test_a_model_s_own_checkpoint_is_kept():
    def loss(model, x):
        return nnx.remat(lambda model, x: jnp.sin(jnp.sin(x @ model.kernel[...])))(model, x).mean()

    model, x = sharded(Normed(None)), values(12, 5)
    step = jax.jit(sx.value_and_grad(loss))
    assert_close(step(model, x), jax.jit(nnx.value_and_grad(loss))(Normed(None), x))
    assert step.lower(model, x).as_text().count("stablehlo.sine") == 3  # the inner one runs again


@pytest.mark.parametrize("options", [{"whole_batch": False}, {"microbatches": 4}], ids=str)
def test_parts_of_a_batch_may_not_share_the_draws_for_their_rows(options):
    def step(params, x, key, for_rows):
        def loss(params, x):
            return (params * x * jax.random.bernoulli(key, shape=x.shape[not for_rows :])).mean()

        return sx.value_and_grad(loss, **options)(params, x)

    trace = jax.jit(step, static_argnums=3).trace
    arguments = (sharded(values(5)), values(8, 5), jax.random.key(0))
    trace(*arguments, False)
    with pytest.raises(TrainingError, match="Pass the key as an argument"):
        trace(*arguments, True)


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
