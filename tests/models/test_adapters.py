import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import shardax as sx
from shardax.errors import (
    CheckpointError,
    ConfigError,
    ExportError,
    MissingSourceError,
    ShapeMismatchError,
    UnusedSourceError,
)
from shardax.layouts.trees import flatten
from tests.meshes import mesh_of
from tests.models.tiny import FOLDER, SMOLLM2, expected, loaded, peer_logits
from tests.nn.stock import Stock

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def trained(model, *targets):
    """`model` with adapters that are not zero, of another rank and scale for each of `targets`."""
    for rank, target in enumerate(targets, 2):
        model = sx.nn.add_lora(model, target, rank=rank, alpha=5, rngs=nnx.Rngs(rank))
    (leaves, rebuild), rng = flatten(model), np.random.default_rng(0)
    values = [
        jax.numpy.asarray(rng.normal(0, 0.1, x.shape), np.float32) if x.path.endswith("lora.b") else x.value
        for x in leaves
    ]
    return rebuild(values)


def stacked():
    """Three layers with a leading axis, as `sx.scan` takes them."""
    layers = {
        "linear": nnx.Linear(8, 4, rngs=nnx.Rngs(0)),
        "experts": sx.nn.Experts(2, 8, 4, rngs=nnx.Rngs(0)),
    }
    layers["experts"].kernel = nnx.Param(layers["experts"].kernel[...])
    return jax.tree.map(lambda weight: jax.numpy.stack([weight] * 3), layers)


def corrections(model):
    return {
        path: node.lora.scale * np.asarray(node.lora.a[...]) @ np.asarray(node.lora.b[...])
        for path, node in nnx.iter_graph(sx.unshard(model))
        if hasattr(node, "lora")
    }


@pytest.mark.parametrize(
    ("base", "targets"),
    [
        (Stock, ["up", "experts"]),
        (stacked, ["linear", "experts"]),
        (lambda: loaded("phi3"), ["*.q_proj", "*.v_proj"]),
        (lambda: loaded("mixtral"), [["*.0.*.down_proj", "*.gate"], "*.up_proj"]),
    ],
    ids=["stock", "stacked", "fused", "experts"],
)
def test_adapters_come_back_as_they_were_saved(base, targets, tmp_path):
    model = trained(base(), *targets)
    sx.models.save_adapter(model, tmp_path)
    want, got = corrections(model), corrections(sx.models.load_adapter(base(), tmp_path))
    assert want and sorted(got) == sorted(want)
    for path in want:
        np.testing.assert_allclose(got[path], want[path], atol=1e-6)


@pytest.fixture
def folder(tmp_path):
    sx.models.save_adapter(trained(loaded("llama"), "*.q_proj"), tmp_path)
    return tmp_path


def test_a_flat_model_saves_the_same_file_and_loads_it_flat(folder):
    base = sx.shard(loaded("llama"), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3))
    model = sx.models.load_adapter(base, folder)
    assert model.layers[0].self_attn.q_proj.lora.a.get_raw_value().buffer.shape == (66,)
    sx.models.save_adapter(model, folder / "again")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        assert (folder / "again" / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize(
    "setting",
    [
        {"lora_bias": True},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"modules_to_save": "lm_head"},
        {"init_lora_weights": "pissa"},
        {"rank_pattern": {"*.q_proj": 2}},
        {"target_parameters": "gate.weight"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_variant_that_is_not_plain_lora_or_is_malformed_is_refused_by_name(folder, setting):
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    with pytest.raises(ConfigError, match=next(iter(setting))):
        sx.models.load_adapter(loaded("llama"), folder)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({f"{Q_PROJ}.lora_B.weight": None}, MissingSourceError),
        ({f"{Q_PROJ}.lora_B.weight": np.zeros((2, 64), np.float32)}, ShapeMismatchError),
        ({f"{Q_PROJ}.lora_magnitude_vector": np.zeros(64, np.float32)}, UnusedSourceError),
    ],
)
def test_tensors_that_do_not_fit_the_model_are_named(folder, changes, error):
    file = folder / "adapter_model.safetensors"
    save_file({key: value for key, value in (load_file(file) | changes).items() if value is not None}, file)
    with pytest.raises(error, match=next(iter(changes))):
        sx.models.load_adapter(loaded("llama"), folder)


def test_an_adapter_loads_from_an_open_checkpoint_and_from_a_config_in_utf_16(folder):
    want, file = corrections(sx.models.load_adapter(loaded("llama"), folder)), folder / "adapter_config.json"
    assert json.loads(file.read_text())["base_model_name_or_path"] == str(FOLDER / "llama")
    file.write_text(file.read_text(), encoding="utf-16")
    np.testing.assert_equal(corrections(sx.models.load_adapter(loaded("llama"), sx.open(folder))), want)


def test_an_adapter_is_saved_where_its_path_means(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    model = trained(Stock(), "up")
    sx.models.save_adapter(model, "~/adapter")
    assert corrections(sx.models.load_adapter(Stock(), "~/adapter"))
    with pytest.raises(ExportError, match="no path that can be"):
        sx.models.save_adapter(model, "nowhere://bucket/adapter")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_missing_folder_and_a_model_without_adapters_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="adapter_config"):
        sx.models.load_adapter(loaded("llama"), tmp_path)
    with pytest.raises(ExportError, match="no adapter"):
        sx.models.save_adapter(loaded("llama"), tmp_path)
    with pytest.raises(ExportError, match="only shapes"):
        sx.models.save_adapter(
            sx.nn.add_lora(nnx.eval_shape(Stock), "up", rank=1, rngs=nnx.Rngs(0)), tmp_path
        )


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", ["*.q_proj", ["*.down_proj", "lm_head"]]),
        ("phi3", ["*.q_proj", ["*.v_proj", "*.up_proj"]]),
        ("granitemoe", [["*.o_proj", "*.gate"], "*.experts.*"]),
        ("qwen3_next", [["*.in_proj_k", "*.in_proj_z", "*.in_proj_a"], "*.experts.down_proj"]),
    ],
)
def test_peft_loads_our_adapter(name, targets, tmp_path):
    model, tokens = trained(loaded(name), *targets), expected(name)["tokens"]
    sx.models.save_adapter(model, tmp_path / "adapter")
    assert np.abs(model(tokens) - loaded(name)(tokens)).max() > 0.5
    np.testing.assert_allclose(
        model(tokens), peer_logits(tmp_path, tokens, "torch", FOLDER / name, "adapter"), atol=1e-3
    )


@pytest.mark.peers
@pytest.mark.extended
def test_peft_loads_our_adapter_for_smollm2(tmp_path):
    base, tokens = sx.load_pretrained(SMOLLM2, dtype=np.float32), np.array([[504, 3575, 282, 4649, 314]])
    model = trained(base, ["*.q_proj", "*.v_proj"])
    sx.models.save_adapter(model, tmp_path / "adapter")
    assert np.abs(model(tokens) - base(tokens)).max() > 0.5
    theirs = peer_logits(tmp_path, tokens, "torch", SMOLLM2, "adapter")
    np.testing.assert_allclose(model(tokens), theirs, atol=5e-3)


@pytest.mark.peers
@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "phi3",
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "rank_pattern": {"o_proj": 2},
                "alpha_pattern": {"qkv_proj": 1},
            },
        ),
        ("mixtral", {"target_modules": ["q_proj", "gate", "w1", "w2", "w3"]}),
    ],
)
def test_we_load_an_adapter_of_peft(name, settings, tmp_path):
    tokens, settings = expected(name)["tokens"], json.dumps(settings | {"r": 3, "lora_alpha": 2})
    want = peer_logits(tmp_path, tokens, "new-adapter", FOLDER / name, "adapter", settings)
    assert np.abs(want - loaded(name)(tokens)).max() > 0.5
    np.testing.assert_allclose(
        sx.models.load_adapter(loaded(name), tmp_path / "adapter")(tokens), want, atol=1e-3
    )


@pytest.mark.peers
@pytest.mark.extended
def test_we_load_an_adapter_that_peft_saved_as_a_pickle(tmp_path):
    tokens, settings = expected("llama")["tokens"], json.dumps({"target_modules": ["q_proj"], "r": 3})
    want = peer_logits(tmp_path, tokens, "new-adapter-bin", FOLDER / "llama", "adapter", settings)
    assert [path.suffix for path in tmp_path.glob("adapter/adapter_model.*")] == [".bin"]
    model = sx.models.load_adapter(loaded("llama"), tmp_path / "adapter")
    np.testing.assert_allclose(model(tokens), want, atol=1e-3)
