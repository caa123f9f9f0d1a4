"""An export has all that its source had, and nothing of what was in its folder before."""

import json
import random
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import shardax as sx
from shardax.errors import CheckpointError, ExportError, ShardaxWarning
from tests.cli.test_commands import run
from tests.files import numbered, saved
from tests.meshes import mesh_of
from tests.models.test_families import in_mxfp4
from tests.models.tiny import FOLDER, NAMES, assert_same_tensors, config_of, tensors_in, tensors_of, written

pytestmark = pytest.mark.slow

SIDE_FILES = (
    *(
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "vocab.json",
        "merges.txt",
        "added_tokens.json",
    ),
    *("chat_template.jinja", "additional_chat_templates/tools.jinja", "generation_config.json"),
    "preprocessor_config.json",
)
TOWERS = ["*visual.*", "*vision_tower.*", "*multi_modal_projector.*", "*embed_vision.*"]
CORRECTION = "model.layers.1.mlp.gate.e_score_correction_bias"


def published(folder, name, rng):
    """A copy of a tiny model with some side files of its own."""
    shutil.copytree(FOLDER / name, folder, ignore=shutil.ignore_patterns("*.npz"))
    for file in rng.sample(SIDE_FILES, 5):
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps({"of": folder.name}))
    return folder


def small_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("model"))
    return {str(path.relative_to(folder)): json.loads(path.read_text()) for path in files}


@pytest.mark.parametrize("name", NAMES)
def test_every_family_replaces_an_older_model_whole(name, tmp_path):
    rng = random.Random(name)
    source = published(tmp_path / "source", name, rng)
    out = published(tmp_path / "older", rng.choice(NAMES), rng)
    if rng.random() < 0.5:  # as shardax wrote it, and not as transformers did
        sx.export(out, out := tmp_path / "out", shard_bytes=20_000)
    (out / "notes.json").write_text("1")
    model = sx.load_pretrained(source)
    assert sx.save_pretrained(model, out) == ()
    assert_same_tensors(tensors_in(out), tensors_of(name))
    assert small_files(out) == small_files(source) | {"notes.json": 1}
    for ours, theirs in zip(jax.tree.leaves(sx.load_pretrained(out)), jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_model_with_a_tower_is_saved_over_its_source_again_and_again(tmp_path):
    folder = shutil.copytree(FOLDER / "gemma3_vl", tmp_path / "model")
    model = sx.load_pretrained(folder, mesh=mesh_of(fsdp=3), layouts=sx.Flat("fsdp"))
    for target in (folder, folder, tmp_path / "other"):
        sx.save_pretrained(model, target)
        assert_same_tensors(tensors_in(target), tensors_of("gemma3_vl"))


def test_a_tower_whose_files_are_gone_stops_the_export_before_it_writes(tmp_path):
    plan = sx.models.plan(sx.open(shutil.copytree(FOLDER / "qwen3_5_moe_vl", tmp_path / "source")))
    model = plan.load()
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(ExportError, match="visual.*`ignore`"):
        sx.save_pretrained(model, tmp_path / "out")
    with pytest.raises(ExportError, match=r"visual.*`copy=\(\)`"):
        plan.export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert sx.save_pretrained(model, tmp_path / "out", ignore="*.visual.*") == plan.carried


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("_vl")])
def test_without_its_towers_a_model_is_written_as_its_text_model(name, tmp_path):
    model = sx.load_pretrained(FOLDER / name)
    towers = [glob for glob in TOWERS if any(glob.strip("*") in key for key in tensors_of(name))]
    sx.save_pretrained(model, tmp_path, ignore=towers)
    checkpoint = sx.open(tmp_path)
    assert checkpoint.config["model_type"] == config_of(name)["text_config"]["model_type"]
    assert checkpoint.config["architectures"][0].endswith("ForCausalLM")
    assert "model.embed_tokens.weight" in checkpoint and not sx.models.plan(checkpoint).ignored
    assert sx.models.describe(checkpoint).architecture == model.architecture


def test_jit_does_not_hand_a_model_the_tower_of_another(tmp_path):
    tensors = tensors_of("gemma3_vl")
    other = {key: 2 * value if key.startswith("vision") else value for key, value in tensors.items()}
    through_jit = jax.jit(lambda model: model)
    for name, own in (("first", tensors), ("second", other)):
        model = sx.load_pretrained(written(tmp_path / name, config_of("gemma3_vl"), own))
        sx.save_pretrained(through_jit(model), tmp_path / "out")
        assert_same_tensors(tensors_in(tmp_path / "out"), own)


def test_ignored_tensors_are_copied_on_request(tmp_path):
    source = saved(tmp_path / "source", {"w": numbered(2), "tower.w": numbered(3), "old": numbered(1)})
    plan = sx.plan({"w": numbered(2)}, source, ignore=["tower.*", "old"])
    plan.export(plan.load(), tmp_path / "out", copy="tower.*")
    assert_same_tensors(tensors_in(tmp_path / "out"), {"w": numbered(2), "tower.w": numbered(3)})
    with pytest.raises(CheckpointError, match="'w' matches no key of the ignored keys"):
        plan.export(plan.load(), tmp_path / "out", copy="w")


def test_a_plan_rounds_trained_values_only_on_request(tmp_path):
    source = saved(tmp_path / "source", {"w": numbered(2, dtype=jnp.bfloat16)})
    plan = sx.plan({"w": numbered(2)}, source, cast=True)
    trained = {"w": plan.load()["w"] + 1e-3}
    plan.export(trained, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), jax.device_get(trained))


@pytest.mark.parametrize("verb", ["save_pretrained", "plan", "export", "orbax", "records"])
def test_no_cast_rounds_the_routers_correction(verb, tmp_path):
    tensors = {key: value.astype(np.float32) for key, value in tensors_of("glm4_moe").items()}
    tensors[CORRECTION] = 7 + np.arange(len(tensors[CORRECTION]), dtype=np.float32) / 1000
    source, out = written(tmp_path / "source", config_of("glm4_moe"), tensors), tmp_path / "out"
    plan = sx.models.plan(sx.open(source))
    if verb == "save_pretrained":
        sx.save_pretrained(plan.load(), out, dtype=jnp.bfloat16)
    elif verb == "plan":
        plan.export(plan.load(), out, dtype=jnp.bfloat16)
    elif verb == "export":
        sx.export(source, out, dtype=jnp.bfloat16)
    else:
        run(
            "convert", source, out, "--dtype", "bfloat16", "--to", verb, *["--world", 2] * (verb == "records")
        )
    np.testing.assert_array_equal(np.asarray(sx.open(out)[CORRECTION]), tensors[CORRECTION], strict=True)
    assert sx.open(out)["model.norm.weight"].dtype == jnp.bfloat16


def test_a_cast_keeps_the_step_counts_of_an_optimizer(tmp_path):
    sx.export({"state.0.step": np.float32(1001), "state.0.exp_avg": numbered(2)}, tmp_path, dtype="bfloat16")
    assert np.asarray(sx.open(tmp_path)["state.0.step"]) == 1001


def test_numbers_and_strings_survive_conversions(tmp_path):
    scalars = {"step": 7, "run.name": "first", "run.rate": 0.5}
    tree = {"w": numbered(3), "step": 7, "run": {"name": "first", "rate": 0.5}}
    (source := tmp_path / "state.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    for kind in ("safetensors", "orbax", "records"):
        run("convert", source, source := tmp_path / kind, "--to", kind, *["--world", 2] * (kind == "records"))
        assert (list(sx.open(source)), sx.open(source).scalars) == (["w"], scalars)


def test_a_distributed_checkpoint_that_may_lack_ranks_is_converted_only_with_their_number(tmp_path):
    source = FOLDER.parent / "containers" / "fsdp2_safetensors"
    count = len({path.name[:11] for path in source.glob("shard-*")})
    with pytest.raises(CheckpointError, match=f"ranks={count}"):
        sx.export(source, tmp_path)
    with pytest.raises(CheckpointError, match=f"and not of {count + 1}"):
        sx.export(source, tmp_path, ranks=count + 1)
    run("convert", source, tmp_path, "--source-ranks", count)
    assert sx.open(tmp_path).keys() == sx.open(source).keys()


def test_a_ported_model_is_exported_without_a_trainers_steps(tmp_path):
    source = sx.open({"module._orig_mod.fc.weight": numbered(2, 2)}, config={"model_type": "bert"})
    plan = sx.plan({"w": numbered(2, 2)}, source, {"w": "module._orig_mod.fc.weight"})
    plan.export(plan.load(), tmp_path)
    assert list(sx.open(tmp_path)) == ["fc.weight"]


def test_gpt_oss_with_some_experts_merged_is_written_for_transformers(tmp_path):
    base = sx.load_pretrained(in_mxfp4(tmp_path / "source")[0])
    model = sx.nn.merge_lora(sx.nn.add_lora(base, "layers.1.mlp.experts.*", rank=2, rngs=nnx.Rngs(0)))
    with pytest.warns(ShardaxWarning, match="written dense"):
        sx.save_pretrained(model, tmp_path / "out")
    assert sx.open(tmp_path / "out").keys() == tensors_of("gpt_oss").keys()
    assert "quantization_config" not in sx.open(tmp_path / "out").config


def test_a_config_names_its_class_and_its_tie_where_readers_look(tmp_path):
    sx.save_pretrained(sx.models.create(config_of("qwen2") | {"architectures": None}), tmp_path / "a")
    assert sx.open(tmp_path / "a").config["architectures"] == ["Qwen2ForCausalLM"]
    config = config_of("qwen3_5_moe_vl")
    config["text_config"]["tie_word_embeddings"] = True
    tensors = {key: value for key, value in tensors_of("qwen3_5_moe_vl").items() if key != "lm_head.weight"}
    sx.save_pretrained(sx.load_pretrained(sx.open(tensors, config=config)), tmp_path / "b")
    assert sx.open(tmp_path / "b").config["tie_word_embeddings"] is True


def test_a_head_stays_packed_if_the_family_leaves_it_untied_without_saying_so(tmp_path):
    config = config_of("llama")
    del config["tie_word_embeddings"]
    sx.save_pretrained(sx.quantize(sx.models.create(config), sx.Int8()), tmp_path)
    assert sx.open(tmp_path)["lm_head.weight"].format == sx.Int8()
    assert sx.open(tmp_path).config["tie_word_embeddings"] is False
