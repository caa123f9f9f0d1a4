import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import ConfigError, ShapeMismatchError
from shardax.parallel import token_blocks
from tests.meshes import mesh_of
from tests.training.odd_models import assert_close, values

VOCAB, FEATURES = 104, 32
TARGETS = np.random.default_rng(0).integers(0, VOCAB, (2, 23))
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(token_blocks, "CPU_BLOCK", 10 * VOCAB)


def plain(logits):
    return -optax.softmax_cross_entropy_with_integer_labels(logits, TARGETS)


def with_gradients(scores, *arguments):
    return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(scores(*a)).mean(), (0, 1)))(*arguments)


HEADS = {
    "kernel": (lambda: values(FEATURES, VOCAB) / 4, lambda kernel, x: x @ kernel),
    "linear": (lambda: nnx.Linear(FEATURES, VOCAB, rngs=nnx.Rngs(0)), lambda linear, x: linear(x)),
    "tied": (lambda: nnx.Embed(VOCAB, FEATURES, rngs=nnx.Rngs(0)), lambda embed, x: embed.attend(x)),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "tied" else slow) for name in HEADS])
def test_blocks_give_the_plain_cross_entropy_and_its_gradients(name):
    make, logits = HEADS[name]
    arguments = make(), values(2, 23, FEATURES)
    found = with_gradients(lambda head, x: sx.log_probs(head, x, TARGETS), *arguments)
    assert_close(found, with_gradients(lambda head, x: plain(logits(head, x)), *arguments))


@slow
def test_a_function_may_close_over_a_packed_head():
    packed = sx.quantize(np.asarray(values(FEATURES, VOCAB)), sx.Affine(4, 32))

    def ours(cap, x):
        return sx.log_probs(lambda x: cap * jnp.tanh(sx.matmul(x, packed) / cap), x, TARGETS)

    arguments = jnp.float32(3), values(2, 23, FEATURES)
    expected = with_gradients(
        lambda cap, x: plain(cap * jnp.tanh(x @ sx.dequantize(packed) / cap)), *arguments
    )
    assert_close(with_gradients(ours, *arguments), expected)
    assert_close(sx.log_probs(packed, arguments[1], TARGETS), plain(arguments[1] @ sx.dequantize(packed)))


def test_a_method_scores_with_its_present_weights():
    embed, x = nnx.Embed(VOCAB, FEATURES, rngs=nnx.Rngs(0)), values(2, 23, FEATURES)
    sx.log_probs(embed.attend, x, TARGETS)
    embed.embedding[...] *= 2
    assert_close(sx.log_probs(embed.attend, x, TARGETS), plain(embed.attend(x)))


@slow
@pytest.mark.parametrize("kind", ["linen", "equinox"])
def test_the_head_may_be_a_module_that_is_more_than_arrays(kind):
    def head(kernel):
        if kind == "linen":
            return linen.Dense(VOCAB, use_bias=False).bind({"params": {"kernel": kernel}})
        return eqx.Partial(jnp.tensordot, b=kernel, axes=1)

    arguments = values(FEATURES, VOCAB) / 4, values(2, 23, FEATURES)
    assert_close(sx.log_probs(head(arguments[0]), arguments[1], TARGETS), plain(arguments[1] @ arguments[0]))
    found = with_gradients(lambda kernel, x: sx.log_probs(head(kernel), x, TARGETS), *arguments)
    assert_close(found, with_gradients(lambda kernel, x: plain(x @ kernel), *arguments))


@slow
@pytest.mark.parametrize("shape", [(2, 23), (46,)])
def test_a_function_may_close_over_weights_on_explicit_axes(shape):
    kernel, x, mesh = values(FEATURES, VOCAB) / 4, values(*shape, FEATURES), mesh_of(True, fsdp=2)
    found = with_gradients(
        lambda kernel, x: sx.log_probs(lambda x: x @ kernel, x, TARGETS.reshape(shape)),
        sx.shard(kernel, P(), mesh=mesh),
        sx.global_batch(x, mesh),
    )
    assert_close(found, with_gradients(lambda kernel, x: plain(x.reshape(2, 23, -1) @ kernel), kernel, x))


@slow
@pytest.mark.parametrize("explicit", [False, True])
def test_a_split_vocabulary_is_never_gathered(explicit):
    kernel, x = values(FEATURES, VOCAB) / 4, np.asarray(values(2, 23, FEATURES))
    split = sx.shard(kernel, P(None, "tp"), mesh=mesh_of(explicit, tp=4))
    step = jax.jit(jax.value_and_grad(lambda kernel: sx.log_probs(kernel, x, TARGETS).mean()))
    with jax.set_mesh(split.sharding.mesh):
        compiled = step.lower(split).compile()
    assert_close(compiled(split), jax.value_and_grad(lambda kernel: plain(x @ kernel).mean())(kernel))
    assert f",{VOCAB // 4}]" in compiled.as_text() and f",{VOCAB}]" not in compiled.as_text()


def test_only_a_block_of_logits_exists_and_gradients_sum_in_float32():
    kernel, x = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((FEATURES, VOCAB), (2, 23, FEATURES))
    )
    text = jax.jit(jax.grad(lambda *a: sx.log_probs(*a, TARGETS).sum())).lower(kernel, x).as_text()
    assert f"<2x5x{VOCAB}x" in text and f"x23x{VOCAB}x" not in text and f"5x2x5x{VOCAB}x" not in text
    assert any(f"<{FEATURES}x{VOCAB}xf32>" in line for line in text.splitlines() if "stablehlo.add" in line)


@pytest.mark.parametrize(
    ("argnums", "keep_logits", "products"), [((0, 1), False, 4), ((0, 1), True, 3), (1, False, 2)]
)
def test_logits_are_computed_again_only_for_a_trained_head_that_does_not_keep_them(
    argnums, keep_logits, products
):
    arguments = values(FEATURES, VOCAB) / 4, values(2, 23, FEATURES)

    def gradients_of(scores):
        return jax.jit(jax.value_and_grad(lambda *arguments: jnp.sin(scores(*arguments)).mean(), argnums))

    ours = gradients_of(lambda kernel, x: sx.log_probs(kernel, x, TARGETS, keep_logits=keep_logits))
    compiled = ours.lower(*arguments).compile()
    assert compiled.as_text().count(" dot(") == products
    assert_close(compiled(*arguments), gradients_of(lambda kernel, x: plain(x @ kernel))(*arguments))


def test_a_head_in_flat_shards_keeps_no_logits_either():
    head = sx.shard(nnx.Linear(FEATURES, VOCAB, rngs=nnx.Rngs(0)), sx.Flat("fsdp"), mesh=mesh_of(fsdp=2))
    step = jax.jit(sx.value_and_grad(lambda head, x, targets: sx.log_probs(head, x, targets).mean()))

    def temporaries(length):
        compiled = step.lower(head, values(2, length, FEATURES), np.zeros((2, length), np.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(2000) - temporaries(1000) < 1000 * VOCAB * 4


def test_a_frozen_head_has_second_derivatives():
    kernel, x = values(FEATURES, VOCAB) / 4, values(2, 23, FEATURES)

    def curvature(scores):
        return jax.jit(jax.grad(lambda x: jnp.square(jax.grad(lambda x: scores(x).sum())(x)).sum()))(x)

    assert_close(
        curvature(lambda x: sx.log_probs(kernel, x, TARGETS)), curvature(lambda x: plain(x @ kernel))
    )


def test_negative_targets_are_ignored_and_traced_ones_past_the_vocabulary_are_nan():
    def scores(x, targets):
        return sx.log_probs(np.eye(3, dtype=np.float32), x, targets)

    x, targets = np.zeros((3, 3), np.float32), np.array([1, -100, 3])
    found, gradient = jax.jit(lambda t: (scores(x, t), jax.grad(lambda x: scores(x, t)[1])(x)))(targets)
    np.testing.assert_allclose(found, [-np.log(3), 0, np.nan], rtol=1e-6)
    assert not np.any(gradient)


@pytest.mark.parametrize(
    ("head", "targets", "error", "message"),
    [
        (np.eye(3), [0, 3], ConfigError, "target 3 is outside the vocabulary, 0 to 2"),
        (np.eye(3), [0], ShapeMismatchError, r"shape \(1,\)"),
        (np.eye(3), [0.0, 1.0], ConfigError, "integer"),
        (np.ones((4, 3)), [0, 1], ShapeMismatchError, "transposed"),
        ({"kernel": np.eye(3)}, [0, 1], ConfigError, "must be a kernel"),
    ],
)
def test_bad_arguments_are_refused(head, targets, error, message):
    with pytest.raises(error, match=message):
        sx.log_probs(head, np.ones((2, 3)), targets)
