"""Reading and writing through a real S3 server on the loopback address."""

import contextlib
import itertools
import os
import secrets
import signal
import subprocess
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.cli.main import main
from shardax.errors import CheckpointError, ExportError, UnreachableError
from shardax.io.files import lease, object_store
from tests.files import numbered, stored
from tests.io.writers import WRITERS, as_transformers, opened, tree
from tests.meshes import mesh_of
from tests.processes import run_processes, start
from tests.s3_server import BUCKET, served

pytestmark = pytest.mark.s3

SCHEMES = Path(__file__).parent.parent / "fixtures" / "schemes"
STORE_WRITERS = [name for name in WRITERS if name != "orbax"]
LARGE = {"w": numbered(2048, 3072), "v": numbered(512, 512), "odd": numbered(7, dtype=np.float16)}


@pytest.fixture(scope="module")
def server():
    with served() as relay:
        yield relay


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.fault, server.prefix = lambda method, path: None, f"lr=[1e-3] {secrets.token_hex(4)}/latest"
    server.url = f"s3://{BUCKET}/{server.prefix}"
    return server


def keys(s3, prefix=None):
    prefix = f"{prefix or s3.prefix}/"
    listed = s3.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", ())
    return [found["Key"].removeprefix(prefix) for found in listed]


def downloaded(s3, folder, prefix=None):
    for key in keys(s3, prefix):
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        s3.client.download_file(BUCKET, f"{prefix or s3.prefix}/{key}", folder / key)
    return folder


def upload(s3, folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        s3.client.upload_file(path, BUCKET, f"{s3.prefix}/{path.relative_to(folder)}")


@pytest.mark.parametrize("name", STORE_WRITERS)
def test_every_writer_replaces_its_checkpoint_and_other_tools_read_it(s3, name, tmp_path):
    writer = WRITERS[name]
    for n in (1, 2):
        writer.write(s3.url, n)
        assert writer.read(s3.url) == n
    assert not [key for key in keys(s3) if key.startswith(".")]
    assert (writer.read_without_shardax or writer.read)(downloaded(s3, tmp_path)) == 2


def test_googles_client_reads_and_writes_too(s3, tmp_path):
    url = f"gs://{BUCKET}/google/{secrets.token_hex(4)}"
    for n in (1, 2):
        WRITERS["export"].write(url, n)
    assert opened(url) == 2
    sx.export(LARGE, url)
    np.testing.assert_array_equal(sx.open(url)["w"].T.load(), LARGE["w"].T)


def test_a_host_fetches_what_the_plan_says_and_that_is_what_it_needs(s3):
    sx.export(LARGE, s3.url)
    plan = sx.plan(LARGE, s3.url, mesh=AbstractMesh((3,), ("x",)), layouts=sx.Flat("x"))
    host, before = plan.hosts(devices_per_host=1)[1], s3.bytes_served
    piece = plan.local(1).load()
    np.testing.assert_array_equal(piece["w"], LARGE["w"].ravel()[2**21 : 2**22])
    assert (
        host.needed
        == host.fetched
        == plan.checkpoint.bytes_read
        <= s3.bytes_served - before
        < 1.01 * host.needed
    )


def test_a_single_object_opens_and_a_missing_one_is_named(s3):
    sx.export(tree(1), s3.url)
    (shard,) = (key for key in keys(s3) if key.endswith(".safetensors"))
    assert opened(f"{s3.url}/{shard}") == 1
    with pytest.raises(CheckpointError, match="typo does not exist"):
        sx.open(f"{s3.url}/typo")


def test_busy_answers_and_broken_connections_are_retried(s3):
    faults = itertools.cycle([503, None, None, 500, None, None, 429, None, None])
    s3.fault = lambda method, path: next(faults)
    sx.export(LARGE, s3.url)
    checkpoint, faults = sx.open(s3.url), itertools.chain(["cut", 503, "cut"], itertools.repeat(None))
    np.testing.assert_array_equal(checkpoint["w"].load(), LARGE["w"])
    assert next(faults) is None


def test_a_server_that_stays_down_or_refuses_gives_an_error_and_keeps_the_old_export(s3, monkeypatch):
    monkeypatch.setattr(object_store, "RETRIES", 1)
    WRITERS["export"].write(s3.url, 1)
    before = keys(s3)
    s3.fault = lambda method, path: 503 if "partNumber=2" in path else None
    with pytest.raises(ExportError, match="could not be saved.*503"):
        sx.export(LARGE, s3.url)
    assert keys(s3) == before and opened(s3.url) == 1
    assert not s3.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads")
    s3.fault = lambda method, path: 503
    with pytest.raises(UnreachableError, match="503"):
        sx.open(s3.url)
    s3.fault = lambda method, path: None
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(CheckpointError, match="credentials"):
        sx.open(s3.url)


def test_a_profile_in_the_aws_files_is_used(s3, monkeypatch, tmp_path):
    keys_of = "\n".join(
        f"{name.lower()} = {os.environ[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    )
    (tmp_path / "credentials").write_text(f"[lab]\n{keys_of}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    # Were the profile passed over, the client would look for a machine's role. That must end here too.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", os.environ["AWS_ENDPOINT_URL"])
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    sx.export(tree(1), s3.url)
    assert opened(s3.url) == 1


def test_an_object_that_is_replaced_while_open_is_refused(s3):
    WRITERS["record file"].write(s3.url, 1)
    checkpoint = sx.open(s3.url)
    WRITERS["record file"].write(s3.url, 2)
    with pytest.raises(CheckpointError, match="has changed since"):
        checkpoint["a"].load()


@pytest.mark.parametrize("name", ["export", "adapter", "records"])
def test_a_kill_before_any_request_leaves_old_or_new_and_the_next_write_clears_up(
    s3, name, tmp_path, monkeypatch
):
    writer, states = WRITERS[name], []
    writer.write(s3.url, 1)

    def copy_first(method, path):
        if method != "GET" and method != "HEAD":
            states.append(state := f"state-{secrets.token_hex(4)}")
            for key in keys(s3):
                with contextlib.suppress(s3.client.exceptions.ClientError):  # a lock that was just released
                    s3.client.copy_object(
                        Bucket=BUCKET,
                        Key=f"{state}/{key}",
                        CopySource={"Bucket": BUCKET, "Key": f"{s3.prefix}/{key}"},
                    )

    s3.fault = copy_first
    writer.write(s3.url, 2)
    s3.fault = lambda method, path: None
    assert {writer.read(f"s3://{BUCKET}/{state}") for state in states} == {1, 2}
    for state in states if writer.read_without_shardax else ():
        with contextlib.suppress(FileNotFoundError):
            assert writer.read_without_shardax(downloaded(s3, tmp_path / state, state)) in (1, 2)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.2)
    for state in states[::4]:
        writer.write(f"s3://{BUCKET}/{state}", 4)
        assert writer.read(f"s3://{BUCKET}/{state}") == 4 and len(keys(s3, state)) == len(keys(s3))


def export_large(url):
    sx.export(LARGE, url)


def test_a_process_killed_in_mid_upload_leaves_the_old_export(s3):
    WRITERS["export"].write(s3.url, 1)
    before = len(keys(s3))
    s3.fault = lambda method, path: worker.kill() if "partNumber=2" in path else None
    with start(export_large, s3.url, devices=1, stderr=subprocess.DEVNULL) as worker:
        assert worker.wait(120) == -signal.SIGKILL
    assert opened(s3.url) == 1 and len(keys(s3)) > before
    WRITERS["export"].write(s3.url, 2)
    assert opened(s3.url) == 2 and len(keys(s3)) == before
    for upload in s3.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ()):
        s3.client.abort_multipart_upload(Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"])


def test_jobs_that_race_leave_a_whole_export(s3, tmp_path):
    for attempt in range(5):
        with ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(WRITERS["export"].write, s3.url, n) for n in (2, 3, 4)]
        assert all(isinstance(job.exception(), sx.ShardaxError | None) for job in jobs)
        assert jobs[opened(s3.url) - 2].exception() is None
        assert as_transformers(downloaded(s3, tmp_path / str(attempt))) == opened(s3.url)


def test_an_upload_holds_a_bounded_part_of_the_model(s3, monkeypatch):
    write = object_store._Upload.write

    def write_the_start_late(upload, offset, data):
        if offset == 0:
            time.sleep(0.5)
        write(upload, offset, data)

    monkeypatch.setattr(object_store._Upload, "write", write_the_start_late)
    monkeypatch.setattr(object_store, "_LATE_SECONDS", 60)
    monkeypatch.setattr(object_store, "_PARTS_AT_ONCE", 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)  # each thread holds a window too
    model = sx.shard({"w": np.ones((8192, 8192), np.float32)}, sx.Flat("x"), mesh=mesh_of(x=3))
    plan = sx.plan(model, {"w": jax.ShapeDtypeStruct((8192, 8192), np.float32)}, {"w": sx.key("w").T})
    tracemalloc.start()
    plan.export(model, s3.url)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20 and sx.open(s3.url)["w"][-1].load().min() == 1


def test_an_upload_takes_its_parts_in_any_order_from_one_thread(s3, monkeypatch):
    monkeypatch.setattr(object_store, "_LATE_SECONDS", 0.01)
    monkeypatch.setattr(object_store, "_QUEUED_BYTES", 2)
    sink = object_store.StoreFolder(s3.url).sink("file", 6)
    for offset in reversed(range(6)):
        sink.write(offset, b"%d" % offset)
    sink.close()
    assert object_store.StoreFolder(s3.url).read("file") == b"012345"


def export_together(url):
    mesh = mesh_of(x=4)
    like = {name: jax.ShapeDtypeStruct(x.shape[::-1], x.dtype) for name, x in LARGE.items()}
    plan = sx.plan(like, LARGE, {"*": sx.key("*").T}, mesh=mesh, layouts=sx.Flat("x"))
    plan.export(plan.load(), f"{url}/dense")
    packed = sx.open(SCHEMES / "awq")["proj.weight"]
    like = {"kernel": jax.ShapeDtypeStruct(packed.shape[::-1], packed.dtype)}
    plan = sx.plan(
        like, SCHEMES / "awq", {"kernel": sx.key("proj.weight").T}, mesh=mesh, layouts=sx.Flat("x")
    )
    plan.export(plan.load(), f"{url}/awq")
    again = sx.plan(LARGE, f"{url}/dense", mesh=mesh, layouts=P()).load()
    return bool((again["w"].addressable_data(0) == LARGE["w"]).all())


def test_two_processes_upload_a_file_each(s3, tmp_path):
    assert run_processes(export_together, s3.url) == [True, True]
    folder = downloaded(s3, tmp_path)
    sx.export(LARGE, folder / "local")
    assert stored(folder / "dense") == stored(folder / "local") and stored(folder / "awq") == stored(
        SCHEMES / "awq"
    )
    assert len(list((folder / "dense").glob("*.safetensors"))) > 1


def test_orbax_restores_from_s3_and_says_that_it_cannot_save_there(s3, tmp_path):
    with pytest.raises(CheckpointError, match="Orbax cannot write"):
        sx.save(s3.url, tree(1))
    for n in (1, 2):
        sx.save(tmp_path / str(n), tree(n))
    upload(s3, tmp_path / "1")
    assert WRITERS["orbax"].read(s3.url) == 1
    checkpoint = sx.open(s3.url)
    upload(s3, tmp_path / "2")
    with pytest.raises(CheckpointError, match="has changed since"):
        checkpoint["a"].load()
    s3.client.delete_object(Bucket=BUCKET, Key=f"{s3.prefix}/commit_success.txt")
    s3.client.put_object(
        Bucket=BUCKET, Key=f"{s3.prefix}/_CHECKPOINT_METADATA", Body=b'{"commit_timestamp_nsecs": null}'
    )
    with pytest.raises(CheckpointError, match="unfinished"):
        sx.open(s3.url)


def test_a_model_and_the_command_line_go_there_and_back(s3, tmp_path):
    source = SCHEMES.parent / "models" / "llama"
    sx.save_pretrained(sx.load_pretrained(source), s3.url)
    assert "generation_config.json" in keys(s3)
    assert CliRunner().invoke(main, ["convert", str(source), s3.url]).exit_code == 2  # it is not empty
    assert CliRunner().invoke(main, ["convert", s3.url, f"{s3.url}-copy"]).exit_code == 0
    sx.save_pretrained(sx.load_pretrained(f"{s3.url}-copy"), tmp_path)
    assert stored(tmp_path) == stored(source)
