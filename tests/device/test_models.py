"""Decoding and training in bfloat16 with every kernel, against the same weights in float32 and plain XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import shardax as sx
from tests.meshes import mesh_of

pytestmark = pytest.mark.filterwarnings("ignore:A packed product on a TPU")

_SHARED = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512}
_SHARED |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 64}  # so none nearly ties
CONFIGS = {
    "window": _SHARED | {"model_type": "mistral", "sliding_window": 24},
    "experts": _SHARED | _EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]},
}
TOKENS = np.random.default_rng(0).integers(0, 512, (8, 65), np.int32)


def created(name):
    """With larger weights than a fresh model's, whose attention is too even to show a wrong score."""
    model = sx.models.create(CONFIGS[name], dtype=jnp.bfloat16)
    return jax.tree.map(lambda weight: weight * 4 if weight.ndim > 1 else weight, model)


def in_float32(name, model):
    like = sx.models.abstract(CONFIGS[name], dtype=jnp.float32)
    leaves = jax.tree.leaves(sx.dequantize(model, jnp.float32))
    model = jax.tree.structure(like).unflatten(leaf.astype(jnp.float32) for leaf in leaves)
    model.attention = "blockwise"
    return model


def loss_fn(model, tokens):
    logits = model(tokens[:, :-1], segment_ids=np.arange(64) // 40).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def sharded(tree, layouts):
    return sx.shard(tree, layouts, mesh=mesh_of(fsdp=2 if jax.device_count() % 2 == 0 else 1))


@pytest.mark.parametrize("name", CONFIGS)
def test_each_decoded_token_is_the_best_or_within_rounding_of_it(name):
    model = sx.quantize(created(name), sx.Affine())
    prompts = TOKENS[:2, :20]
    new = np.array(sx.generate(model, prompts.tolist(), max_new_tokens=40, stop_tokens=()))
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(lambda model, tokens: model(tokens))(
            in_float32(name, model), np.hstack([prompts, new])
        )
    logits = np.asarray(logits)[:, 19:-1]
    shortfall = logits.max(-1) - np.take_along_axis(logits, new[..., None], -1)[..., 0]
    assert shortfall.max() < 0.15 * logits.std()


def test_gradients_under_flat_fsdp():
    model = created("experts")
    loss, grads = jax.jit(sx.value_and_grad(loss_fn))(sharded(model, sx.Flat("fsdp")), TOKENS)
    with jax.default_matmul_precision("highest"):
        exact_loss, exact = nnx.jit(nnx.value_and_grad(loss_fn))(in_float32("experts", model), TOKENS)
    np.testing.assert_allclose(loss, exact_loss, rtol=5e-3)
    for (path, want), got in zip(
        jax.tree.leaves_with_path(exact), jax.tree.leaves(sx.unshard(grads)), strict=True
    ):
        assert np.linalg.norm(np.asarray(got, np.float32) - want) < 0.06 * np.linalg.norm(want), path


@pytest.mark.extended
def test_lora_learns_on_packed_weights():
    base = sharded(sx.quantize(created("window"), sx.Affine()), sx.Flat("fsdp"))
    model = sx.nn.add_lora(base, ["*.v_proj", "*.down_proj"], rank=4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, TOKENS)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(8)]
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.extended
def test_moments_in_host_memory_train_as_those_on_the_device():
    @jax.jit
    def step(state):
        loss, grads = sx.value_and_grad(loss_fn)(state["model"], TOKENS)
        state["optimizer"].update(state["model"], grads)
        return state, loss

    def trained(moments):
        model, losses = created("window"), []
        optimizer = nnx.Optimizer(model, sx.optimizer(optax.adam(1e-3), model), wrt=nnx.Param)
        state = sharded(
            {"model": model, "optimizer": optimizer}, {"optimizer.*": moments, "*": sx.Flat("fsdp")}
        )
        for _ in range(3):
            state, loss = step(state)
            losses.append(loss)
        return losses, {
            leaf.sharding.memory_kind for leaf in jax.tree.leaves(state["optimizer"]) if leaf.ndim
        }

    losses, memories = trained(sx.InMemory("host", sx.Flat("fsdp")))
    assert memories == {"pinned_host"} and losses[-1] < losses[0] - 0.1
    np.testing.assert_allclose(losses, trained(sx.Flat("fsdp"))[0], rtol=5e-3)
