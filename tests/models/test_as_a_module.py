"""The decoder is an ordinary module: what its layers update or sow is kept, and other tools see inside it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import TrainingError
from shardax.parallel import token_blocks
from tests.meshes import mesh_of
from tests.training.odd_models import assert_close

CONFIG = {"model_type": "llama", "vocab_size": 32, "hidden_size": 16, "intermediate_size": 24}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = np.random.default_rng(0).integers(0, 32, (4, 6))
FLAT = sx.Flat("fsdp")


def loss(model, tokens):
    return -model.log_probs(tokens[:, :-1], tokens[:, 1:]).mean()


class Observer(nnx.Module):
    """Scales a layer's input by the largest that it has seen, so rows meet in it."""

    def __init__(self, inner):
        self.inner, self.largest = inner, nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.largest[...] = jnp.maximum(self.largest[...], abs(x).max())
        return self.inner(x / self.largest[...])


def observed():
    model = sx.models.create(CONFIG)
    for block in model.layers:
        block.mlp.down_proj = Observer(block.mlp.down_proj)
    model.lm_head = Observer(model.lm_head)
    return model


def by_hand(model, tokens):
    """The largest input of the first observer, without the decoder's own loop."""
    plain = sx.models.create(CONFIG)
    _, seen = nnx.capture(plain, nnx.Intermediate, method_outputs=nnx.Intermediate)(tokens[:, :-1])
    gate, up = (seen["layers"][0]["mlp"][name]["__call__"][0] for name in ("gate_proj", "up_proj"))
    return abs(jax.nn.silu(gate) * up).max()


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_state_in_its_layers_advances_as_on_one_device(explicit, monkeypatch):
    monkeypatch.setattr(token_blocks, "CPU_BLOCK", 64)  # a loop over blocks of tokens would lose it too
    model, reference = sx.shard(observed(), FLAT, mesh=mesh_of(explicit, fsdp=2)), observed()
    assert_close(
        nnx.jit(sx.value_and_grad(loss))(model, TOKENS), nnx.jit(nnx.value_and_grad(loss))(reference, TOKENS)
    )
    assert_close(model, reference)
    assert_close(model.layers[0].mlp.down_proj.largest[...], by_hand(model, TOKENS))
    assert model.layers[1].mlp.down_proj.largest[...] > 0 and model.lm_head.largest[...] > 0


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_a_direct_call_advances_it_too(explicit):
    model, reference = sx.shard(observed(), FLAT, mesh=mesh_of(explicit, fsdp=3)), observed()
    assert_close(model(TOKENS), reference(TOKENS))
    assert_close(model, reference)
    assert model.layers[1].mlp.down_proj.largest[...] > 0


@pytest.mark.slow
def test_capture_sees_each_layer_under_a_step():
    def captured(model, tokens):
        logits, seen = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(tokens)
        return logits, [seen["layers"][index]["self_attn"]["o_proj"]["__call__"][0] for index in range(2)]

    model = sx.models.create(CONFIG)
    logits, outputs = jax.jit(sx.evaluate(captured))(sx.shard(model, FLAT, mesh=mesh_of(fsdp=2)), TOKENS)
    assert_close((logits, outputs), captured(model, TOKENS))
    assert_close(logits, model(TOKENS))
    assert not np.allclose(*outputs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_qwix_quantizes_and_adapts_the_layers_that_it_is_asked_to():
    plain = sx.models.create(CONFIG)
    before = plain(TOKENS)
    rule = qwix.QtRule(module_path=r"layers/1/mlp/.*", weight_qtype="int4", act_qtype="int8")
    quantized = qwix.quantize_model(plain, qwix.QtProvider([rule]), TOKENS)
    assert 0 < np.abs(quantized(TOKENS) - before).max() < 0.1
    scalar = lambda model, tokens: (model(tokens) ** 2).mean()  # noqa: E731
    flat = sx.shard(quantized, FLAT, mesh=mesh_of(fsdp=2))
    assert_close(
        nnx.jit(sx.value_and_grad(scalar))(flat, TOKENS),
        nnx.jit(nnx.value_and_grad(scalar))(quantized, TOKENS),
    )

    everything = qwix.QtProvider([qwix.QtRule(module_path=".*", weight_qtype="int4", act_qtype="int4")])
    longer = np.tile(TOKENS, 2)
    qwix.quantize_model(plain, everything, longer)  # which is the first to trace attention at this length
    assert_close(plain(longer)[:, :6], before)

    provider = qwix.LoraProvider(module_path=r".*q_proj", rank=2, alpha=2.0)
    adapted = qwix.apply_lora_to_model(plain, provider, TOKENS, rngs=nnx.Rngs(0))
    assert len(jax.tree.leaves(nnx.state(adapted, nnx.LoRAParam))) == 4
    assert_close(plain(TOKENS), before)


def adapted(dropout=0.5):
    model = sx.nn.add_lora(
        sx.models.create(CONFIG), ["*_proj", "lm_head"], rank=2, dropout=dropout, rngs=nnx.Rngs(0)
    )
    nnx.update(model, jax.tree.map(lambda weight: weight + 0.3, nnx.state(model, nnx.LoRAParam)))
    return model


@pytest.mark.slow
def test_an_adapters_masks_differ_by_token_and_step_but_not_by_blocks_or_devices(monkeypatch):
    same = np.ones((4, 6), int)
    scores = lambda model: model.log_probs(same, same)  # noqa: E731
    reference = adapted()
    first, second = scores(reference), scores(reference)
    assert len(np.unique(np.concatenate([first, second]))) == 2 * same.size
    monkeypatch.setattr(token_blocks, "CPU_BLOCK", 64)
    jax.clear_caches()
    model = sx.shard(adapted(), FLAT, mesh=mesh_of(fsdp=3))
    assert_close([nnx.jit(sx.evaluate(scores))(model) for _ in range(2)], [first, second])


@pytest.mark.slow
def test_a_row_that_is_split_along_its_length_is_right_or_refused():
    model, tokens = sx.shard(sx.models.create(CONFIG), FLAT, mesh=mesh_of(fsdp=2)), TOKENS[:1]
    split = lambda model, tokens, targets: -model.log_probs(tokens, targets).mean()  # noqa: E731
    found = jax.jit(sx.evaluate(split, batch_spec=P(None, "fsdp")))(model, tokens, tokens[:, ::-1])
    assert_close(found, split(sx.models.create(CONFIG), tokens, tokens[:, ::-1]))
    with pytest.raises(TrainingError, match="along their length"):
        sx.evaluate(split, batch_spec=P(None, "fsdp"), whole_batch=False)(model, tokens, tokens)


@pytest.mark.slow
def test_a_state_steps_after_a_restore_though_its_counters_were_made_on_no_mesh(tmp_path):
    def make():
        base = sx.models.create(CONFIG, mesh=mesh_of(fsdp=2), layouts=FLAT)
        model = sx.nn.add_lora(base, "*.q_proj", rank=2, dropout=0.1, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adamw(1e-2), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        value, grads = sx.value_and_grad(loss, wrt=nnx.LoRAParam)(model, TOKENS)
        optimizer.update(model, grads)
        return value

    state = make()
    step(*state)
    sx.save(tmp_path / "run", state)
    assert step(*sx.restore(tmp_path / "run", make())) == step(*state)


@pytest.mark.slow
def test_a_scalar_loss_on_the_decoder_takes_microbatches_but_its_balance_loss_needs_a_mean():
    model = sx.shard(sx.models.create(CONFIG), FLAT, mesh=mesh_of(fsdp=2))
    jax.eval_shape(sx.value_and_grad(loss, microbatches=2), model, TOKENS)
    experts = sx.models.abstract(
        CONFIG | {"model_type": "mixtral", "num_local_experts": 2, "num_key_value_heads": 2}
    )
    balanced = lambda model, tokens: model.with_balance_loss(tokens)[1]  # noqa: E731
    with pytest.raises(TrainingError, match=r"sx\.Mean"):
        jax.eval_shape(sx.value_and_grad(balanced, microbatches=2), experts, TOKENS)
