import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError, RangeError
from shardax.models.generate import compiled_steps
from shardax.models.generate.sampler import Sampler
from tests.meshes import mesh_of
from tests.models.tiny import HYBRID, loaded

pytestmark = pytest.mark.slow

PROMPTS = [[5, 9, 3, 11, 2, 8, 8], [7], [1, 2, 3]]
SPLIT = sx.Axes(heads="tp", mlp="tp")


def draw(model, **options):
    options = {"samples": 3, "key": jax.random.key(0), "stop_tokens": range(0, 256, 8)} | options
    return sx.models.sample(model, PROMPTS, 8, **options)


def test_samples_come_with_the_probabilities_that_the_forward_pass_gives():
    model = loaded("llama")
    out = draw(model, temperature=0.7, top_k=20)
    assert set(out.stop_reasons) == {"stop", "length"} and len(np.unique(out.tokens, axis=0)) == 9
    rows = np.stack(
        [np.pad([*PROMPTS[i // 3], *row], (0, 7 - len(PROMPTS[i // 3]))) for i, row in enumerate(out.tokens)]
    )
    for index, (logits, tokens, length) in enumerate(
        zip(np.asarray(model(rows)), out.tokens, out.lengths, strict=True)
    ):
        stops = np.flatnonzero(tokens % 8 == 0)
        assert (length, out.stop_reasons[index]) == ((stops[0] + 1, "stop") if stops.size else (8, "length"))
        logits = logits[len(PROMPTS[index // 3]) - 1 :][:8]
        cut = np.where(logits >= np.sort(logits)[:, -20:-19], logits / 0.7, -np.inf)
        for got, scores in ((out.log_probs, logits), (out.sampling_log_probs, cut)):
            want = (scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))[np.arange(8), tokens]
            np.testing.assert_allclose(got[index], np.where(out.mask[index], want, 0), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "layout", "explicit"),
    [
        ("llama", SPLIT, False),
        ("mistral", sx.Flat("data"), True),
        pytest.param(HYBRID, SPLIT, False, marks=pytest.mark.extended),
    ],
)
def test_rows_split_over_devices_draw_the_same(name, layout, explicit):
    options = {"temperature": 0.7, "top_k": 20}
    want = draw(loaded(name), **options)
    got = draw(sx.shard(loaded(name), layout, mesh=mesh_of(explicit, data=2, tp=2)), **options)
    np.testing.assert_array_equal(got.tokens, want.tokens)
    np.testing.assert_allclose(got.log_probs, want.log_probs, atol=1e-4)


@pytest.mark.parametrize("format", [None, sx.Affine(4, 16)])
def test_a_device_keeps_only_its_rows_cache_and_nothing_of_it_is_sent(format):
    model = sx.shard(loaded("llama"), jax.P(), mesh=mesh_of(data=4), quantize=format)
    run = compiled_steps.Decoding(model, Sampler(), np.full(8, 3), 4, ("data",))
    first = run.read([np.arange(3)] * 8, 0)
    assert {4 * len(s.entries.addressable_shards[0].data) / len(s.entries) for s, _ in run._states} == {1}
    step = run._whole_step
    with run._on_mesh():
        lowered = step.func.lower(*step.args, run._states, first.tokens, run._lengths, Sampler(), np.int32(1))
    sent = [line for line in lowered.compile().as_text().splitlines() if " all-" in line.partition("(")[0]]
    # The new tokens, and whether each row's logits were numbers.
    assert sent and all("s32[8]" in line or "pred[8]" in line for line in sent), sent


def test_an_axis_that_splits_weights_cannot_split_rows():
    model = sx.shard(loaded("llama"), SPLIT, mesh=mesh_of(data=2, tp=2))
    with pytest.raises(ConfigError, match=r"split no weight are \['data'\]"):
        draw(model, batch_axes="tp")
    with pytest.raises(ConfigError, match="samples must be"):
        draw(model, samples=0)
    assert sx.models.sample(model, PROMPTS, 0, temperature=0).lengths.tolist() == [0, 0, 0]


def to_sampler(policy):
    mesh = mesh_of(first=4, data=2, tp=2)
    return sx.shard(policy, SPLIT, mesh=mesh, dtype=jnp.bfloat16, quantize=sx.Affine(4, 16))


def test_one_call_moves_a_policy_as_casting_packing_and_sharding_would(monkeypatch):
    policy = sx.shard(loaded("llama"), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3))
    rounded = jax.tree.map(lambda array: array.astype(jnp.bfloat16), loaded("llama"))
    want = sx.shard(sx.quantize(rounded, sx.Affine(4, 16)), SPLIT, mesh=mesh_of(first=4, data=2, tp=2))
    shares, quantize = [], sx.api.packed_trees.quantize_array

    def watched(dense, *args, **kwargs):
        shares.append(dense.addressable_shards[0].data.size / dense.size)
        return quantize(dense, *args, **kwargs)

    monkeypatch.setattr(sx.api.packed_trees, "quantize_array", watched)
    sampler = to_sampler(policy)
    assert set(shares) == {1 / 4, 1 / 2}  # the odd vocabulary leaves only two groups to share out
    jax.tree.map(np.testing.assert_array_equal, sampler, want)
    assert [leaf.sharding for leaf in jax.tree.leaves(sampler)] == [
        leaf.sharding for leaf in jax.tree.leaves(want)
    ]


def test_new_weights_for_the_sampler_compile_nothing(caplog):
    policy = sx.shard(loaded("llama"), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3))
    first, changed = draw(to_sampler(policy)), jax.tree.map(lambda array: array * 1.5, policy)
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        second = draw(to_sampler(changed))
        assert not caplog.records
        jax.jit(lambda: 0)()
        assert caplog.records
    assert not np.array_equal(first.log_probs, second.log_probs)


def test_a_converted_copy_outlives_the_donation_of_its_source():
    mesh = mesh_of(fsdp=2)
    source = sx.shard(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jax.P(), mesh=mesh)
    copy = sx.shard(source, None, dtype=np.float32)
    doubled = jax.jit(lambda tree: jax.tree.map(lambda array: 2 * array, tree), donate_argnums=0)(source)
    np.testing.assert_array_equal(2 * copy.kernel[...], doubled.kernel[...])


def test_the_keys_of_a_converted_copy_outlive_it_too():
    source = sx.shard({"key": jax.random.key(3)}, jax.P(), mesh=mesh_of(fsdp=2))
    copy = sx.shard(source, None, dtype=np.float32)
    jax.jit(lambda key: jax.random.fold_in(key, 1), donate_argnums=0)(source["key"])
    assert source["key"].is_deleted() and jax.random.key_data(copy["key"]).tolist() == [0, 3]


def test_casts_on_devices_refuse_to_overflow():
    layer = nnx.Sequential(nnx.Linear(32, 4, kernel_init=nnx.initializers.constant(1e5), rngs=nnx.Rngs(0)))
    half = sx.nn.add_lora(
        nnx.Sequential(nnx.Linear(32, 4, param_dtype=jnp.float16, rngs=nnx.Rngs(0))),
        "*",
        rank=1,
        rngs=nnx.Rngs(0),
    )
    half.layers[0].lora.b[...] += 1e7
    for job in (
        lambda: sx.shard(layer, sx.Flat("fsdp"), mesh=mesh_of(fsdp=2), dtype=jnp.float16),
        lambda: sx.dequantize(sx.quantize(layer, sx.Int8()), jnp.float16),
        lambda: sx.nn.merge_lora(half),
    ):
        with pytest.raises(RangeError, match=r"layers\.0.*float16"):
            job()


@pytest.mark.extended
def test_a_penalty_and_embeddings_give_the_same_tokens_on_split_rows():
    model = loaded("llama")
    embedded = [np.asarray(model.embed(np.array(prompt[::-1]))) for prompt in PROMPTS]
    options = {"temperature": 0, "repetition_penalty": 4.0, "inputs_embeds": embedded}
    split = sx.shard(model, SPLIT, mesh=mesh_of(data=2, tp=2))
    np.testing.assert_array_equal(draw(split, **options).tokens, draw(model, **options).tokens)
