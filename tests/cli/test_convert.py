from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import shardax as sx
from tests.cli.test_commands import TENSORS, run
from tests.files import numbered, saved, stored
from tests.meshes import mesh_of
from tests.state.states import assert_same, training_state

SCHEMES = Path(__file__).parents[1] / "fixtures/schemes"


class Tied(nnx.Module):
    def __init__(self, first=1):
        self.embed = nnx.Param(numbered(7, 5, first=first))
        self.head = self.embed
        self.gain = nnx.Param(numbered(first=first))


def test_a_checkpoint_survives_every_kind_and_a_repartition(tmp_path):
    saved(tmp_path / "a", TENSORS)
    run("convert", tmp_path / "a", tmp_path / "b", "--to", "orbax")
    run("convert", tmp_path / "b", tmp_path / "c", "--to", "records", "--world", 8)
    for rank in range(3):
        run("convert", tmp_path / "c", tmp_path / "d", "--to", "records", "--world", 3, "--rank", rank)
    run("convert", tmp_path / "d", tmp_path / "e")
    assert stored(tmp_path / "e") == stored(tmp_path / "a")
    assert run("diff", tmp_path / "b", tmp_path / "d") == "All 4 entries agree.\n"


def test_stock_orbax_restores_a_conversion_as_a_nested_tree(tmp_path):
    tensors = {"a.b.c": numbered(1500, 1500), "a.b": numbered(2), "a.d": numbered(), "e..f": numbered(0, 3)}
    run("convert", saved(tmp_path / "a", tensors), tmp_path / "b", "--to", "orbax")
    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "b")
    found = {"a.b.c": tree["a"]["b.c"], "a.b": tree["a"]["b"], "a.d": tree["a"]["d"], "e..f": tree["e..f"]}
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(found[key], tensor, strict=True)


def test_a_training_state_keeps_its_ties_keys_numbers_and_strings(tmp_path):
    sx.save(tmp_path / "a", training_state() | {"run": "first"})
    run("convert", tmp_path / "a", tmp_path / "b", "--to", "orbax")
    restored = sx.restore(tmp_path / "b", training_state(seed=1) | {"run": ""})
    assert restored.pop("run") == "first" and restored["step"] == 7
    assert_same(restored, training_state())


def test_converted_records_load_into_live_tied_parameters(tmp_path):
    sx.save(tmp_path / "a", {"model": Tied(), "step": 3})
    arguments = ["convert", tmp_path / "a", tmp_path / "b", "--to", "records", "--world", 3]
    run(*arguments)
    live = sx.shard({"model": Tied(first=100)}, sx.Flat("fsdp"), mesh=mesh_of(fsdp=3)) | {"step": 0}
    records = [record for file in (tmp_path / "b").iterdir() for record in sx.records.read(file)]
    assert_same(sx.records.load(live, records), {"model": Tied(), "step": 3})


@pytest.mark.parametrize("scheme", ["gptq_4bit_ordered", "mlx_nvfp4"])
def test_packed_weights_stay_packed_in_orbax(tmp_path, scheme):
    run("convert", SCHEMES / scheme, tmp_path / "b", "--to", "orbax")
    assert "agree" in run("diff", SCHEMES / scheme, tmp_path / "b")


def test_orbax_takes_a_dtype_and_a_format(tmp_path):
    options = ["--quantize", "4bit", "--dtype", "bfloat16"]
    run("convert", saved(tmp_path / "a", TENSORS), tmp_path / "b", "--to", "orbax", *options)
    run("convert", tmp_path / "a", tmp_path / "c", *options)
    assert sx.open(tmp_path / "b")["layers.0.up.weight"].format == sx.Affine(4, 64)
    run("diff", tmp_path / "b", tmp_path / "c")


def test_records_are_repartitioned_in_place_and_leave_no_stale_rank(tmp_path):
    run("convert", saved(tmp_path / "a", TENSORS), tmp_path / "b", "--to", "records", "--world", 8)
    run("convert", tmp_path / "b", tmp_path / "b", "--to", "records", "--world", 3, "--force")
    assert len(list((tmp_path / "b").iterdir())) == 3 and len(list(tmp_path.iterdir())) == 2
    run("diff", tmp_path / "a", tmp_path / "b")


def test_a_single_rank_needs_a_name_for_its_save_and_replaces_nothing(tmp_path):
    one = ["convert", saved(tmp_path / "a", TENSORS), tmp_path / "b", "--to", "records", "--world", 2]
    assert "--save-id" in run(*one, "--rank", 0, status=2)
    run(*one, "--rank", 0, "--save-id", "x")
    assert "--force" in run(*one, "--rank", 0, "--save-id", "x", status=2)
    assert "rank 2 of 2" in run(*one, "--rank", 2, "--save-id", "x", status=2)


@pytest.mark.parametrize(
    ("there", "wanted"),
    [
        (["--to", "safetensors"], ["--to", "orbax"]),
        (["--to", "safetensors"], ["--to", "records", "--world", 2]),
        (["--to", "orbax"], ["--to", "safetensors"]),
        (["--to", "orbax"], ["--to", "records", "--world", 2]),
    ],
)
def test_force_leaves_a_checkpoint_of_another_kind_alone(tmp_path, there, wanted):
    run("convert", saved(tmp_path / "a", TENSORS), tmp_path / "b", *there)
    other = saved(tmp_path / "other", {"mine": numbered(1)})
    assert "another" in run("convert", other, tmp_path / "b", *wanted, "--force", status=2)
    run("diff", tmp_path / "a", tmp_path / "b")


def test_a_glob_that_ignores_nothing_is_an_error(tmp_path):
    output = run(
        "convert", saved(tmp_path / "a", TENSORS), tmp_path / "b", "--ignore", "nrom.weight", status=2
    )
    assert "'norm.weight'" in output


def test_convert_takes_a_scheme_a_group_size_and_a_layout_files_table(tmp_path):
    source, config = saved(tmp_path / "a", TENSORS), tmp_path / "some.toml"
    run(
        "convert",
        source,
        tmp_path / "b",
        "--quantize",
        "4bit",
        "--scheme",
        "compressed-tensors",
        "--group-size",
        32,
    )
    assert sx.open(tmp_path / "b")["layers.0.up.weight"].format == sx.Int4(32)
    config.write_text(
        '[mesh]\ntp = 64\n[layouts."*"]\n[quantize."layers.1.up.kernel"]\nformat = "int4"\ngroup_size = 16\n'
    )
    run("convert", source, tmp_path / "c", "--config", config)
    assert {key: view.format for key, view in sx.open(tmp_path / "c").items() if view.format} == {
        "layers.1.up.weight": sx.Int4(16)
    }
    assert "--group-size goes with" in run("convert", source, tmp_path / "d", "--group-size", 32, status=2)


def test_a_single_rank_is_not_written_into_the_set_that_it_is_read_from(tmp_path):
    run("convert", saved(tmp_path / "a", TENSORS), tmp_path / "b", "--to", "records", "--world", 4)
    (tmp_path / "link").symlink_to(tmp_path / "b")
    one = ["--to", "records", "--world", 3, "--rank", 0, "--force"]
    for source, destination in [("b", "b"), ("b", "link"), ("link", "b")]:
        assert "of its own" in run("convert", tmp_path / source, tmp_path / destination, *one, status=2)
    cast = ["--to", "records", "--world", 4, "--rank", 0, "--force", "--dtype", "float16"]
    assert "of its own" in run("convert", tmp_path / "b", tmp_path / "b", *cast, status=2)
    run("diff", tmp_path / "a", tmp_path / "b")


def test_diff_finds_a_tied_tensor_under_each_of_its_names(tmp_path):
    sx.save(tmp_path / "tied", Tied())
    both = {"embed": numbered(7, 5, first=1), "head": numbered(7, 5, first=1), "gain": numbered(first=1)}
    assert run("diff", tmp_path / "tied", saved(tmp_path / "a", both)) == "All 3 entries agree.\n"
    other = saved(tmp_path / "b", both | {"head": numbered(7, 5, first=2)})
    assert "absent" not in run("diff", other, tmp_path / "tied", status=1)


@pytest.mark.filterwarnings("default::shardax.errors.ShardaxWarning")
def test_quantizing_says_when_stacked_experts_stay_dense(tmp_path):
    source = saved(tmp_path / "a", TENSORS | {"mlp.experts.down_proj": numbered(2, 64, 64)})
    assert "'mlp.experts.down_proj', stay dense" in run(
        "convert", source, tmp_path / "b", "--quantize", "4bit"
    )
    assert "warning" not in run("convert", source, tmp_path / "c")
