import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from shardax.errors import BackendError
from shardax.kernels import tune
from shardax.kernels.problems import Device
from shardax.kernels.table import read_table
from shardax.kernels.trust.cases import Checked, compare
from shardax.kernels.trust.worker import Worker
from shardax.kernels.tuning import sweep


@pytest.fixture
def pretended(monkeypatch):
    """Workers whose kernels hang or are wrong as the test says. Decode is the fastest, then prefill."""
    outcomes, timed = {}, []

    class Pretended:
        def __init__(self, seconds, config):
            pass

        def stop(self):
            pass

        def call(self, function, *arguments):
            if function is sweep.choice_seconds:
                timed.append(arguments[1].kernel)
                return {"decode": 1, "prefill": 2, "hopper": 3}.get(timed[-1], 4)
            if function is sweep.baseline_seconds:
                return sweep.Baselines(1, 1)
            if not arguments:
                return Device("cpu")
            if function is not compare:
                return None, []
            if (outcome := outcomes.get(arguments[0].kernel, "ok")) == "hangs":
                raise BackendError("it did not end")
            return Checked(str(arguments[0]), outcome, "")

    monkeypatch.setattr(tune, "Worker", Pretended)
    monkeypatch.setattr(sweep, "torch_seconds", lambda *_: "absent")
    return outcomes, timed


@pytest.mark.parametrize("outcome", ["hangs", "failed"])
def test_kernels_that_pass_are_timed_though_another_fails(pretended, tmp_path, outcome):
    outcomes, timed = pretended
    outcomes["decode"] = outcome
    assert tune.main(["--dry", "--out", str(tmp_path / "table.json")]) == 1
    assert "decode" not in timed
    assert [entry.kernel for entry in read_table(tmp_path / "table.json").entries] == [
        "xla",
        "hopper",
        "prefill",
    ]


def test_no_table_is_written_if_no_kernel_passes(pretended, tmp_path):
    pretended[0].update(decode="failed", prefill="hangs", hopper="skipped")
    assert tune.main(["--dry", "--out", str(tmp_path / "table.json")]) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("arguments", "message"), [([], "--dry"), (["--limit", "nan"], "--limit must")])
def test_tuning_that_cannot_start_says_why(pretended, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        tune.main(arguments)
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_worker_outlives_a_hang_a_crash_and_an_error():
    worker = Worker(2, {})
    failures = [
        (time.sleep, 600, "did not end within 2 s"),
        (os._exit, 7, "status 7"),
        (int, "x", "ValueError"),
    ]
    for function, argument, message in failures:
        process = worker.call(os.getpid)
        with pytest.raises(BackendError, match=message):
            worker.call(function, argument)
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.slow
def test_tuning_rehearses_from_a_checkout_without_orbax_and_writes_a_table_that_loads(tmp_path):
    for absent in ("orbax", "click", "safetensors", "huggingface_hub"):
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "shardax.kernels.tune", "--dry", "--out", tmp_path / "table.json"]
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "of copy bandwidth" in done.stdout
    table = read_table(tmp_path / "table.json")
    assert [(entry.least_rows, entry.most_rows) for entry in table.entries] == [(1, 1), (5, 16), (17, 64)]
    assert "not measured" in table.name
