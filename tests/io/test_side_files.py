"""What an export carries beside the weights, and what it leaves alone."""

import json

import pytest

import shardax as sx
from shardax.errors import ExportError
from tests.files import numbered, saved

CONFIG = {"auto_map": {"AutoModel": "code/model.Toy", "AutoConfig": "other/repo--toy.Config"}}
CARRIED = {
    "tokenizer.json": "{}",
    "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["slow.Toy", None]}}),
    "slow.py": "from . import tables, absent",
    "tables.py": "",
    "code/model.py": "import os\nfrom .layers import (\n    Block,\n)",
    "code/layers.py": "from .model import Toy",
    "qwen.tiktoken": "",
    "additional_chat_templates/tools.jinja": "",
    "preprocessor_config.json": "{}",
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "../outside"}]),
    "1_Pooling/config.json": "{}",
    "LICENSE": "",
}
LEFT = {
    "train.py": "",
    "secrets.json": "{}",
    "checkpoint-500/tokenizer.json": "{}",
    "../outside/config.json": "{}",
}


def source(folder, files, config=CONFIG):
    saved(folder, {"w": numbered(2)}, config=config)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def beside(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("model.safe"))
    return {
        str(path.relative_to(folder)): path.read_text() for path in files if path != folder / "config.json"
    }


def test_an_export_carries_what_its_config_and_readers_need_and_nothing_else(tmp_path):
    folder = source(tmp_path / "source", CARRIED | LEFT)
    sx.export(folder, tmp_path / "entries")
    plan = sx.plan({"w": numbered(2)}, folder)
    plan.export(plan.load(), tmp_path / "tree")
    assert beside(tmp_path / "entries") == beside(tmp_path / "tree") == CARRIED


def test_a_users_own_tokenizer_stays_whole(tmp_path):
    folder = source(
        tmp_path / "source", {"tokenizer.json": "old", "vocab.json": "old", "chat_template.jinja": "t"}
    )
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tokenizer.json").write_text("mine")
    for _ in range(2):
        sx.export(folder, tmp_path / "out")
        assert beside(tmp_path / "out") == {"tokenizer.json": "mine", "chat_template.jinja": "t"}
    sx.export(folder, tmp_path / "out", files={"tokenizer.json": b"asked for"})
    assert beside(tmp_path / "out")["tokenizer.json"] == "asked for"


def test_the_tokenizer_of_an_earlier_export_is_replaced_whole(tmp_path):
    sx.export(source(tmp_path / "first", {"tokenizer.json": "1", "added_tokens.json": "1"}), tmp_path / "out")
    sx.export(source(tmp_path / "second", {"tokenizer.json": "2"}), tmp_path / "out")
    assert beside(tmp_path / "out") == {"tokenizer.json": "2"}


@pytest.mark.parametrize(
    "name", ["../up", "model.safetensors", "./model.safetensors.index.json", ".shardax-x"]
)
def test_a_file_that_would_displace_the_weights_is_refused(tmp_path, name):
    with pytest.raises(ExportError, match="name of its own"):
        sx.export({"w": numbered(2)}, tmp_path / "out", files={name: b""})
    assert list(tmp_path.iterdir()) == []


def test_files_that_the_user_adds_stay_with_their_model_and_are_never_deleted_for_another(tmp_path):
    first = source(tmp_path / "first", {"tokenizer.json": "1"})
    sx.export(first, tmp_path / "out")
    mine = {"tokenizer.json": "with new tokens", "generation_config.json": "{}", "notes.txt": "mine"}
    for name, text in mine.items():
        (tmp_path / "out" / name).write_text(text)
    sx.export(first, tmp_path / "out", dtype="bfloat16")
    assert beside(tmp_path / "out") == mine
    with pytest.raises(ExportError, match="another model with generation_config.json, tokenizer.json"):
        sx.export(source(tmp_path / "second", {"tokenizer.json": "2"}), tmp_path / "out")
    assert beside(tmp_path / "out") == mine


def test_the_side_files_of_another_tools_model_go_with_its_weights(tmp_path):
    users = {"notes.txt": "", "best.model": "", "LICENSE": "", "train.py": ""}
    old = {"vocab.json": "", "chat_template.jinja": "", "generation_config.json": "{}", "tokenizer.json": "1"}
    sx.export(source(tmp_path / "new", {"tokenizer.json": "2"}), source(tmp_path / "out", users | old))
    assert beside(tmp_path / "out") == users | {"tokenizer.json": "2"}


def test_bare_arrays_update_a_model_only_if_they_have_its_shapes(tmp_path):
    folder = source(tmp_path, {"tokenizer.json": "1"})
    with pytest.raises(ExportError, match="another model with config.json, tokenizer.json"):
        sx.export({"w": numbered(3)}, folder)
    sx.export({"w": 2 * numbered(2)}, folder)
    assert (sx.open(folder).config, beside(folder)) == (CONFIG, {"tokenizer.json": "1"})


def test_an_oversized_side_file_is_refused_unread(tmp_path):
    with open(source(tmp_path / "source", {}) / "tokenizer.json", "wb") as file:
        file.truncate(101_000_000)
    with pytest.raises(sx.errors.CheckpointError, match="tokenizer.json.*the limit"):
        sx.export(tmp_path / "source", tmp_path / "out")
