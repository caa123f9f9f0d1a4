"""Microbatches give the result of the whole batch, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import TrainingError
from tests.meshes import mesh_of
from tests.training.odd_models import assert_close, values

X, LABELS = values(12, 3, 7, scale=1), np.random.default_rng(0).integers(0, 5, (12, 3))
MASK = np.random.default_rng(1).random((12, 3)) < 0.6


def linear():
    return nnx.Linear(7, 5, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))


def flat(model):
    return sx.shard(model, sx.Flat("fsdp"), mesh=mesh_of(fsdp=2))


def losses(model, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels)


def penalty(model):
    return (model.kernel[...] ** 2).sum()


def recurrent(model, x, labels, mask):
    cell = lambda state, column: (jnp.tanh(state + model(column)), None)  # noqa: E731
    return jax.lax.scan(cell, jnp.zeros((len(x), 5)), x.swapaxes(0, 1))[0].mean()


KNOWN = {
    "mean": lambda m, x, y, mask: losses(m, x, y).mean(),
    "sum": lambda m, x, y, mask: losses(m, x, y).sum() / 1000,
    "mean of flattened tokens": lambda m, x, y, mask: losses(m, x.reshape(-1, 7), y.ravel()).mean(),
    "sum over the number of rows": lambda m, x, y, mask: -(losses(m, x, y) * mask).sum() / len(x),
    "mean of each row's masked mean": lambda m, x, y, mask: (
        (losses(m, x, y) * mask).sum(1) / (1 + mask.sum(1))
    ).mean(),
    "two means and a penalty": lambda m, x, y, mask: losses(m, x, y).mean() + 0.1 * m(x).mean() + penalty(m),
    "a scan over time": recurrent,
    "sx.Mean and a penalty": lambda m, x, y, mask: (
        0.5 * penalty(m) + sx.Mean((losses(m, x, y) * mask).sum(), mask.sum())
    ),
    "two sx.Means": lambda m, x, y, mask: (
        sx.Mean((losses(m, x, y) * mask).sum(), mask.sum())
        - sx.Mean((m(x)[..., 0] * ~mask).sum(), (~mask).sum()) / 2
    ),
    "sx.Sum and a penalty": lambda m, x, y, mask: sx.Sum(losses(m, x, y).sum() / 100) + penalty(m),
    "sx.Mean of pairs of halves": lambda m, x, y, mask: sx.Mean(
        jnp.tanh(jnp.subtract(*jnp.split(losses(m, x, y), 2))).sum(), len(x) // 2
    ),
    "sx.Mean of halves that are reshaped and sliced": lambda m, x, y, mask: sx.Mean(
        (losses(m, x, y).reshape(2, -1, 3)[0] * losses(m, x, y)[len(x) // 2 :]).sum(), len(x) // 2
    ),
    "sx.Mean of picked logits": lambda m, x, y, mask: sx.Mean(
        m(x)[jnp.arange(len(x)), 0, y[:, 0]].sum(), len(x)
    ),
}

UNKNOWN = {
    "masked mean": lambda m, x, y, mask: (losses(m, x, y) * mask).sum() / mask.sum(),
    "mean where": lambda m, x, y, mask: losses(m, x, y).mean(where=mask),
    "root of a mean": lambda m, x, y, mask: jnp.sqrt(losses(m, x, y).mean()),
    "maximum": lambda m, x, y, mask: losses(m, x, y).max(),
    "a sum and a penalty": lambda m, x, y, mask: losses(m, x, y).sum() + penalty(m),
    "a sum and a mean": lambda m, x, y, mask: losses(m, x, y).sum() + m(x).mean(),
    "sum over the root of the rows": lambda m, x, y, mask: losses(m, x, y).sum() / len(x) ** 0.5,
    "rows scaled by their number": lambda m, x, y, mask: (jnp.tanh(losses(m, x, y) / len(x))).sum(),
    "rows weighed by their place": lambda m, x, y, mask: (
        losses(m, x, y) * jnp.arange(len(x))[:, None]
    ).mean(),
    "the first rows": lambda m, x, y, mask: losses(m, x, y)[:2].mean(),
    "pairs": lambda m, x, y, mask: jnp.subtract(*losses(m, x, y).reshape(2, -1)).mean(),
    "neighbours": lambda m, x, y, mask: (jnp.diff(losses(m, x, y), axis=0) ** 2).mean(),
    "rolled": lambda m, x, y, mask: (m(x) * jnp.roll(m(x), 1, axis=0)).mean(),
}

MEETING = {
    "centred": lambda m, x, y, mask: ((m(x) - m(x).mean(axis=0)) ** 2).sum(),
    "negatives": lambda m, x, y, mask: jax.nn.logsumexp(m(x)[:, 0] @ m(x)[:, 1].T, axis=1).sum(),
    "groups": lambda m, x, y, mask: m(x)[:, 0, 0].reshape(-1, 2).std(axis=1).sum(),
    "interleaved pairs": lambda m, x, y, mask: jnp.tanh(m(x)[0::2] - m(x)[1::2]).sum(),
    "rolled": lambda m, x, y, mask: (m(x) * jnp.roll(m(x), 1, axis=0)).sum(),
    "centred with time first": lambda m, x, y, mask: m(x.swapaxes(0, 1).reshape(-1, 7)).var(axis=0).sum(),
    "running sum": lambda m, x, y, mask: (jnp.cumsum(m(x), axis=0) ** 2).sum(),
    "a table with as many rows": lambda m, x, y, mask: (losses(m, x, y) * x[:, 0, 0][y]).sum(),
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_loss_that_can_be_put_together_is_that_of_the_whole_batch(name):
    def whole(*arguments):
        loss = KNOWN[name](*arguments)
        return getattr(loss, "value", loss)

    found = jax.jit(sx.value_and_grad(KNOWN[name], microbatches=3))(flat(linear()), X, LABELS, MASK)
    assert_close(found, jax.jit(nnx.value_and_grad(whole))(linear(), X, LABELS, MASK))


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_scalar_that_cannot_is_refused(name):
    with pytest.raises(TrainingError, match=r"sx\.Mean"):
        jax.eval_shape(sx.value_and_grad(UNKNOWN[name], microbatches=3), flat(linear()), X, LABELS, MASK)


@pytest.mark.parametrize("name", MEETING)
def test_rows_that_are_seen_to_meet_are_refused_in_a_mean_too(name):
    loss = lambda *arguments: sx.Mean(MEETING[name](*arguments), len(arguments[1]))  # noqa: E731
    with pytest.raises(TrainingError, match="rows of the batch meet"):
        jax.eval_shape(sx.value_and_grad(loss, microbatches=3), flat(linear()), X, LABELS, MASK)


def test_halves_that_the_parts_do_not_divide_and_a_penalty_within_a_total_are_refused():
    def halves(model, x):
        return sx.Mean(jnp.tanh(model(x)[: len(x) // 2] - model(x)[-(len(x) // 2) :]).sum(), len(x) // 2)

    with pytest.raises(TrainingError, match="rows of the batch meet"):
        jax.eval_shape(sx.value_and_grad(halves, microbatches=4), flat(linear()), X)
    within = sx.value_and_grad(lambda model, x: sx.Sum(model(x).sum() + penalty(model)), microbatches=2)
    with pytest.raises(TrainingError, match="Add it outside"):
        jax.eval_shape(within, flat(linear()), X)


@pytest.mark.parametrize("result", [jnp.ravel, lambda y: y / len(y)], ids=["flattened", "scaled"])
def test_results_that_cannot_be_joined_row_by_row_are_refused(result):
    with pytest.raises(TrainingError, match="one entry for each row"):
        jax.eval_shape(sx.evaluate(lambda model, x: result(model(x)), microbatches=2), flat(linear()), X)


def test_fp8_layers_and_a_head_in_blocks_take_microbatches():
    def loss(model, x, labels):
        head = lambda hidden: hidden @ jnp.ones((5, 50_000))  # noqa: E731
        scores = sx.log_probs(nnx.Sequential(head), sx.nn.with_fp8(model)(x), labels)
        return sx.Mean(scores.sum(), scores.size)

    assert jax.eval_shape(sx.value_and_grad(loss, microbatches=2), flat(linear()), X, LABELS)[0].shape == ()


def test_microbatches_of_one_row_are_understood_too():
    found = jax.jit(sx.value_and_grad(KNOWN["mean"], microbatches=12))(flat(linear()), X, LABELS, MASK)
    assert_close(found, jax.jit(nnx.value_and_grad(KNOWN["mean"]))(linear(), X, LABELS, MASK))


def test_metrics_and_sown_values_are_those_of_the_whole_batch():
    def metrics(model, x):
        y = model(x)
        model.sow(nnx.Intermediate, "outputs", y)
        return {
            "sum": y.sum(axis=(0, 1)),
            "count": (y > 0).sum(),
            "mean": y.mean(),
            "turned": y.T,
            "norm": penalty(model),
        }

    model, reference = flat(linear()), linear()
    assert_close(nnx.jit(sx.evaluate(metrics, microbatches=4))(model, X), metrics(reference, X))
    assert_close(model, reference)
    with pytest.raises(TrainingError, match=r"aux\['largest'\].*sx\.Max"):
        sx.evaluate(lambda model, x: {"largest": model(x).max()}, microbatches=2)(flat(linear()), X)


def test_a_count_that_is_drawn_at_random_weighs_its_own_microbatch():
    def loss(model, x, rngs):
        mask = jax.random.bernoulli(rngs(), 0.5, x.shape[:2])
        return sx.Mean((model(x)[..., 0] * mask).sum(), mask.sum()) + penalty(model), mask

    gradients = sx.value_and_grad(loss, has_aux=True, microbatches=3)
    (value, mask), grads = nnx.jit(gradients)(flat(linear()), X, nnx.Rngs(0))
    whole = lambda model: model(X)[..., 0].mean(where=np.asarray(mask)) + penalty(model)  # noqa: E731
    assert_close((value, grads), nnx.value_and_grad(whole)(linear()))


@pytest.mark.parametrize("run", [sx.value_and_grad, sx.evaluate])
def test_a_row_that_is_split_along_its_length_is_not_cut_into_microbatches(run):
    def loss(model, x):
        heads = model(x)[:, :, None]
        return sx.Mean(sx.attention(heads, heads, heads).sum(), x.size)

    step = run(loss, batch_spec=jax.P(None, "fsdp"), microbatches=2)
    with pytest.raises(TrainingError, match="would cut its axis 1.*name a mesh axis for them"):
        jax.eval_shape(step, flat(linear()), values(2, 4, 7))


def test_attention_over_packed_rows_takes_microbatches():
    def loss(model, x, segments):
        heads = model(x)[:, :, None]
        return sx.attention(heads, heads, heads, segments).mean()

    found = jax.jit(sx.value_and_grad(loss, microbatches=2))(flat(linear()), X, LABELS)
    assert_close(found, jax.jit(nnx.value_and_grad(loss))(linear(), X, LABELS))
