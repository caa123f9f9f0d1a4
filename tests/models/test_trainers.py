"""Checkpoints as verl, transformers' Trainer, torchtitan and Meta leave them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardax as sx
from shardax.errors import CheckpointError, ConfigError
from tests.cli.test_commands import run
from tests.io.test_containers import assert_same, values
from tests.models import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures/trainers"
CONFIG_FILE = FIXTURES / "verl/huggingface/config.json"
CONFIG = json.loads(CONFIG_FILE.read_text())
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def assert_logits(model, kind):
    with np.load(FIXTURES / "logits.npz") as expected:
        np.testing.assert_allclose(model(expected["tokens"]), expected[kind], atol=5e-4)


def test_the_parts_of_ranks_are_joined_by_their_placements():
    found = values(FIXTURES / "placements")
    shapes = {"strided": (8, 3), "grid": (5, 7), "replicas": (3, 5), "short": (3, 2), "one_axis": (4, 2)}
    shapes |= {"plain": (2,), "sharded_tensor": (8, 2)}
    assert_same(found, {key: np.arange(np.prod(s), dtype=np.float32).reshape(s) for key, s in shapes.items()})


def test_a_missing_rank_is_named(tmp_path):
    shutil.copy(FIXTURES / "verl/model_world_size_2_rank_0.pt", tmp_path)
    with pytest.raises(CheckpointError, match=r"ranks \[1\] of 2"):
        sx.open(tmp_path)
    (tmp_path / "model_world_size_2_rank_0.pt").rename(tmp_path / "pytorch_model_fsdp_0_rank0.bin")
    with pytest.raises(CheckpointError, match="the parts of its ranks make"):
        sx.open(tmp_path)


def test_verls_folder_gives_the_model():
    assert_logits(sx.load_pretrained(FIXTURES / "verl"), "base")


def test_the_folders_of_verl_and_of_the_trainer_convert_to_the_same_model(tmp_path):
    run("convert", FIXTURES / "verl", tmp_path / "a")
    run("convert", FIXTURES / "trainer_fsdp", tmp_path / "b", "--model-config", CONFIG_FILE)
    assert_same(values(tmp_path / "a"), values(tmp_path / "b"))
    assert "lm_head.weight" in sx.open(tmp_path / "b")
    assert sx.open(tmp_path / "a").config == sx.open(tmp_path / "b").config


def test_a_glob_that_would_leave_the_adapter_in_is_refused():
    state = FIXTURES / "verl_lora"
    with pytest.raises(CheckpointError, match="lroa.*matches no key.*remove it from `ignore`"):
        sx.load_pretrained(state, ignore="*.lroa_*")
    with pytest.raises(sx.errors.ConfigError, match="only a part of the adapter.*lora_B"):
        sx.load_pretrained(state, ignore="*.lora_A.*")


def test_a_state_with_an_adapter_gives_the_adapted_model_or_either_part(tmp_path):
    state = FIXTURES / "verl_lora"
    assert_logits(sx.load_pretrained(state), "adapted")
    base = sx.load_pretrained(state, ignore="*.lora_*")
    assert_logits(base, "base")
    assert_logits(sx.models.load_adapter(base, state), "adapted")
    assert "--adapter-only" in run("convert", state, tmp_path / "no", "--model-only", status=2)
    run("convert", state, tmp_path / "base", "--model-only", "--ignore", "*.lora_*")
    assert_same(values(tmp_path / "base"), values(FIXTURES / "verl"))
    run("convert", state, tmp_path / "adapter", "--adapter-only")
    assert {"adapter_config.json", "adapter_model.safetensors"} <= {
        p.name for p in (tmp_path / "adapter").iterdir()
    }
    assert len(sx.open(tmp_path / "adapter")) == 4
    assert_logits(sx.models.load_adapter(base, tmp_path / "adapter"), "adapted")


def adapted_run(folder):
    """A copy of verl's run with LoRA, with a tokenizer."""
    shutil.copytree(FIXTURES / "verl_lora", folder)
    letters = {token: index for index, token in enumerate([*"abcdefghijklmnopqrst", "ab"])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": letters, "merges": ["a b"]},
    }
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer |= {"pre_tokenizer": bytewise, "decoder": bytewise}
    (folder / "huggingface/tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_a_gguf_file_of_a_run_has_its_adapter_merged(tmp_path):
    state = adapted_run(tmp_path / "run")
    run("convert", state, tmp_path / "tuned.gguf")
    assert_logits(sx.load_pretrained(tmp_path / "tuned.gguf"), "adapted")
    assert "holds an adapter" in run("plan", state, "--devices", 2, status=2)


@pytest.mark.slow
@pytest.mark.extended
def test_calibrating_and_generating_take_a_runs_adapter(tmp_path):
    state = adapted_run(tmp_path / "run")
    text = tmp_path / "text.txt"
    text.write_text("".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrst"), 5000)))
    run("convert", state, tmp_path / "packed", "--quantize", "int8", "--calibration", text)
    with np.load(FIXTURES / "logits.npz") as expected:
        logits = sx.load_pretrained(tmp_path / "packed")(expected["tokens"])
        errors = {kind: np.linalg.norm(logits - expected[kind]) for kind in ("adapted", "base")}
    assert 0 < errors["adapted"] < 0.1 * errors["base"]

    def continued(*options):
        return json.loads(run("generate", state, "def", "--max-new-tokens", 6, "--json", *options))["tokens"]

    wanted = sx.generate(sx.load_pretrained(state), [[3, 4, 5]], max_new_tokens=6)[0].tolist()
    assert continued() == wanted[: len(continued())] != continued("--ignore", "*.lora_*")


@pytest.mark.peers
@pytest.mark.extended
def test_peft_runs_the_converted_base_and_adapter(tmp_path):
    run("convert", FIXTURES / "verl_lora", tmp_path / "base", "--model-only", "--ignore", "*.lora_*")
    run("convert", FIXTURES / "verl_lora", tmp_path / "adapter", "--adapter-only")
    assert_logits(lambda tokens: tiny.peer_logits(tmp_path, tokens, "torch", "base", "adapter"), "adapted")


def test_one_of_several_adapters_is_taken_by_its_name():
    tensors = {"module.base_model.model.lm_head.original_module.weight": np.zeros((21, 16), np.float32)}
    for value, name in enumerate(("default", "reference")):
        tensors[f"module.{Q_PROJ}.lora_A.{name}.weight"] = np.full((2, 16), value, np.float32)
        tensors[f"module.{Q_PROJ}.lora_B.{name}.weight"] = np.ones((16, 2), np.float32)
        tensors[f"module.base_model.model.lm_head.modules_to_save.{name}.weight"] = np.full(
            (21, 16), value + 5.0, "f4"
        )
    tensors[f"optimizer.state.{Q_PROJ}.lora_A.default.weight.exp_avg"] = np.ones((2, 16), np.float32)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "modules_to_save": {"lm_head"}}
    base = sx.load_pretrained(FIXTURES / "verl")
    with pytest.raises(ConfigError, match=r"\['default', 'reference'\]"):
        sx.models.load_adapter(base, sx.open(tensors), config=config)
    model = sx.models.load_adapter(base, sx.open(tensors), config=config, name="reference")
    np.testing.assert_array_equal(model.layers[0].self_attn.q_proj.lora.a[...], 1)
    np.testing.assert_array_equal(model.lm_head.kernel[...], 6)


def test_the_trainers_deepspeed_folder_is_read_past_its_empty_file(tmp_path):
    zero = FIXTURES.parent / "containers/zero3"
    shutil.copytree(zero, tmp_path, dirs_exist_ok=True)
    tiny.written(tmp_path, {}, {"0.weight": np.zeros(0, np.float32), "0.bias": np.zeros(7, np.float32)})
    for name in ("training_args.bin", "scheduler.pt", "rng_state_0.pth", "zero_to_fp32.py"):
        (tmp_path / name).touch()
    assert_same(values(tmp_path), values(zero))


TO_META = {"model.embed_tokens": "tok_embeddings", "model.": "", "lm_head": "output"}
TO_META |= {
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
}
TO_META |= {"mlp.gate.weight": "mlp.router.gate.weight", "gate.e_score_correction_bias": "expert_bias_E"}
TO_META |= {"mlp": "feed_forward", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
TO_META |= {"kv_a_proj_with_mqa": "wkv_a", "kv_a_layernorm": "kv_norm", "kv_b_proj": "inner_attention.wkv_b"}
TO_META |= {"q_a_proj": "wq_a", "q_a_layernorm": "q_norm", "q_b_proj": "wq_b"}
TO_META |= {f"{name}_proj": f"w{name}" for name in "qkvo"}


def as_meta(tensors, head_dim=None):
    """With `head_dim`, feature i of a head and feature i + head_dim / 2 become neighbours."""
    found = {}
    for key, value in tensors.items():
        if head_dim and key.endswith(("q_proj.weight", "k_proj.weight")):
            halves = np.split(value.reshape(-1, head_dim, value.shape[1]), 2, axis=1)
            value = np.stack(halves, axis=2).reshape(value.shape)
        for old, new in TO_META.items():
            key = key.replace(old, new)
        found[key] = value
    return found


def as_torchtitan(tensors, kv_heads):
    """Stacks the experts and joins the projections, as torchtitan 0.4 does."""
    for first in [key for key in tensors if ".experts.0." in key]:
        numbered = (first.replace(".experts.0.", f".experts.{index}.") for index in range(100))
        experts = [key for key in numbered if key in tensors]
        tensors[first.replace(".experts.0.", ".routed_experts.")] = np.stack(
            [tensors.pop(key) for key in experts]
        )
    for gate in [key for key in tensors if ".w1." in key]:
        pair = [tensors.pop(gate), tensors.pop(gate.replace(".w1.", ".w3."))]
        tensors[gate.replace(".w1.", ".w13.")] = np.stack(pair, axis=-3)
    for keys in [key for key in tensors if ".wk." in key]:
        parts = [tensors.pop(keys.replace(".wk.", f".w{name}.")) for name in "qkv"]
        fused = np.concatenate([part.reshape(kv_heads, -1, part.shape[1]) for part in parts], axis=1)
        tensors[keys.replace(".wk.", ".qkv_linear.wqkv.")] = fused.reshape(-1, fused.shape[-1])
    return tensors | {"freqs_cis": np.zeros(4, np.float32), "train_state.step": np.zeros((), np.float32)}


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "deepseek_v3"])
def test_torchtitans_names_convert_to_those_of_transformers(name, tmp_path):
    config, tensors = tiny.config_of(name), tiny.tensors_of(name)
    head_dim = config["head_dim"] if name == "llama" else None
    stored = as_torchtitan(as_meta(tensors, head_dim), config["num_key_value_heads"])
    run("convert", tiny.written(tmp_path / "titan", config, stored), tmp_path / "out", "--model-only")
    tiny.assert_same_tensors(tiny.tensors_in(tmp_path / "out"), tensors)


def meta_folder(folder, **settings):
    params = {"dim": 16, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "norm_eps": 1e-6, "vocab_size": -1}
    tiny.written(folder, {}, as_meta(values(FIXTURES / "verl"), 4))
    (folder / "config.json").unlink()
    (folder / "params.json").write_text(json.dumps(params | {"multiple_of": 4} | settings))
    return folder


def test_metas_params_stand_in_for_a_config_and_the_model_is_saved_for_transformers(tmp_path):
    model = sx.load_pretrained(meta_folder(tmp_path / "meta"))
    assert_logits(model, "base")
    sx.save_pretrained(model, tmp_path / "saved")
    sx.export(tmp_path / "meta", tmp_path / "exported")
    for name in ("saved", "exported"):
        assert_same(values(tmp_path / name), values(FIXTURES / "verl"))
        assert sx.models.abstract(sx.open(tmp_path / name)).architecture == model.architecture


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sliding_window": 4}, "sets sliding_window"),
        ({"dim": 2048, "use_scaled_rope": True}, "8 in .* 32 in"),
    ],
)
def test_params_that_leave_the_model_in_doubt_are_refused(settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        sx.load_pretrained(meta_folder(tmp_path, **settings))


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_metas_files_are_joined_and_a_missing_one_is_named(name, tmp_path):
    found = values(FIXTURES / name)
    assert_same(
        found, {key: np.arange(v.size, dtype=np.float32).reshape(v.shape) for key, v in found.items()}
    )
    assert {value.shape for value in found.values()} == {(4, 4), (4,)}
    shutil.copy(FIXTURES / name / "consolidated.00.pth", tmp_path)
    with pytest.raises(CheckpointError, match=r"ranks \[1\] of 2"):
        sx.open(tmp_path)


def test_settings_beside_verls_subfolder_are_read(tmp_path):
    folder = shutil.copytree(FIXTURES / "verl", tmp_path / "verl")
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    assert list(sx.open(folder)) == list(sx.open(FIXTURES / "verl"))
