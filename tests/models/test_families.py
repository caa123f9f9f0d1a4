"""What every family gets, for those whose layers are not Llama's or Qwen's."""

import dataclasses
import json
from typing import ClassVar

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError
from shardax.layouts.trees import flatten
from shardax.models.blank_headers import headers_of
from shardax.models.families import catalog
from shardax.models.generate import compiled_steps
from shardax.models.generate.sampler import Sampler
from tests.meshes import mesh_of
from tests.models.test_adapters import trained
from tests.models.tiny import (
    FOLDER,
    NEWER,
    assert_expected_logits,
    assert_same_tensors,
    config_of,
    expected,
    loaded,
    peer_logits,
    tensors_in,
    tensors_of,
    written,
)

slow = pytest.mark.slow
DEFAULTS = json.loads((FOLDER / "defaults.json").read_text())
OWN_LAYERS = ["gemma4", "gemma4_moe_vl", "gpt_oss", "deepseek_v3"]
AXES = sx.Axes(heads="tp", mlp="tp", experts="ep")


def architecture_of(config):
    return catalog.read_config(config)[1]


@pytest.mark.parametrize("model_type", DEFAULTS)
def test_what_a_config_leaves_out_is_what_transformers_fills_in(model_type):
    least, whole = DEFAULTS[model_type]
    assert architecture_of(least) == architecture_of(whole)


def test_older_spellings_give_only_full_layers_the_scaled_positions():
    for name, older in (
        ("gemma3", {"rope_theta": 1e6, "rope_local_base_freq": 1e4}),
        ("olmo3", {"rope_theta": 5e5}),
    ):
        config = config_of(name)
        config["rope_parameters"]["sliding_attention"]["rope_theta"] = older.get("rope_local_base_freq", 5e5)
        config["rope_parameters"]["full_attention"] = {
            "rope_type": "linear",
            "factor": 8.0,
            "rope_theta": older["rope_theta"],
        }
        older |= {"rope_parameters": None, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        assert architecture_of(config | older) == architecture_of(config)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}),
        ("gemma4", {"num_kv_shared_layers": 3}),
        ("gemma4", {"vocab_size_per_layer_input": 50}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"num_key_value_heads": 2}),
        ("glm4_moe", {"topk_method": "greedy"}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("olmo3", {"clip_qkv": 8.0}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        architecture_of(config_of(name) | setting)


@pytest.mark.parametrize(
    ("name", "key"),
    [("deepseek_v3", "model.layers.2.eh_proj.weight"), ("gemma4", "model.layers.3.self_attn.k_proj.weight")],
)
def test_what_published_files_hold_in_vain_is_skipped(name, key, tmp_path):
    folder = written(tmp_path, config_of(name), tensors_of(name) | {key: np.ones((2, 2), np.float32)})
    assert sx.models.plan(sx.open(folder)).ignored == (key,)


def test_a_stored_correction_is_neither_rounded_nor_trained(tmp_path):
    key, exact = "model.layers.1.mlp.gate.e_score_correction_bias", np.linspace(7, 7.01, 6, dtype=np.float32)
    folder = written(tmp_path, config_of("glm4_moe"), tensors_of("glm4_moe") | {key: exact})
    model = sx.load_pretrained(folder, mesh_of(fsdp=2), sx.Flat("fsdp"), dtype=jnp.bfloat16)
    np.testing.assert_array_equal(sx.unshard(model).layers[1].mlp.e_score_correction_bias[...], exact)
    seen = []

    def loss(model, tokens):
        seen.append(model.layers[1].mlp.e_score_correction_bias[...].dtype)
        return model.norm.scale[...].sum() + tokens.sum()

    grads = jax.eval_shape(sx.value_and_grad(loss, gather_dtype=jnp.bfloat16), model, np.ones((2, 1)))[1]
    assert set(seen) == {np.dtype("float32")}
    assert not any("correction" in leaf.path for leaf in flatten(grads)[0])


@slow
@pytest.mark.parametrize("name", OWN_LAYERS)
def test_split_by_heads_experts_and_rows_a_model_computes_and_samples_the_same(name):
    mesh, want = mesh_of(explicit=name == "gemma4", data=2, tp=2, ep=2), expected(name)
    model = sx.load_pretrained(FOLDER / name, mesh, sx.Flat("data", within=AXES), np.float32)
    assert_expected_logits(model, name)
    np.testing.assert_array_equal(
        sx.models.sample(model, want["tokens"], 6, temperature=0).tokens, want["greedy"]
    )


@slow
@pytest.mark.parametrize("name", OWN_LAYERS)
def test_packed_and_adapted_a_model_decodes_as_it_computes_beyond_its_windows(name, monkeypatch):
    monkeypatch.setattr(compiled_steps, "_LONGEST_CHUNK", 16)
    packed = sx.load_pretrained(FOLDER / name, dtype=np.float32, quantize={"*_proj": sx.Int8()})
    model, prompts = trained(packed, "*_proj"), list(expected(name)["tokens"])
    prompts[1] = prompts[1][:3]
    out = sx.models.sample(model, prompts, 12, key=jax.random.key(0), stop_tokens=())
    rows = np.stack(
        [
            np.pad([*prompt, *new], (0, 20 - len(prompt)))
            for prompt, new in zip(prompts, out.tokens, strict=True)
        ]
    )
    scores = np.asarray(model.log_probs(rows[:, :-1], rows[:, 1:]))
    np.testing.assert_allclose(out.log_probs, [scores[0, 19:], scores[1, 2:14]], atol=2e-4)


def test_a_latent_is_all_that_is_cached_and_a_borrower_caches_nothing():
    def entries(name):
        run = compiled_steps.Decoding(loaded(name), Sampler(), np.array([20]), 6)
        return [state[0] and state[0].entries.shape[1:] for state in run._abstract_states]

    assert entries("deepseek_v3") == [(1, 4 + 16)] * 2
    assert entries("gemma4") == [(2, 2 * 8), (2, 2 * 16), None, None]


def in_mxfp4(folder):
    """Random experts as gpt-oss is published, and their dense values."""
    rng, tensors, dense = np.random.default_rng(0), tensors_of("gpt_oss"), tensors_of("gpt_oss")
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(122, 124, blocks.shape[:-1], np.uint8)
        codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2.0 ** (scales[..., None] - 127.0)
        dense[key] = values.reshape(experts, outputs, inputs).swapaxes(1, 2).astype(ml_dtypes.bfloat16)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    config = config_of("gpt_oss") | {"quantization_config": {"quant_method": "mxfp4"}}
    return written(folder, config, tensors), dense


def test_experts_in_mxfp4_stay_packed_and_go_back_as_published_or_dense(tmp_path):
    folder, dense = in_mxfp4(tmp_path / "source")
    model = sx.load_pretrained(folder, mesh_of(ep=2, tp=2), AXES)
    assert model.layers[0].mlp.experts.up_proj.kernel.get_value().format == sx.MXFP4()
    sx.save_pretrained(model, tmp_path / "packed")
    assert_same_tensors(tensors_in(tmp_path / "packed"), tensors_in(folder))
    sx.save_pretrained(sx.dequantize(model), tmp_path / "dense")
    assert_same_tensors(tensors_in(tmp_path / "dense"), dense)
    assert json.loads((tmp_path / "dense/config.json").read_text()) == config_of("gpt_oss")


@slow
@pytest.mark.parametrize("name", [*OWN_LAYERS, "mxfp4"])
def test_a_model_that_was_quantized_here_is_exported_and_comes_back(name, tmp_path):
    source = in_mxfp4(tmp_path / "source")[0] if name == "mxfp4" else FOLDER / name
    formats = {"*.o_proj": sx.Affine(4, 32)} | (
        {} if name == "mxfp4" else {"*.up_proj": sx.Affine(4, 32), "*.gate_proj": sx.Affine(4, 32)}
    )
    model = sx.load_pretrained(source, quantize=formats)
    sx.save_pretrained(model, tmp_path / "out")
    again = sx.load_pretrained(tmp_path / "out")
    for ours, theirs in zip(jax.tree.leaves(again), jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@slow
def test_new_tokens_get_inputs_for_each_layer_too(tmp_path):
    model, tokens = sx.models.resize_vocab(loaded("gemma4"), 104), np.array([[5, 103, 7]])
    sx.save_pretrained(model, tmp_path)
    logits = sx.load_pretrained(tmp_path, dtype=np.float32)(tokens)
    assert np.isfinite(logits).all() and np.array_equal(logits, model(tokens))


@dataclasses.dataclass(frozen=True)
class RunningSum:
    name: ClassVar[str] = "summed"
    width: int

    def build(self, parts):
        return Summing(parts.project_in(self.width, "heads"), parts.project_out(self.width, "heads"))

    def state(self, space):
        return {"total": space.array((self.width,), jnp.float32, heads_axis=0)}


class Summing(nnx.Module):
    def __init__(self, inward, outward):
        self.inward, self.outward = inward, outward

    def __call__(self, x, context, state):
        if state is None:
            return self.outward(jnp.tanh(self.inward(x).cumsum(axis=1))), None
        sums = state["total"][:, None] + jnp.where(context.real[..., None], self.inward(x), 0).cumsum(axis=1)
        return self.outward(jnp.tanh(sums)), {"total": sums[:, -1]}


@slow
def test_a_family_from_outside_may_bring_parts_with_state_in_either_place(tmp_path, monkeypatch):
    def read(settings):
        llama = sx.models.registered("llama").read(settings)
        mixer, dense = llama.layers[0].mixer, llama.layers[0].feed_forward
        layers = (
            sx.models.Layer(RunningSum(8), dense),
            sx.models.Layer(
                mixer,
                RunningSum(6),
                norms=sx.models.Norms(None, "input_layernorm", "post_attention_layernorm"),
            ),
        )
        return dataclasses.replace(llama, layers=layers, init_deviation=0.3)

    monkeypatch.setattr(catalog, "_FAMILIES", dict(catalog._FAMILIES))

    def rules(architecture, form):
        own = {"layers.{i}.summed.*.kernel": sx.key("model.layers.{i}.*.weight").T}
        return own | sx.models.registered("llama").rules(architecture, form)

    sx.models.register("summing", sx.models.Family(read, rules))
    sx.save_pretrained(sx.models.create(config_of("llama") | {"model_type": "summing"}), tmp_path)
    model = sx.load_pretrained(tmp_path, mesh_of(data=2, tp=2), sx.Axes(heads="tp"), np.float32)
    out = sx.models.sample(model, [[5, 9, 3], [7, 8, 2]], 5, key=jax.random.key(0), stop_tokens=())
    rows = np.concatenate([[[5, 9, 3], [7, 8, 2]], out.tokens], axis=1)
    np.testing.assert_allclose(out.log_probs, model.log_probs(rows[:, :-1], rows[:, 1:])[:, 2:], atol=1e-4)


def test_a_part_may_be_called_mixer_and_have_an_axis_of_its_own(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Wide(RunningSum):
        name: ClassVar[str] = "mixer"

        def build(self, parts):
            return Summing(parts.project_in(self.width, "wide"), parts.project_out(self.width, "wide"))

    def read(settings):
        llama = sx.models.registered("llama").read(settings)
        return dataclasses.replace(llama, layers=(sx.models.Layer(Wide(8), llama.layers[0].feed_forward),))

    def rules(architecture, form):
        own = {"layers.{i}.mixer.*.kernel": sx.key("model.layers.{i}.*.weight").T}
        return own | sx.models.registered("llama").rules(architecture, form)

    monkeypatch.setitem(catalog._FAMILIES, "wide", sx.models.Family(read, rules))
    checkpoint = headers_of(sx.models.abstract(config_of("llama") | {"model_type": "wide"}))
    plan = sx.models.plan(checkpoint, mesh=mesh_of(tp=2), layouts=sx.Axes(wide="tp"))  # without a warning
    assert plan["layers.0.mixer.inward.kernel"].shard(0).local_shape[1] == 4


def test_a_part_that_cannot_say_what_it_keeps_is_refused():
    dense = sx.models.Dense(width=4)
    with pytest.raises(ConfigError, match="`build` and `state`"):
        sx.models.Layer("attention", dense)
    with pytest.raises(ConfigError, match="different names"):
        sx.models.Layer(dense, dense)


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize("name", [*NEWER, "mxfp4"])
def test_peft_loads_the_adapter_and_transformers_the_merged_export(name, tmp_path):
    source = in_mxfp4(tmp_path / "source")[0] if name == "mxfp4" else FOLDER / name
    base, tokens = sx.load_pretrained(source, dtype=np.float32), expected("llama")["tokens"]
    model = trained(
        base, "*_proj" if name == "mxfp4" else ["layers.*", *["per_layer_inputs.*"] * (name == "gemma4")]
    )
    ours = np.asarray(model(tokens))
    assert np.abs(ours - base(tokens)).max() > 0.5
    sx.save_pretrained(sx.nn.merge_lora(model), tmp_path / "merged")
    np.testing.assert_allclose(peer_logits(tmp_path, tokens, "torch", "merged"), ours, atol=1e-3)
    if name != "mxfp4":
        sx.models.save_adapter(model, tmp_path / "adapter")
        np.testing.assert_allclose(peer_logits(tmp_path, tokens, "torch", source, "adapter"), ours, atol=1e-3)
        np.testing.assert_allclose(
            sx.models.load_adapter(base, tmp_path / "adapter")(tokens), ours, atol=1e-4
        )
