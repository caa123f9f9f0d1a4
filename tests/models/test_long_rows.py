"""The decoder in blocks and a layer at a time, against every layer, score and logit at once."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError
from shardax.models.generate import compiled_steps
from shardax.models.layer_stack import first_layer_inputs
from shardax.models.layers import delta_rule, expert_exchange
from shardax.models.layers.context import uncached_context
from shardax.parallel import attention, token_blocks
from tests.meshes import mesh_of
from tests.models.tiny import HYBRID, expected, loaded

slow = pytest.mark.slow
extended = pytest.mark.extended
FLAT = sx.Flat("fsdp")
EXPERTS = sx.Flat("fsdp", within=sx.Axes(experts="ep"))
OWN_ROWS = {"*.experts.*": EXPERTS, "*": sx.Flat(("fsdp", "ep"))}


def batch_of(rows, time):
    rng = np.random.default_rng(0)
    tokens, targets = rng.integers(0, 101, (2, rows, time), np.int32)
    return tokens, targets, (rng.random((rows, time)) < 3 / time).cumsum(axis=1, dtype=np.int32)


def loss_fn(model, tokens, targets, segment_ids):
    return -model.log_probs(tokens, targets, segment_ids).mean()


def all_scores(query, key, value, segments, *, scale, kernel, window=None, sinks=None):
    key, value = (jnp.repeat(array, query.shape[2] // key.shape[2], axis=2) for array in (key, value))
    distance = np.subtract.outer(*[np.arange(query.shape[1])] * 2)[None]
    seen = (segments[:, :, None] == segments[:, None]) & (distance >= 0) & (distance < (window or np.inf))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
    scores = jnp.where(seen[:, None], scores, -jnp.inf)
    if sinks is not None:
        scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], -1)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores)[..., : key.shape[1]], value)


def plain_loss(model, tokens, targets, segment_ids):
    stream, context = first_layer_inputs(model, tokens, uncached_context(tokens, None, segment_ids, None))
    for block in model.layers:
        stream = block(stream, context)[0]
    hidden = stream.hidden
    return optax.softmax_cross_entropy_with_integer_labels(model.unembed(hidden), targets).mean()


def plain_gradients(model, batch, wrt=nnx.Param):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "attend", all_scores)
        patch.setattr(delta_rule, "CPU_SIZES", (64, 1 << 20))
        return nnx.jit(nnx.value_and_grad(plain_loss, argnums=nnx.DiffState(0, wrt)))(model, *batch)


def assert_same(found, wanted):
    for (path, want), got in zip(
        jax.tree.leaves_with_path(wanted), jax.tree.leaves(sx.unshard(found)), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=3e-5 * np.abs(want).max(), err_msg=str(path))


def deepened(name, repeats, **changes):
    """A model with each of the tiny one's layers several times, so that they run in a loop."""
    architecture = loaded(name).architecture
    layers = architecture.layers * repeats
    if name == "gemma4":  # a lender and its borrower, with scaled scores, as bare ones amplify rounding
        layers = tuple(
            dataclasses.replace(layer, mixer=dataclasses.replace(layer.mixer, scale=None))
            for layer in layers[1::2]
        )
    if name == "gpt_oss":  # gradients jump at the clamp: hundreds of values pass 2, and none is within 1e-4
        routed = layers[0].feed_forward
        routed = dataclasses.replace(routed, gating=dataclasses.replace(routed.gating, limit=2.0))
        layers = tuple(dataclasses.replace(layer, feed_forward=routed) for layer in layers)
    stem = architecture.stem and dataclasses.replace(architecture.stem, layers=len(layers))
    architecture = dataclasses.replace(architecture, layers=layers, stem=stem, init_deviation=0.1, **changes)
    return nnx.jit(lambda: sx.models.Decoder(architecture, rngs=nnx.Rngs(0)))()


@slow
@pytest.mark.parametrize(
    ("name", "recompute", "sizes", "layouts"),
    [
        ("mistral", "offload", {"fsdp": 2}, FLAT),
        ("llama_tied", "none", {"fsdp": 2}, FLAT),
        (
            "llama",
            "full",
            {"fsdp": 2, "tp": 2, "explicit": True},
            sx.Flat("fsdp", within=sx.Axes(heads="tp", mlp="tp")),
        ),
        (HYBRID, "selective", {"fsdp": 1, "ep": 2}, OWN_ROWS),
        pytest.param("gemma4", "attention", {"fsdp": 2}, FLAT, marks=extended),
        pytest.param("gpt_oss", "full", {"fsdp": 1, "ep": 2}, OWN_ROWS, marks=extended),
        pytest.param("deepseek_v3", "projections", {"fsdp": 2}, FLAT, marks=extended),
    ],
)
def test_long_packed_rows_give_the_plain_loss_and_gradients(monkeypatch, name, recompute, sizes, layouts):
    model, batch = deepened(name, 3 if name == "gemma4" else 2), batch_of(2, 531)
    wanted = plain_gradients(model, batch)
    monkeypatch.setattr(token_blocks, "CPU_BLOCK", 200 * 32)
    monkeypatch.setattr(delta_rule, "CPU_SIZES", (64, 200))
    model = sx.shard(model, layouts, mesh=mesh_of(**sizes))
    model.recompute = recompute
    assert_same(nnx.jit(sx.value_and_grad(loss_fn))(model, *batch), wanted)


@slow
@pytest.mark.parametrize(
    ("layouts", "in_halves"),
    [
        pytest.param(OWN_ROWS, True, id="own rows, in halves"),
        pytest.param(OWN_ROWS, False, id="own rows"),
        pytest.param(EXPERTS, False, id="shared rows"),
        pytest.param(EXPERTS, True, id="shared rows, in halves", marks=extended),
    ],
)
def test_tokens_travel_to_their_experts_and_none_is_dropped(layouts, in_halves, monkeypatch):
    halved = mock.Mock(wraps=expert_exchange._run_in_halves)
    monkeypatch.setattr(expert_exchange, "_run_in_halves", halved)
    monkeypatch.setattr(expert_exchange, "_OVERLAP_FROM_BYTES", 0)
    jax.clear_caches()  # an earlier trace may have had the real threshold
    model, batch = nnx.clone(loaded("mixtral")), batch_of(8, 67)
    batch[0][:5] = 7  # these rows all take the same experts, which needs further rounds
    wanted = plain_gradients(model, batch)
    model = sx.shard(model, layouts, mesh=mesh_of(fsdp=1 if in_halves else 2, ep=4))
    step = jax.jit(sx.value_and_grad(loss_fn)).lower(model, *batch).compile()
    assert_same(step(model, *batch), wanted)
    assert halved.called == in_halves
    evaluate = jax.jit(loss_fn).lower(model, *batch).compile()
    assert_same(evaluate(model, *batch), wanted[0])
    for text in (step.as_text(), evaluate.as_text()):
        assert " all-to-all(" in text and "f32[1,32,32]" in text and "f32[4,32,32]" not in text


@slow
def test_adapters_train_on_packed_experts_that_stay_in_place_and_a_packed_head():
    packed = sx.quantize(loaded("mixtral"), sx.Affine(4, 32))
    model, batch = (
        sx.nn.add_lora(packed, ["*.q_proj", "*.up_proj"], rank=2, rngs=nnx.Rngs(0)),
        batch_of(4, 67),
    )
    nnx.update(model, jax.tree.map(lambda adapter: adapter + 0.1, nnx.state(model, nnx.LoRAParam)))
    batch[0][:2] = 7
    wanted = plain_gradients(model, batch, nnx.LoRAParam)
    model = sx.shard(model, OWN_ROWS, mesh=mesh_of(fsdp=1, ep=4))
    assert_same(nnx.jit(sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam))(model, *batch), wanted)


def test_hidden_states_and_log_probs_agree_with_the_logits():
    model, tokens = loaded("granitemoe"), expected("granitemoe")["tokens"]
    logits, balance = model.with_balance_loss(tokens)
    head = model.embed_tokens.embedding[...].T if model.architecture.tied else model.lm_head.kernel[...]
    divided = np.asarray(model.hidden_states(tokens)) @ np.asarray(head) / model.architecture.logit_divisor
    np.testing.assert_allclose(divided, logits, atol=1e-5)
    scores, also = model.log_probs(tokens, tokens[:, ::-1], with_balance_loss=True)
    wanted = np.take_along_axis(jax.nn.log_softmax(logits), tokens[:, ::-1, None], axis=-1)[..., 0]
    np.testing.assert_allclose(scores, wanted, atol=1e-5)
    assert scores.dtype == jnp.float32 and also == balance


@slow
@pytest.mark.parametrize("explicit", [False, True])
def test_a_flat_model_that_no_device_holds_generates_a_layer_at_a_time(monkeypatch, explicit):
    monkeypatch.setattr(compiled_steps, "fits_gathered", lambda model: False)
    monkeypatch.delattr(compiled_steps, "for_computing")
    layout, want = sx.Flat("fsdp", within=sx.Axes(heads="tp")), expected("llama")
    model = sx.shard(loaded("llama"), layout, mesh=mesh_of(explicit, fsdp=3, tp=2))
    np.testing.assert_array_equal(sx.generate(model, want["tokens"], 6), want["greedy"])


def test_the_model_says_which_attention_runs():
    assert str(loaded(HYBRID).explain_attention(packed=True)) == "xla (blockwise): this is a CPU"
    with pytest.raises(ConfigError, match="Layer 0 has no attention"):
        loaded(HYBRID).explain_attention(layer=0)
