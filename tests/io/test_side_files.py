"""What an export carries beside the weights, and what it leaves alone."""

import json

import pytest

import shardax as sx
from shardax.errors import ExportError, ShardaxWarning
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


def test_a_users_own_tokenizer_stays_whole_with_a_warning(tmp_path):
    folder = source(
        tmp_path / "source", {"tokenizer.json": "old", "vocab.json": "old", "chat_template.jinja": "t"}
    )
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tokenizer.json").write_text("mine")
    for _ in range(2):
        with pytest.warns(ShardaxWarning, match="its own tokenizer.json"):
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
