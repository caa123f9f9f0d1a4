import math

import pytest

from shardax.errors import ConfigError
from shardax.models.families.catalog import read_config
from shardax.models.layers.attention import Attention
from shardax.models.layers.feed_forward import Dense
from tests.models.tiny import config_of

TRAINED = "original_max_position_embeddings"


def architecture(name, without=(), **settings):
    return read_config({k: v for k, v in config_of(name).items() if k not in without} | settings)[1]


@pytest.mark.parametrize("name", ["llama_tied", "mistral", "qwen2", "phi3", "qwen3_5_moe"])
def test_the_older_spelling_of_rope_settings_means_the_same(name):
    rope = config_of(name)["rope_parameters"]
    outer = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.pop("rope_type")
    assert architecture(name, ["rope_parameters"], rope_scaling=rope, **outer) == architecture(name)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' is not implemented.*llama"),
        ("llama", {"model_type": None}, "model_type"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act.*xielu"),
        ("llama", {"hidden_size": "32"}, "hidden_size.*integer"),
        ("llama", {"vocab_size": None}, "lacks vocab_size"),
        ("llama", {"num_key_value_heads": 3}, "8 attention heads cannot share 3"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type.*dynamic"),
        ("llama", {"rope_parameters": {"rope_type": "default", "factor": 2.0}}, "factor.*not implemented"),
        ("llama", {"rope_parameters": {"rope_theta": 1}}, "rope_theta.*above 1"),
        ("llama", {"head_dim": None, "num_attention_heads": 64}, "more attention heads"),
        ("llama", {"rope_theta": 7.0}, "rope_theta twice"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}, "no sliding window"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 experts out of 4"),
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("mixtral", {"num_experts": 3}, "num_experts 3"),
        ("qwen3_5_moe", {"layer_types": ["mamba", "full_attention"]}, "layer_types.*mamba"),
        ("qwen3_5_moe", {"layer_types": ["full_attention"]}, "list of 2"),
        ("qwen3_5_moe", {"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        architecture(name, **settings)


def test_settings_that_change_nothing_are_accepted():
    harmless = {
        "rope_interleaved": False,
        "rope_scaling": None,
        "is_llama_config": True,
        "sliding_window": None,
    }
    assert architecture("llama", **harmless) == architecture("llama")


def test_a_null_window_is_none_and_an_absent_one_is_the_default():
    assert architecture("mistral", sliding_window=None).layers[0].mixer.window is None
    assert architecture("mistral", ["sliding_window"]).layers[0].mixer.window == 4096


def test_layers_follow_from_the_older_settings_when_they_are_not_listed():
    assert architecture("qwen2", ["layer_types"]) == architecture("qwen2")
    layers = architecture(
        "qwen3_next", ["layer_types"], num_hidden_layers=6, full_attention_interval=3, decoder_sparse_step=2
    ).layers
    assert [i for i, layer in enumerate(layers) if isinstance(layer.mixer, Attention)] == [2, 5]
    assert [i for i, layer in enumerate(layers) if isinstance(layer.feed_forward, Dense)] == [0, 2, 4]


def test_yarns_attn_factor_multiplies_the_usual_amplitude():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    halved = architecture("llama", rope_parameters=rope | {"attn_factor": 0.5})
    given = rope | {"attention_factor": (1 + 0.1 * math.log(4)) / 2}
    assert (
        halved == architecture("llama", rope_parameters=given) != architecture("llama", rope_parameters=rope)
    )


def test_phi3_without_a_trained_length_has_transformers_default():
    rope = config_of("phi3")["rope_parameters"]
    del rope[TRAINED]
    read = architecture("phi3", [TRAINED], rope_parameters=rope, max_position_embeddings=16384)
    rotary = read.layers[0].mixer.rotary
    assert (rotary.long_after, rotary.amplitude) == (4096, pytest.approx(math.sqrt(7 / 6)))


def test_a_top_level_trained_length_does_not_reach_the_rope_of_a_layer_type():
    assert architecture("olmo3", **{TRAINED: 4096}) == architecture("olmo3")


def test_gemma4_has_one_top_level_theta_for_both_layer_types():
    bare = {"full_attention": {}, "sliding_attention": {}}
    own = {kind: {"rope_theta": 40.0} for kind in bare}
    read = architecture("gemma4", rope_parameters=bare, rope_theta=40.0, rope_local_base_freq=20.0)
    assert read == architecture("gemma4", rope_parameters=own)
    with pytest.raises(ConfigError, match="rope_theta twice"):
        architecture("gemma4", ["rope_parameters"], rope_theta=40.0)


MIXED = {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0}
CAPPED = config_of("gemma3_vl")["text_config"] | {"final_logit_softcapping": 2.0}


@pytest.mark.parametrize(
    ("name", "without", "settings", "named"),
    [
        ("mixtral", [], MIXED, "layer_types"),
        ("phi3", [], MIXED, "layer_types"),
        ("qwen3_moe", [], MIXED | {"use_sliding_window": True}, "layer_types"),
        ("phi3", [TRAINED], {}, TRAINED),
        ("qwen3_5_moe", [], {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma3_vl", [], {"text_config": CAPPED}, "final_logit_softcapping"),
        ("gemma3", ["rope_parameters"], {"rope_scaling": {"type": "linear", "factor": 2.0}}, "type in rope"),
        ("olmo3", ["rope_parameters"], {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("olmo3", ["rope_parameters"], {"rope_theta": 100.0}, "rope_theta"),
        ("olmo3", [], {"rope_parameters": YARN}, "one rope_parameters"),
    ],
)
def test_a_setting_that_transformers_passes_over_is_refused(name, without, settings, named):
    with pytest.raises(ConfigError, match=f"{named}.*As written.*transformers passes over"):
        architecture(name, without, **settings)
