"""Two real processes: whatever goes wrong in one raises in both, and they stay in step afterwards."""

import contextlib
import os
import re
import resource
import signal
import warnings
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax import distributed
from shardax.io.files import publisher
from shardax.io.transfer import saver
from tests.files import stored
from tests.io.writers import adapted, opened, tree
from tests.meshes import mesh_of
from tests.processes import run_processes

pytestmark = pytest.mark.slow

FLAT = sx.Flat("x")
NOISE = {"w": np.random.default_rng(0).random((64, 1024), np.float32)}
AWQ = Path(__file__).parent.parent / "fixtures" / "schemes" / "awq"


def flat(values):
    return sx.shard(values, FLAT, mesh=mesh_of(x=4))


def loaded(source):
    return sx.plan(tree(0), source, mesh=mesh_of(x=4), layouts=FLAT).load()


@contextlib.contextmanager
def full_disk(process):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if jax.process_index() == process:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def save_on_a_full_disk(root):
    with full_disk(1):
        sx.save(root / "orbax", flat(NOISE), overwrite=True)


def save_in_the_background_on_a_full_disk(root):
    with ocp.CheckpointManager(root / "steps") as manager, full_disk(1):
        manager.save(1, args=sx.args.Save(flat(NOISE)))
        manager.wait_until_finished()


def export_on_a_full_disk(root):
    with full_disk(1):
        sx.plan(NOISE, NOISE).export(flat(NOISE), root / "export")


def save_an_adapter_on_a_full_disk(root):
    model = flat(adapted(1))
    with full_disk(0):
        sx.models.save_adapter(model, root / "adapter")


def save_without_a_shared_disk(root):
    sx.save(root / f"own-{jax.process_index()}", flat(tree(2)), overwrite=True)


def export_without_a_shared_disk(root):
    sx.plan(tree(0), tree(0)).export(flat(tree(2)), root / f"export-{jax.process_index()}")


def save_different_trees(root):
    sx.save(root / "orbax", {"w": np.ones(1 + jax.process_index())}, overwrite=True)


def export_a_source_that_one_lacks(root):
    sx.export(root / ("export", "absent")[jax.process_index()], root / "copy")


def load_different_files(root):
    loaded(root / f"export-{jax.process_index()}")


def load_a_file_that_one_lacks(root):
    loaded(root / ("export", "absent")[jax.process_index()])


def restore_different_steps(root):
    sx.restore(root / f"own-{jax.process_index()}", flat(tree(0)))


def restore_a_step_that_one_lacks(root):
    sx.restore(root / ("absent", "orbax")[jax.process_index()], flat(tree(0)))


def load_records_of_different_saves(root):
    state, me = flat(tree(1)), jax.process_index()
    sx.records.load(state, [r for n in (0, 1) for r in sx.records.take(state, 2 * me + n, save_id=str(me))])


def fail_in_a_progress_callback(root):
    sx.plan(tree(0), root / "export", mesh=mesh_of(x=4), layouts=FLAT).load(
        lambda *_: 1 / jax.process_index()
    )


FAULTS = {
    save_on_a_full_disk: "too large",
    save_in_the_background_on_a_full_disk: "too large|Another process failed",
    export_on_a_full_disk: "too large",
    save_an_adapter_on_a_full_disk: "too large",
    save_without_a_shared_disk: "one shared folder",
    export_without_a_shared_disk: "one shared folder",
    save_different_trees: "differ in the trees",
    export_a_source_that_one_lacks: "absent does not exist",
    load_different_files: "differ in the files",
    load_a_file_that_one_lacks: "absent does not exist",
    restore_different_steps: "differ in the files",
    restore_a_step_that_one_lacks: "no Orbax checkpoint at .*absent",
    load_records_of_different_saves: "differ in the save",
    fail_in_a_progress_callback: "division by zero",
}


def meet_each_fault(root):
    root, outcomes = Path(root), {}
    publisher.VISIBLE_SECONDS, distributed.MEETING_SECONDS = 0.2, 120
    for descriptor in (1, 2):  # the logs are files too, and would count against a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    for fault in FAULTS:
        try:
            outcomes[fault.__name__] = f"returned {fault(root)}"
        except Exception as error:
            outcomes[fault.__name__] = f"{type(error).__name__}: {error}"
        multihost_utils.sync_global_devices(fault.__name__)
    sx.save(root / "afterwards", loaded(root / "export"))
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    for name, n in {"": 1, "-0": 1, "-1": 3}.items():
        sx.export(tree(n), root / f"export{name}")
        sx.save(root / (f"own{name}" if name else "orbax"), tree(n))
    return root, run_processes(meet_each_fault, root)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_in_one_process_raises_in_both(outcomes, fault):
    for found in outcomes[1]:
        assert re.search(f"Error: .*({FAULTS[fault]})", found[fault.__name__]), found[fault.__name__]


def test_the_faults_harm_nothing_that_was_saved(outcomes):
    names = ("orbax", "export", "own-0", "export-0", "own-1", "export-1", "afterwards")
    assert [opened(outcomes[0] / name) for name in names] == [1, 1, 1, 1, 3, 3, 1]


def fall_back_in_turns(root):
    """Each host fails to load one checkpoint, and then loads another."""

    def fail(*_):
        raise OSError("unreadable")

    with pytest.warns(sx.errors.ShardaxWarning):
        for turn in range(2):
            if turn == jax.process_index():
                plan = sx.plan(tree(0), root / "from each", mesh=mesh_of(x=4), layouts=FLAT)
                with pytest.raises(OSError, match="unreadable"):
                    plan.load(progress=fail)
            multihost_utils.sync_global_devices(f"failed {turn}")
        for turn in range(2):
            if turn == jax.process_index():
                loaded(root / "from the last")
            multihost_utils.sync_global_devices(f"fell back {turn}")


def overlap_in_turns(root, first_fails):
    """The second host loads other files from start to end while the first is in mid-load."""

    def let_the_second_load(done, message):
        if message == "starting":
            multihost_utils.sync_global_devices("the first has begun")
            multihost_utils.sync_global_devices("the second has ended")
            if first_fails:
                raise OSError("unreadable")

    with pytest.warns(sx.errors.ShardaxWarning):
        if jax.process_index() == 0:
            plan = sx.plan(tree(0), root / "from each", mesh=mesh_of(x=4), layouts=FLAT)
            with pytest.raises(
                Exception, match="unreadable" if first_fails else "0 and 1 differ in the files"
            ):
                plan.load(progress=let_the_second_load)
            loaded(root / "from the last")
        else:
            multihost_utils.sync_global_devices("the first has begun")
            loaded(root / "from the last")
            multihost_utils.sync_global_devices("the second has ended")
    multihost_utils.sync_global_devices("overlapped")


def meet_again(root):
    """The hosts load together, although one has needed more attempts than the other."""
    distributed.MEETING_SECONDS = 120
    with warnings.catch_warnings():
        warnings.simplefilter("error", sx.errors.ShardaxWarning)
        loaded(root / "from each")


def work_apart(root):
    root, me = Path(root), jax.process_index()
    distributed.MEETING_SECONDS, saver._ROUND_BYTES = 120, 1
    in_last = sx.plan(
        tree(0), tree(1), mesh=Mesh(np.array(jax.local_devices(1)), ("x",)), layouts=FLAT
    ).load()
    everywhere = sx.shard(in_last, P(), mesh=mesh_of(x=4))
    np.testing.assert_array_equal(everywhere["a"].addressable_data(0), 1)
    plan = sx.plan(tree(0), tree(0))
    plan.export(in_last, root / "from the last")
    plan.export(
        sx.shard(tree(2 + me), FLAT, mesh=Mesh(np.array(jax.local_devices()), ("x",))), root / "from each"
    )

    weight = sx.open(AWQ)["proj.weight"]
    like = {"kernel": jax.ShapeDtypeStruct(weight.shape[::-1], weight.dtype)}
    plan = sx.plan(like, AWQ, {"kernel": sx.key("proj.weight").T}, mesh=mesh_of(x=4), layouts=FLAT)
    plan.export(plan.load(), root / "repacked")

    distributed.MEETING_SECONDS = 0.2
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for turn in range(2):
            state = loaded(root / "from the last") if turn == me else None
            assert state is None or (state["a"].addressable_data(0) == 1).all()
            multihost_utils.sync_global_devices(f"turn {turn}")
    with pytest.warns(sx.errors.ShardaxWarning):
        if me == 0:
            loaded(root / "from the last")
        multihost_utils.sync_global_devices("other files")
        if me == 1:
            with pytest.raises(sx.errors.CheckpointError, match="Processes 0 and 1 differ in the files"):
                loaded(root / "from each")
            loaded(root / "from the last")
    multihost_utils.sync_global_devices("retried")
    fall_back_in_turns(root)
    overlap_in_turns(root, first_fails=True)
    overlap_in_turns(root, first_fails=False)
    meet_again(root)
    return [str(warning.message) for warning in caught if warning.category is sx.errors.ShardaxWarning]


def test_meshes_within_one_process_and_hosts_that_take_turns_do_not_hang(tmp_path):
    for (warning,) in run_processes(work_apart, tmp_path):
        assert "loads alone" in warning
    assert (opened(tmp_path / "from the last"), opened(tmp_path / "from each")) == (1, 2)
    assert stored(tmp_path / "repacked") == stored(AWQ)
