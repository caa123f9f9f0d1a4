"""No writer loses what was saved: not when it is killed, raced, or given an odd folder."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import shardax as sx
from shardax.errors import CheckpointError, ExportError
from shardax.io.files import disk, lease
from tests.files import saved
from tests.fixtures.write_checkpoints import ROOT
from tests.io.writers import WRITERS, leftovers, opened, tree

CHANGES = ("rename", "replace", "link", "symlink", "unlink", "rmdir")


@pytest.fixture(params=["links", "no links"])
def links(request, monkeypatch):
    """Without them, it is like a network or FUSE mount."""

    def unsupported(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    if request.param == "no links":
        monkeypatch.setattr(os, "link", unsupported)
    return request.param == "links"


def states_of(write, folder, copies):
    """Copies of `folder` from before each change of a name in it, which is what a kill at that moment leaves."""
    states, seen = [], set()

    def copying(call):
        def copy_first(*args, **options):
            if threading.current_thread() is not threading.main_thread():
                return call(*args, **options)
            names = [path for path in folder.rglob("*") if ".lease" not in str(path.parent)]
            if (listing := frozenset((path, path.lstat().st_ino) for path in names)) not in seen:
                seen.add(listing)
                states.append(copies / str(len(states)))
                subprocess.run(["cp", "-a", folder, states[-1]], check=True)
            return call(*args, **options)

        return copy_first

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "LEASE_SECONDS", 3600)  # a renewal would rename a file under `cp`
        for name in CHANGES:
            patch.setattr(os, name, copying(getattr(os, name)))
        write()
    return states


def write_after_kill(writer, path, n):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "LEASE_SECONDS", 0.01)
        writer.write(path, n)


def check_kills(folder, name, links):
    writer, run = WRITERS[name], folder / "run"
    writer.write(run / "latest", 1)
    found = []
    for state in states_of(lambda: writer.write(run / "latest", 2), run, folder):
        found.append(writer.read(state / "latest"))
        if writer.read_without_shardax:
            # Without links there is a moment in which other tools find nothing, but never a mixture.
            with contextlib.nullcontext() if links else contextlib.suppress(FileNotFoundError):
                assert writer.read_without_shardax(state / "latest") in (1, 2)
        write_after_kill(writer, state / "latest", 3)
        assert writer.read(state / "latest") == 3 and leftovers(state) == []
    assert found == sorted(found) and set(found) == {1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_kill_at_any_moment_leaves_old_or_new_and_the_next_write_clears_up(tmp_path, name, links):
    check_kills(tmp_path, name, links)


@pytest.mark.parametrize("name", ["orbax", "export"])
def test_a_kill_during_a_first_write_leaves_no_folder_or_a_whole_one(tmp_path, name):
    writer, run = WRITERS[name], tmp_path / "run"
    run.mkdir()
    states = states_of(lambda: writer.write(run / "latest", 1), run, tmp_path)
    assert {(state / "latest").exists() for state in states} == {False, True}
    for state in states:
        assert not (state / "latest").exists() or writer.read(state / "latest") == 1
    write_after_kill(writer, states[0] / "latest", 2)
    assert leftovers(states[0]) == []


@pytest.mark.parametrize("locks", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "export")) for n in WRITERS]
)
def test_writers_that_race_for_one_path_leave_a_whole_checkpoint(tmp_path, monkeypatch, name, locks):
    writer = WRITERS[name]
    if not locks:
        monkeypatch.setattr(disk, "_locked", lambda file: True)
    for attempt in range(4):
        path = tmp_path / str(attempt)
        if attempt % 2 or not locks:
            writer.write(path, 1)
        with ThreadPoolExecutor(3) as pool:
            failures = [job.exception() for job in [pool.submit(writer.write, path, n) for n in (2, 3, 4)]]
        if locks:
            assert failures == [None] * 3 and leftovers(tmp_path) == []
        for failure in filter(None, failures):
            assert isinstance(failure, sx.ShardaxError) and "Another job" in str(failure), repr(failure)
        assert writer.read(path) in ((2, 3, 4) if locks else (1, 2, 3, 4))


def write_and_lose_draft(writer, path, moment):
    """Writes, and removes the draft as a rival would before that use of the disk. Returns how many there were."""
    uses = 0

    def counting(call):
        def remove_first(*args, **options):
            nonlocal uses
            drafts = [path / name for name in os.listdir(path) if re.fullmatch(r"\..*-[0-9a-f]{8}", name)]
            is_leased = any(name.endswith(".lease") for name in os.listdir(path))
            if drafts and not is_leased and threading.current_thread() is threading.main_thread():
                uses += 1
                if uses == moment:
                    subprocess.run(["rm", "-r", *drafts], check=True)
            return call(*args, **options)

        return remove_first

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "scandir", "stat", "mkdir"):
            patch.setattr(os, name, counting(getattr(os, name)))
        writer.write(path, 2)
    return uses


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "export")) for n in WRITERS]
)
def test_a_writer_that_loses_its_draft_at_any_moment_says_so_and_leaves_the_old_checkpoint(tmp_path, name):
    writer = WRITERS[name]
    writer.write(tmp_path, 1)
    for moment in itertools.count(1):
        try:
            uses = write_and_lose_draft(writer, tmp_path, moment)
        except sx.ShardaxError as error:
            assert "Another job" in str(error)
            assert (writer.read(tmp_path), leftovers(tmp_path)) == (1, [])
        else:
            break
    assert 0 < uses < moment and writer.read(tmp_path) == 2


def test_a_lock_whose_file_a_rival_deletes_while_it_is_checked_is_taken(tmp_path, monkeypatch):
    stat = os.stat
    lock = tmp_path / "lock"
    deleted = []

    def delete_afterwards(path, **options):
        found = stat(path, **options)
        if path == lock and not deleted:
            deleted.append(path)
            lock.unlink()
        return found

    monkeypatch.setattr(os, "stat", delete_afterwards)
    with disk.LocalFolder(tmp_path).lock("lock"):
        assert deleted


def test_a_writer_gives_up_on_a_lock_that_is_never_released(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "WAIT_SECONDS", 0.05)

    def write_again(done, message):
        with pytest.raises(ExportError, match="another job has been writing"):
            sx.export(tree(2), tmp_path)

    sx.export(tree(1), tmp_path, progress=write_again)
    assert opened(tmp_path) == 1


def test_a_folder_that_appears_during_an_export_keeps_its_files(tmp_path):
    def log(done, message):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out/log").write_text(message)

    sx.export(tree(1), tmp_path / "out", progress=log)
    assert opened(tmp_path / "out") == 1 and (tmp_path / "out/log").exists() and leftovers(tmp_path) == []


@pytest.mark.parametrize("name", ["orbax", "export", "adapter", "records"])
def test_any_folder_name_works(tmp_path, name):
    for odd in ("lr=[1e-3]", "a b*?#%41|{x}", "été 模型", "n" * 255):
        for n in (1, 2):
            WRITERS[name].write(tmp_path / odd / odd, n)
        assert WRITERS[name].read(tmp_path / odd / odd) == 2
    assert leftovers(tmp_path) == []


def test_a_manager_saves_under_brackets_and_refuses_what_orbax_would_misplace(tmp_path):
    with ocp.CheckpointManager(tmp_path / "lr=[1e-3] *") as manager:
        manager.save(1, args=sx.args.Save(tree(1)))
    assert opened(tmp_path / "lr=[1e-3] */1") == 1
    with ocp.CheckpointManager(tmp_path / "50%41") as manager, pytest.raises(CheckpointError, match="Rename"):
        manager.save(1, args=sx.args.Save(tree(1)))
    with pytest.raises(CheckpointError, match="unfinished"):
        sx.save(tmp_path / "a.orbax-checkpoint-tmp", tree(1))


@pytest.mark.parametrize("name", ["orbax", "export", "adapter", "records"])
def test_an_overwrite_spares_checkpoints_at_any_depth(tmp_path, name):
    WRITERS["orbax"].write(tmp_path, 1)
    WRITERS[name].write(tmp_path / "best" / "of" / "100", 2)
    WRITERS["orbax"].write(tmp_path, 3)
    assert WRITERS[name].read(tmp_path / "best/of/100") == 2


def test_a_save_with_a_chunk_missing_does_not_replace_the_old_one(tmp_path, monkeypatch):
    WRITERS["orbax"].write(tmp_path, 1)
    monkeypatch.setattr(
        ocp.PyTreeCheckpointHandler, "finalize", lambda *_: None
    )  # as if it found nothing to merge
    with pytest.raises(CheckpointError, match="just written"):
        WRITERS["orbax"].write(tmp_path, 2)
    assert opened(tmp_path) == 1


def test_a_switch_that_stopped_under_a_journal_of_version_1_opens_and_is_cleared(tmp_path):
    folder = shutil.copytree(ROOT / "journal-1", tmp_path / "latest")
    shards = map(load_file, folder.glob("*.safetensors"))
    assert sorted(values.max() for shard in shards for values in shard.values()) == [1, 1, 2]
    assert opened(folder) == 2
    WRITERS["export"].write(folder, 3)
    assert (opened(folder), leftovers(folder)) == (3, [])


def test_what_version_0_1_left_when_it_was_killed_still_opens_and_is_cleared(tmp_path):
    WRITERS["orbax"].write(tmp_path / "made", 2)
    shutil.move(tmp_path / "made", tmp_path / ".latest.new")
    assert WRITERS["orbax"].read(tmp_path / "latest") == 2
    folder = saved(tmp_path / "export", tree(1), config={"n": 1})
    saved(folder / ".shardax-export-0", tree(2), config={"n": 2})
    weight_map = ", ".join(f'"{key}": ".shardax-export-0/model.safetensors"' for key in "abc")
    (folder / "model.safetensors.index.json").write_text(f'{{"weight_map": {{{weight_map}}}}}')
    assert opened(folder) == 2
    WRITERS["orbax"].write(tmp_path / "latest", 3)
    WRITERS["export"].write(folder, 3)
    assert (opened(tmp_path / "latest"), opened(folder), leftovers(tmp_path)) == (3, 3, [])


@pytest.mark.parametrize("name", ["orbax", "export", "records"])
def test_a_checkpoint_that_is_replaced_while_open_is_refused(tmp_path, name):
    WRITERS[name].write(tmp_path / "latest", 1)
    checkpoint = sx.open(tmp_path / "latest")
    np.testing.assert_array_equal(checkpoint["a"].load(), 1)
    WRITERS[name].write(tmp_path / "latest", 3)
    with pytest.raises(CheckpointError, match="has changed since"):
        checkpoint["b"].load()


def test_ctrl_c_while_the_lease_is_taken_does_not_block_later_writes(tmp_path, monkeypatch):
    start = threading.Thread.start

    def interrupted(thread):
        monkeypatch.setattr(threading.Thread, "start", start)
        start(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sx.export(tree(1), tmp_path)
    assert leftovers(tmp_path) == []


def test_a_volume_takes_a_checkpoint_and_an_overwrite(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", volume], capture_output=True
    ).returncode:
        pytest.skip("cannot mount")
    try:
        for n in (1, 2):
            WRITERS["orbax"].write(volume, n)
        assert (WRITERS["orbax"].read(volume), os.listdir(tmp_path)) == (2, ["volume"])
    finally:
        subprocess.run(["umount", volume], check=True)
