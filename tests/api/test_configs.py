from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax import errors

ROOT = Path(__file__).parents[2]
READY = sorted(set((ROOT / "configs").glob("*.toml")) - {ROOT / "configs/demo.toml"})
FULL = """version = 1
dtype = "bfloat16"
[mesh]
fsdp = -1
tp = 2
[layouts."*.kernel"]
flat = "fsdp"
units = [1, 2]
block = "row"
keep = 1
spec = ["", "", "tp"]
[layouts."*"]
[quantize."lm_head"]
format = "dense"
[quantize."*"]
format = "affine"
bits = 3
"""


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    return sx.read_config(tmp_path / "c.toml", devices=6)


@pytest.mark.parametrize("path", READY, ids=lambda path: path.stem)
def test_a_ready_file_loads_a_model_in_less_memory_on_each_device(path):
    config = {
        "model_type": "mixtral",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "vocab_size": 64,
    }
    config |= {
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    }
    like = sx.models.abstract(config, dtype=np.float32)
    source = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
    plan = sx.plan(like, source, **sx.read_config(path))
    assert plan.load().layers and max(plan.device_bytes) < 0.3 * sx.plan(like, source).device_bytes[0]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_file_is_read_however_an_editor_saved_it(tmp_path, encoding, newline):
    found = read(tmp_path, FULL.replace("\n", newline), encoding)
    assert dict(found["mesh"].shape) == {"fsdp": 3, "tp": 2} and found["dtype"] == "bfloat16"
    assert found["layouts"] == {
        "*.kernel": sx.Ragged("fsdp", (1, 2), "row", keep=1, within=P(None, None, "tp")),
        "*": P(),
    }
    assert found["quantize"] == {"lm_head": None, "*": sx.Affine(3, 64)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[mesh]", "[mseh]", "mseh is unknown.*'mesh'"),
        ("units", "unit", "unit is unknown.*'units'"),
        ("bits = 3", 'bits = "3"', "bits must be an integer.*Drop the quotes"),
        ("tp = 2", "tp = true", "mesh.tp must be an integer"),
        ("tp = 2", "tp = 4", "a multiple of 4 devices, but there are 6"),
        ('flat = "fsdp"', 'flat = "fdsp"', "'fdsp'.*'fsdp'"),
        ('flat = "fsdp"', "", "means nothing without `flat`"),
        ('"affine"', '"afine"', "'afine'.*'affine'"),
        ('"bfloat16"', '"bf16"', "dtype is 'bf16'"),
        ("bits = 3", "bits = 7", "bits must be one of"),
        ("[1, 2]", "[1, -2]", "negative"),
        ('[layouts."*"]', "[layouts.up.kernel]", "Put a glob with dots in quotes"),
        ("keep = 1", "keep = ", "line 10"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_a_way_out(tmp_path, old, new, message):
    with pytest.raises(errors.ConfigError, match=f"c.toml.*{message}"):
        read(tmp_path, FULL.replace(old, new))


def test_a_misspelt_axis_name_is_pointed_out(tmp_path):
    with pytest.warns(errors.ShardaxWarning, match="haeds.*'heads'"):
        read(tmp_path, FULL.replace('spec = ["", "", "tp"]', 'axes = { haeds = "tp" }'))


def test_a_file_in_another_encoding_is_refused_by_that_cause(tmp_path):
    with pytest.raises(errors.ConfigError, match="c.toml.*not UTF-8"):
        read(tmp_path, FULL, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 500_000, "nested too deeply"),
        ("a = " + "{a = " * 100_000, "nested too deeply"),
        ("a" + ".a" * 400_000 + " = 1", "dots"),
        ("#" * 2**21, "larger than"),
    ],
    ids=["arrays", "tables", "keys", "size"],
)
def test_a_file_beyond_the_limits_is_refused(tmp_path, text, message):
    with pytest.raises(errors.ConfigError, match=message):
        read(tmp_path, text)


def test_brackets_in_a_comment_are_no_nesting(tmp_path):
    assert read(tmp_path, "# " + "[" * 100 + "\n" + FULL)["dtype"] == "bfloat16"


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(errors.VersionError, match="version 2"):
        read(tmp_path, "version = 2\nnew = true")


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(errors.ConfigError, match="sets nothing"):
        read(tmp_path, "")


@pytest.mark.parametrize("table", ['[quantize."head.*"]\nformat = "dense"', '[layouts."head.*"]'])
def test_a_glob_that_comes_after_the_one_for_everything_is_refused(table, tmp_path):
    with pytest.raises(errors.ConfigError, match=r'"head\.\*" has no effect'):
        read(tmp_path, FULL + table)
