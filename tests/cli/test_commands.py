import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import shardax as sx
from shardax.cli.main import main
from tests.files import numbered, saved, stored

ROOT = Path(__file__).parents[2]
LLAMA = ROOT / "tests/fixtures/models/llama"
TENSORS = {f"layers.{i}.up.weight": numbered(5, 64, first=i) for i in range(3)} | {"norm.weight": numbered(7)}


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.mark.parametrize("name", ["", *main.commands])
def test_help_has_an_example(name):
    assert f"  shardax {name}" in run(*name.split(), "--help")


def test_help_and_inspect_do_not_wait_for_jax(tmp_path):
    program = """
import sys
from shardax.cli.main import main
main(["--help"], standalone_mode=False)
main(["inspect", sys.argv[1]], standalone_mode=False)
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, saved(tmp_path, TENSORS)], check=True, capture_output=True)


def test_inspect_folds_layers_and_lists_them_on_request(tmp_path):
    saved(tmp_path, TENSORS)
    assert "layers.{0-2}.up.weight  3      [5, 64]  float32  3.84 kB" in run("inspect", tmp_path)
    assert "layers.1.up.weight" in run("inspect", tmp_path, "--all")
    assert (
        json.loads(run("inspect", tmp_path, "--json"))["entries"]["norm.weight"]["tensors"][0]["bytes"] == 28
    )


def test_plan_reports_devices_and_hosts_that_do_not_exist(tmp_path):
    report = json.loads(
        run("plan", saved(tmp_path, TENSORS), "--devices", 64, "--devices-per-host", 32, "--json")
    )
    assert report["device_bytes"] == [3 * 5 * 4 + 4] * 64
    assert [host["needed"] for host in report["hosts"]] == [1920 + 28, 1920]
    table = run("plan", LLAMA, "--devices", 2, "--config", ROOT / "configs/tensor-parallel.toml")
    assert "mlp.up_proj.kernel" in table and "'tp'" in table


def test_plan_takes_a_config():
    plans = [
        json.loads(run("plan", source, "--devices", 4, "--json")) for source in (LLAMA, LLAMA / "config.json")
    ]
    assert plans[0] == plans[1]


def test_convert_overwrites_only_by_force_and_keeps_the_tokenizer(tmp_path):
    (saved(tmp_path / "a", TENSORS) / "tokenizer.json").write_text("{}")
    before = stored(saved(tmp_path / "b", {"mine": numbered(1)}))
    assert "--force" in run("convert", tmp_path / "a", tmp_path / "b", status=2)
    assert stored(tmp_path / "b") == before
    run("convert", tmp_path / "a", tmp_path / "b", "--force", "--quantize", "8bit", "--dtype", "bfloat16")
    assert sx.open(tmp_path / "b")["layers.0.up.weight"].format == sx.Affine(8, 64)
    assert (tmp_path / "b/tokenizer.json").read_text() == "{}"
    assert "4 of 4 entries differ" in run("diff", tmp_path / "a", tmp_path / "b", status=1)
    run("diff", tmp_path / "a", tmp_path / "b", "--tolerance", 1)


def test_diff_finds_absent_reshaped_and_changed_tensors(tmp_path):
    nan = np.float32([np.nan, 1])
    a = {"only": numbered(1), "shape": numbered(2), "value": numbered(2), "nan": nan, "same": nan}
    b = {"shape": numbered(3), "value": numbered(2) + np.float32([0, 0.5]), "nan": numbered(2), "same": nan}
    report = json.loads(run("diff", saved(tmp_path / "a", a), saved(tmp_path / "b", b), "--json", status=1))
    assert {row["key"]: row["largest"] for row in report["differences"]} == {
        "only": None,
        "shape": None,
        "value": 0.5,
        "nan": "inf",
    }


def test_diff_pairs_entries_under_a_prefix_but_does_not_call_the_checkpoints_equal(tmp_path):
    prefixed = {f"module.{key}": values for key, values in TENSORS.items()}
    report = run("diff", saved(tmp_path / "a", TENSORS), saved(tmp_path / "b", prefixed), status=1)
    assert "All 4 entries agree" in report and "different names" in report


@pytest.mark.slow
def test_generate_continues_a_prompt_as_the_library_does(tmp_path):
    model = sx.load_pretrained(LLAMA)
    sx.save_pretrained(model, tmp_path)
    vocab = {chr(256 + token): token for token in range(model.architecture.vocab)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "decoder": {"type": "Fuse"},
        "truncation": {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    expected = "".join(chr(256 + token) for token in [5, 9, *sx.generate(model, [[5, 9]], 3)[0]])
    why = "Stopped after 3 tokens: that is --max-new-tokens."
    assert run("generate", tmp_path, expected[:2], "--max-new-tokens", 3) == f"{expected}\n{why}\n"


@pytest.mark.slow
def test_doctor_checks_the_kernels():
    report = json.loads(run("doctor", "--json"))
    assert "ok" in {check["status"] for check in report["checks"]} and report["versions"]["jax"]
    assert report["verdict"].startswith("OK: all")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "/no/such/folder"], "does not exist"),
        (["inspect"], "Missing argument"),
        (["plan", LLAMA, "--devices", 3, "--config", ROOT / "configs/hybrid.toml"], "a multiple of 4"),
        (["convert", LLAMA, "out", "--to", "records"], "needs --world"),
        (["generate", LLAMA, "hello"], "no tokenizer.json"),
    ],
)
def test_an_error_is_one_line(arguments, message):
    (line,) = run(*arguments, status=2).splitlines()
    assert line.startswith("error: ") and message in line


def test_a_strangers_names_cannot_steer_the_terminal(tmp_path):
    output = run("inspect", saved(tmp_path, {"a\x1b]0;title\x07\nb\u202e": numbered(1)}))
    assert r"a\x1b]0;title\x07\nb\u202e" in output and "\x1b" not in output


def test_diff_folds_layers_sorts_them_by_number_and_gives_relative_errors(tmp_path):
    a = {f"layers.{i}.w": np.float32([3, 4]) for i in range(12)}
    b = {f"layers.{i}.w": np.float32([3, 4 + (2 if i == 10 else 1)]) for i in range(12)}
    folders = saved(tmp_path / "a", a), saved(tmp_path / "b", b)
    row = run("diff", *folders, status=1).splitlines()[2].split()
    assert row == ["layers.{0-11}.w", "12", "float32[2]", "float32[2]", "2", "0.4", "layers.10.w"]
    assert [line.split()[0] for line in run("diff", *folders, "--all", status=1).splitlines()[2:]] == list(a)


def test_plan_points_an_unknown_family_to_its_tensors_which_it_quantizes_as_convert_does(tmp_path):
    saved(tmp_path, TENSORS)
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    assert "--tensors" in run("plan", tmp_path, "--devices", 2, status=2)
    assert "Affine" in run("plan", tmp_path, "--devices", 2, "--tensors", "--quantize", "4bit")


@pytest.mark.parametrize(
    ("typed", "meant"), [("runs/frist", "runs/first"), ("rnus", "runs"), ("last.pt", "last.pth")]
)
def test_a_mistyped_path_is_not_blamed_on_the_hub(typed, meant, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("runs/first").mkdir(parents=True)
    Path("last.pth").touch()
    assert f"{typed} does not exist. Did you mean {tmp_path / meant}?" in run("inspect", typed, status=2)


def test_a_tolerance_of_nan_does_not_make_everything_agree(tmp_path):
    a, b = (saved(tmp_path / str(first), {"x": numbered(2, first=first)}) for first in (1, 100))
    assert "--tolerance" in run("diff", a, b, "--tolerance", "nan", status=2)


def test_inspect_counts_a_tied_tensor_once():
    file = ROOT / "tests/fixtures/containers/legacy.pth"
    entries = json.loads(run("inspect", file, "--json"))["entries"]
    assert entries.pop("tied") == entries["base"]
    values = sum(int(np.prod(entry["shape"])) for entry in entries.values())
    nbytes = sum(entry["tensors"][0]["bytes"] for entry in entries.values())
    assert f"10 entries, {values} values, {nbytes / 1000:.2f} kB" in run("inspect", file)
