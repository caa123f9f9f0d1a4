"""A save that fails at any point loses nothing that was saved before."""

import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import shardax as sx
from shardax.errors import CheckpointError
from shardax.state.converters import to_records
from tests.meshes import mesh_of
from tests.processes import run_processes
from tests.state.states import assert_same

MOMENTS = 20


def tree_of(step):
    return {
        f"w{index}": np.random.default_rng([step, index]).random((301, 401), np.float32) for index in range(6)
    }


def sharded(step):
    return sx.shard(tree_of(step), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3))


def save_step(folder, step, tree):
    with ocp.CheckpointManager(Path(folder) / "steps") as manager:
        assert manager.save(step, args=sx.args.Save(tree))


def save_both_ways(folder, step, tree):
    save_step(folder, step, tree)
    sx.save(Path(folder) / "latest", tree, overwrite=True)


def run_until(folder, seconds):
    """Saves in a forked child, which is killed after `seconds`. Returns how long it ran."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            tree = sharded(2)
            os.write(writing, b".")
            save_both_ways(folder, 2, tree)
        finally:
            os._exit(0)
    os.close(writing)
    os.read(reading, 1)
    start = time.monotonic()
    if seconds is not None:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return time.monotonic() - start


def kill_at_each_moment(root):
    # This process starts no JAX back end, so it can fork, which spares each child the imports.
    assert callable(sx.save) and sx.args and callable(sx.shard)
    whole = min(run_until(f"{root}/{name}", None) for name in ("timed", "timed again"))
    for moment in range(MOMENTS):
        run_until(f"{root}/{moment}", whole * (moment + 0.5) / MOMENTS)


@pytest.mark.slow
def test_a_process_killed_at_any_moment_leaves_the_previous_step_whole_and_the_retry_works(tmp_path):
    first, second = tree_of(1), tree_of(2)
    save_both_ways(tmp_path / "start", 1, sharded(1))
    for name in ("timed", "timed again", *map(str, range(MOMENTS))):
        shutil.copytree(tmp_path / "start", tmp_path / name)
    run_processes(kill_at_each_moment, tmp_path, processes=1, devices=3)
    cut_short = 0
    for moment in range(MOMENTS):
        folder = tmp_path / str(moment)
        cut_short += any(folder.rglob("*.orbax-checkpoint-tmp*"))
        assert_same(sx.restore(folder / "steps" / "1", first), first)
        latest = sx.restore(folder / "latest", first)
        assert_same(latest, first if latest["w0"][0, 0] == first["w0"][0, 0] else second)
        if not (folder / "steps" / "2").exists():
            save_step(folder, 2, second)
        sx.save(folder / "latest", second, overwrite=True)
        for path in (folder / "steps" / "2", folder / "latest"):
            assert_same(sx.restore(path, first), second)
        assert sorted(child.name for child in folder.iterdir()) == ["latest", "steps"]
    assert cut_short, "no kill fell inside a save"


def save_without_room(folder):
    tree = sharded(2)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    with pytest.raises(CheckpointError, match=r"latest.* could not be saved.*File too large"):
        sx.save(Path(folder) / "latest", tree, overwrite=True)
    with pytest.raises(CheckpointError, match="File too large"):
        save_step(folder, 2, tree)
    with pytest.raises(CheckpointError, match="File too large"):
        sx.records.write(Path(folder) / "rank.safetensors", sx.records.take(tree, 0, save_id="1"))


@pytest.mark.slow
def test_a_disk_that_takes_no_more_gives_an_error_and_keeps_the_previous_step(tmp_path):
    save_both_ways(tmp_path, 1, sharded(1))
    sx.records.write(tmp_path / "rank.safetensors", sx.records.take(sharded(1), 0, save_id="1"))
    run_processes(save_without_room, tmp_path, processes=1, devices=3)
    assert sorted(child.name for child in tmp_path.iterdir()) == ["latest", "rank.safetensors", "steps"]
    assert ocp.CheckpointManager(tmp_path / "steps").all_steps() == [1]
    for path in (tmp_path / "steps" / "1", tmp_path / "latest"):
        assert_same(sx.restore(path, tree_of(0)), tree_of(1))
    assert sx.records.read(tmp_path / "rank.safetensors")[0].save_id == "1"
    save_both_ways(tmp_path, 2, sharded(2))


def test_nothing_is_replaced_unasked_and_no_other_checkpoint_is_hidden(tmp_path):
    sx.save(tmp_path / "100", {"w": 1.0})
    with pytest.raises(CheckpointError, match="overwrite=True"):
        sx.save(tmp_path / "100", {"w": 2.0})
    with pytest.raises(CheckpointError, match="holds 100, which"):
        sx.save(tmp_path, {"w": 2.0}, overwrite=True)
    assert sx.restore(tmp_path / "100", {"w": 0.0}) == {"w": 1.0}


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


@pytest.mark.parametrize("writer", ["shardax", "step", "plain zarr"])
def test_an_overwrite_deletes_the_old_checkpoint_and_nothing_else(tmp_path, writer):
    run, old = tmp_path / "1", {"w": np.ones(2), "gone": np.ones(1), "name": "old"}
    if writer == "shardax":
        sx.save(run, old)
    elif writer == "step":
        with ocp.CheckpointManager(tmp_path) as manager:
            manager.save(1, args=ocp.args.Composite(state=sx.args.Save(old), data=ocp.args.JsonSave({})))
    else:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(run, old)
    before = {name for name in files_in(run) if (run / name).is_file()}
    sx.save(run / "best", {"w": 2.0})
    for name in ("notes.txt", "best.pt", "d/mine", "logs/events", "own/.zarray"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    users = {name for name in files_in(run) if (run / name).is_file()} - before
    run.chmod(0o750)
    identity = run.stat().st_ino, run.stat().st_mode

    sx.save(run, {"w": 3.0}, overwrite=True)
    sx.save(tmp_path / "fresh", {"w": 3.0})
    assert users <= files_in(run) and (run.stat().st_ino, run.stat().st_mode) == identity
    assert len(
        files_in(run) - users - {"logs", "own", "best"} - {f"best/{n}" for n in files_in(run / "best")}
    ) == len(files_in(tmp_path / "fresh") | {"d"})
    assert [sx.restore(path, {"w": 0.0})["w"] for path in (run, run / "best")] == [3, 2]


@pytest.mark.parametrize("path", [".", "../run", "a\\b", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_what_is_saved_at_a_relative_or_odd_path_is_restored_from_it(tmp_path, monkeypatch, path):
    (tmp_path / "here" / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    for value in (1, 2):
        sx.save(path, {"w": np.full(3, value)}, overwrite=True)
        assert sx.restore(path, {"w": np.zeros(3, int)})["w"].sum() == 3 * value
    assert os.path.isdir("lost+found")


def test_an_overwrite_follows_a_link(tmp_path):
    sx.save(tmp_path / "scratch", {"w": 1.0})
    (tmp_path / "latest").symlink_to(tmp_path / "scratch")
    sx.save(tmp_path / "latest", {"w": 2.0}, overwrite=True)
    assert sx.restore(tmp_path / "scratch", {"w": 0.0}) == {"w": 2.0}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["latest", "scratch"]


@pytest.mark.parametrize("victim", ["ranks", "ranks/.env"])
def test_a_conversion_to_records_spares_a_file_and_hidden_files(tmp_path, victim):
    (tmp_path / victim).parent.mkdir(exist_ok=True)
    (tmp_path / victim).write_text("mine")
    source = sx.open({"w": np.ones(3, np.float32)})
    options = {"world": 2, "rank": None, "save_id": None, "overwrite": True, "progress": None}
    with pytest.raises(CheckpointError, match="Choose another"):
        to_records(source, source, tmp_path / "ranks", **options)
    assert (tmp_path / victim).read_text() == "mine"
