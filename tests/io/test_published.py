"""Quantized models with the quirks of those that are published, and checkpoints as trainers leave them."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest

import shardax as sx
from shardax import errors
from tests.cli.test_commands import run
from tests.files import saved, stored
from tests.io.test_schemes import FIXTURES, assert_decodes_to, case
from tests.models.tiny import config_of, tensors_of, written

pytestmark = pytest.mark.filterwarnings("ignore:The config asks for quantized activations")

RNG = np.random.default_rng(0)
CODES = RNG.integers(0, 16, (32, 16))  # [in, out]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
FP8 = RNG.normal(size=(6, 32)).astype(ml_dtypes.float8_e4m3fn)
UP = "model.layers.0.mlp.up_proj"


def words(codes):
    """4-bit codes, packed along the last axis."""
    nibbles = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 8) << np.arange(
        0, 32, 4, dtype=np.uint32
    )
    return nibbles.sum(-1, dtype=np.uint32)


def gptq(zero_words, name="proj", codes=CODES):
    return {
        f"{name}.qweight": words(codes.T).T.view(np.int32),
        f"{name}.qzeros": zero_words.view(np.int32),
        f"{name}.scales": np.ones((len(zero_words), codes.shape[1]), np.float16),
    }


def assert_read_and_written_back(tmp_path, tensors, settings, expected):
    source = saved(tmp_path / "in", tensors, config={"quantization_config": settings})
    assert_decodes_to(sx.open(source)["proj.weight"].load(), expected)
    sx.export(source, tmp_path / "out")
    assert stored(tmp_path / "out") == stored(source)


@pytest.mark.parametrize("zero", [7, 8])
def test_symmetric_gptq_may_store_its_zero_either_way(tmp_path, zero):
    assert_read_and_written_back(tmp_path, gptq(words(np.full((1, 16), zero))), GPTQ, CODES.T - 8)


def test_gptq_that_only_starts_like_a_symmetric_weight_is_refused():
    tensors = gptq(words(np.repeat([[8], [5]], 16, 1)), codes=np.tile(CODES, (2, 1)))
    with pytest.raises(errors.FormatError, match="qzeros.*set `sym` to false"):
        sx.open(tensors, format=GPTQ)["proj.weight"].load()


@pytest.mark.parametrize("writer", ["gptqmodel:2.2.0", None])
def test_a_zero_point_of_0_borrows_from_its_neighbour_only_in_gptqmodel(tmp_path, writer):
    zeros = np.arange(16)[None]
    zero_words = words(zeros) - np.uint32(0x11111111) if writer else words((zeros - 1) % 16)
    settings = GPTQ | {"sym": False, "meta": {"quantizer": [writer]}}
    assert_read_and_written_back(tmp_path, gptq(zero_words), settings, (CODES - zeros).T)


def test_gptqs_dynamic_overrides_apply_and_its_exclusions_are_checked(tmp_path):
    tensors = gptq(words(np.full((1, 16), 7)))
    settings = GPTQ | {"bits": 8, "dynamic": {"-:.*attn.*": {}, r"+:pro\w": {"bits": 4}}}
    assert_read_and_written_back(tmp_path, tensors, settings, CODES.T - 8)
    with pytest.raises(errors.FormatError, match="leaves it dense"):
        sx.open(tensors, format=GPTQ | {"dynamic": {"-:proj": {}}})


@pytest.mark.parametrize(
    ("name", "packing"),
    [("gptq_8bit", "auto_round:auto_gptq"), ("awq", "auto_round:auto_awq")],
)
def test_auto_round_is_read_in_both_packings_with_its_overrides(tmp_path, name, packing):
    tensors, own, weight = case(name)
    extra = {"proj": {"bits": own["bits"], "group_size": own["group_size"]}}
    settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 2, "extra_config": extra}
    assert_read_and_written_back(tmp_path, tensors, settings, weight)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, ()),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, (1,)),
        ({"quant_method": "fbgemm_fp8"}, (6, 1)),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, ()),
    ],
)
def test_fp8_has_one_scale_or_one_for_each_row(tmp_path, settings, shape):
    scale = np.asarray(RNG.uniform(1, 2, shape), np.float32)
    tensors = {"proj.weight": FP8, "proj.weight_scale": scale, "proj.input_scale": np.float32(3)}
    assert_read_and_written_back(tmp_path, tensors, settings, FP8.astype(np.float32) * scale)


def test_a_scheme_in_a_file_of_its_own_is_read_and_does_not_outlive_its_weights(tmp_path):
    shutil.copy(FIXTURES / "modelopt_nvfp4/model.safetensors", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    weight = np.load(FIXTURES / "modelopt_nvfp4/weight.npy")
    assert_decodes_to(sx.open(tmp_path)["proj.weight"].load(), weight)
    sx.export(tmp_path, tmp_path / "out")
    assert (tmp_path / "out/hf_quant_config.json").exists()
    sx.export(tmp_path, tmp_path / "out", dtype=np.float32, quantize={"*": None})
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    np.testing.assert_allclose(sx.open(tmp_path / "out")["proj.weight"].load(), weight, rtol=1e-6)


def test_a_scale_that_the_scheme_would_pass_over_is_refused():
    tensors, settings, _ = case("modelopt_nvfp4")
    with pytest.raises(errors.FormatError, match="pre_quant_scale"):
        sx.open(tensors | {"proj.pre_quant_scale": np.ones(192, np.float32)}, format=settings)


def test_a_mixed_recipe_of_mlx_lm_leaves_the_defaults_null(tmp_path):
    tensors, settings, weight = case("mlx_4bit")
    recipe = settings | {"bits": 3, "proj": {"bits": 4, "group_size": None, "mode": "affine"}}
    assert_read_and_written_back(tmp_path, tensors, recipe, weight)


def test_of_overlapping_targets_the_first_in_sorted_order_wins(tmp_path):
    tensors, settings, weight = case("ct_int4")
    (right,) = settings["config_groups"].values()
    wrong = right | {"weights": right["weights"] | {"num_bits": 8}}
    groups = {"a": wrong | {"targets": ["re:p.*", "Linear"]}, "b": right | {"targets": ["re:.*j"]}}
    assert_read_and_written_back(tmp_path, tensors, settings | {"config_groups": groups}, weight)


def with_gptq_layer(tmp_path, **extra):
    tensors = tensors_of("llama")
    outputs, inputs = tensors.pop(f"{UP}.weight").shape
    zeros = words(np.full((inputs // 32, outputs), 7))
    tensors |= gptq(zeros, UP, RNG.integers(0, 16, (inputs, outputs))) | extra
    return written(tmp_path / "in", config_of("llama") | {"quantization_config": GPTQ}, tensors)


def test_biases_of_zeros_and_cache_scales_are_accepted_and_exported(tmp_path):
    bias = np.zeros(config_of("llama")["intermediate_size"], np.float16)
    source = with_gptq_layer(tmp_path, **{f"{UP}.bias": bias, f"{UP}.k_scale": np.ones(1, np.float32)})
    sx.save_pretrained(sx.load_pretrained(source), tmp_path / "out")
    assert stored(tmp_path / "out") == stored(source)
    with pytest.raises(errors.FormatError, match=f"{UP}.bias"):
        sx.load_pretrained(with_gptq_layer(tmp_path, **{f"{UP}.bias": bias + 1}))


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: key.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda key: f"state_dict.module.{key}",
    ],
)
def test_what_a_trainer_adds_to_the_keys_is_dropped(tmp_path, rename):
    tensors = {rename(key): value for key, value in tensors_of("llama").items()}
    for key in ("optimizer.state.0.exp_avg", "callbacks.ModelCheckpoint{}.best_model_score", "rng_state"):
        tensors[key] = np.ones(2, np.float32)
    sx.save_pretrained(sx.load_pretrained(sx.open(tensors, config=config_of("llama"))), tmp_path / "out")
    assert stored(tmp_path / "out") == stored(saved(tmp_path / "plain", tensors_of("llama")))

    (saved(tmp_path / "run", tensors) / "config.json").write_text(json.dumps(config_of("llama")))
    sx.export(tmp_path / "run", tmp_path / "all")
    assert len(stored(tmp_path / "all")) == len(tensors)
    assert stored(tmp_path / "all").keys() > stored(tmp_path / "plain").keys()
    assert "warning" not in run("convert", tmp_path / "run", tmp_path / "model", "--model-only")
    assert stored(tmp_path / "model") == stored(tmp_path / "plain")


def test_the_advice_of_load_pretrained_can_be_followed():
    tensors, config = tensors_of("llama"), config_of("llama")
    reward = sx.open(tensors | {"score.weight": np.ones((1, 2), np.float32)}, config=config)
    with pytest.raises(errors.UnusedSourceError, match="list it in `ignore`"):
        sx.load_pretrained(reward)
    sx.load_pretrained(reward, ignore=["score.*"])

    twice = {f"{owner}.{key}": value for owner in ("model", "ema") for key, value in tensors.items()}
    with pytest.raises(errors.CheckpointError, match=r"`ignore`, as 'ema\.\*'"):
        sx.load_pretrained(sx.open(twice, config=config))
    sx.load_pretrained(sx.open(twice, config=config), ignore="ema.*")

    norm = {"model.norm.weight": tensors.pop("model.norm.weight")}
    with pytest.raises(errors.MissingSourceError, match=r"over=other") as raised:
        sx.load_pretrained(sx.open(tensors, config=config))
    assert "sx.keep" not in str(raised.value)
    sx.load_pretrained(sx.open(tensors, config=config, over=norm))
