"""PyTorch's, DeepSpeed's, NumPy's and Flax's files, as those tools wrote them."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import serialization

import shardax as sx
from shardax.errors import CheckpointError, ShapeMismatchError
from shardax.io.files.file import File
from shardax.io.formats.pytorch.inert_pickle import unpickled
from shardax.io.transfer.read_path import read_box
from tests.files import numbered, saved, stored
from tests.meshes import mesh_of

FIXTURES = Path(__file__).parents[1] / "fixtures/containers"
CASES = sorted(path.stem for path in FIXTURES.glob("*.expected"))


def values(source):
    return {key: read_box(view) for key, view in sx.open(source).items()}


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for key, value in expected.items():
        got, want = np.asarray(found[key]), np.asarray(value)
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes()), key


def archive(path, pickled):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", pickled)
    return path


@pytest.mark.parametrize("name", CASES)
def test_a_container_opens_without_payload_and_loads_into_flat_shards_and_exports(tmp_path, name):
    checkpoint, expected = sx.open(FIXTURES / name), values(FIXTURES / f"{name}.expected")
    assert checkpoint.bytes_read == 0
    like = {key: jax.ShapeDtypeStruct(value.shape, value.dtype) for key, value in expected.items()}
    with jax.enable_x64():
        plan = sx.plan(like, checkpoint, mesh=mesh_of(x=5), layouts=sx.Flat("x"))
        tree = plan.load()
        assert_same(values(tree), expected)
        sx.export(checkpoint, tmp_path, ranks=3 if name == "fsdp2_safetensors" else None)
    assert_same(values(tmp_path), expected)
    assert sorted(stored(tmp_path)) == sorted(expected)


@pytest.mark.parametrize("name", ["fsdp2", "two_axes", "zero2", "zero3", "legacy.pth", "nested.ckpt"])
def test_a_model_from_a_container_is_exported_through_its_plan(tmp_path, name):
    checkpoint, expected = sx.open(FIXTURES / name), values(FIXTURES / f"{name}.expected")
    expected = {key: value for key, value in expected.items() if value.dtype.itemsize < 8}
    like = {key: jax.ShapeDtypeStruct(value.shape[::-1], value.dtype) for key, value in expected.items()}
    rules = {key: sx.key(key).T for key in like}
    plan = sx.plan(like, checkpoint, rules, ignore=sorted(checkpoint.keys() - like.keys()))
    plan.export(plan.load(), tmp_path)
    assert_same(values(tmp_path), expected)


def test_tied_tensors_are_one_view_and_a_view_reads_only_its_own_stretch():
    checkpoint = sx.open(FIXTURES / "legacy.pth")
    assert checkpoint["tied"] is checkpoint["base"]
    checkpoint["tail"].load()
    assert checkpoint.bytes_read == 2 * 10 * 4


def test_tensors_that_are_not_plain_stop_a_conversion_unless_they_are_ignored(tmp_path):
    checkpoint = sx.open(FIXTURES / "odd.pt")
    assert (list(checkpoint), list(checkpoint.unread)) == (["dense"], ["sparse", "meta", "negated"])
    with pytest.raises(sx.errors.MissingSourceError, match="it is a sparse tensor"):
        checkpoint["sparse"]
    plan = sx.plan({"dense": checkpoint["dense"].load()}, checkpoint)
    for write in (lambda: sx.export(checkpoint, tmp_path), lambda: plan.export(plan.load(), tmp_path)):
        with pytest.raises(sx.errors.ExportError, match="3 entries.*'sparse'.*`ignore`"):
            write()
    assert not list(tmp_path.iterdir())
    sx.export(checkpoint, tmp_path, ignore=list(checkpoint.unread))
    assert list(sx.open(tmp_path)) == ["dense"]


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_arrays_and_numbers_in_a_pickle_are_accounted_for(tmp_path, protocol):
    saved = {
        "w": numbered(2, 3),
        "rng": np.arange(4),
        "step": 7,
        "best": np.float64(0.5),
        "run": {"betas": (0.9, 1)},
    }
    checkpoint = sx.open(archive(tmp_path / "model.pt", pickle.dumps(saved, protocol)))
    assert checkpoint.unread == dict.fromkeys(("w", "rng"), "a pickled NumPy array")
    assert checkpoint.scalars == {"step": 7, "best": 0.5, "run.betas": [0.9, 1]}


def test_tensors_under_keys_that_are_objects_are_named_by_position(tmp_path):
    def call(name, arguments):
        return b"c" + name.replace(b" ", b"\n") + b"\n(" + arguments + b"tR"

    def tensor(offset):
        storage = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x04tQ"
        return call(b"torch._utils _rebuild_tensor_v2", storage + b"K%c))" % offset)

    # As `Optimizer.state` is pickled: from each parameter to its moment.
    state = call(b"collections defaultdict", b"cbuiltins\ndict\n")
    pickled = b"\x80\x02}U\x05state" + state + b"(" + b"".join(map(tensor, range(4))) + b"us."
    with zipfile.ZipFile(archive(tmp_path / "run.pt", pickled), "a") as file:
        file.writestr("archive/data/0", np.arange(4, dtype=np.float32).tobytes())
    assert values(tmp_path / "run.pt") == {"state.#0": 1, "state.#1": 3}


def test_an_index_joins_pytorch_files(tmp_path):
    weight_map, expected = {}, {}
    for number, name in enumerate(("legacy.pth", "module.pt"), 1):
        shutil.copy(FIXTURES / name, tmp_path / (shard := f"pytorch_model-0000{number}-of-00002.bin"))
        expected |= (own := values(FIXTURES / f"{name}.expected"))
        weight_map |= dict.fromkeys(own, shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(values(tmp_path), expected)
    (tmp_path / shard).unlink()
    with pytest.raises(CheckpointError, match=f"missing.*{shard}"):
        sx.open(tmp_path)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_nothing_that_a_pickle_names_is_called(tmp_path, protocol):
    marker = tmp_path / "marker"

    class Touch:
        def __reduce__(self):
            return Path.touch, (marker,)

    pickled = pickle.dumps({"hook": Touch()}, protocol)
    assert len(sx.open(archive(tmp_path / "model.pt", pickled))) == 0
    (folder := tmp_path / "run").mkdir()
    (folder / ".metadata").write_bytes(pickled)
    with pytest.raises(CheckpointError, match=r"\.metadata cannot be read"):
        sx.open(folder)
    assert not marker.exists()
    pickle.loads(pickled)
    assert marker.exists()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_unpickles_as_in_python(protocol):
    shared = ["é" * 300, None, True, -1.5, -(2**40), 70_000, 300, -3, (), (1,), (1, 2, 3, 4)]
    value = {"a": shared, 3: shared, ("b", 1): {n: str(n) for n in range(1500)}, "long": list(range(1500))}
    data = pickle.dumps(value, protocol)
    found, end = unpickled(data + b"rest")
    assert (found, end) == (value, len(data)) and found["a"] is found[3]


def doubling():
    """Each list holds the one before twice, and the first a tensor."""
    tensor = b"ctorch._utils\n_rebuild_sparse_tensor\n)Rq\x00"
    return b"\x80\x02" + tensor + b"".join(b"h%ch%c\x86q%c" % (n, n, n + 1) for n in range(100)) + b"."


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (doubling(), "refer to each other so often"),
        (b"\x80\x02)" + b"\x85" * 2000 + b".", "nested more than"),
        (b"\x80\x04\x8e" + (2**62).to_bytes(8, "little"), "cut off"),
        (b"\x80\x02K\x01)R.", "calls what is no function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_that_would_take_all_time_or_memory_is_refused(tmp_path, pickled, cause):
    with pytest.raises(CheckpointError, match=f"model.pt.*{cause}"):
        sx.open(archive(tmp_path / "model.pt", pickled))


def test_a_small_archive_that_inflates_to_a_huge_pickle_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("archive/data.pkl", b"\x80\x02" + b"]" * (2 << 20) + b".")
    with pytest.raises(CheckpointError, match="model.pt.*inflates from"):
        sx.open(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("fsdp2", "__1_0.distcp", r"ranks \[1\]"),
        ("fsdp2", ".metadata", "no .metadata"),
        ("fsdp2_uncoordinated", "__1.metadata", r"ranks \[1\]"),
        ("fsdp2_uncoordinated", "__2*", "no rank holds"),
        ("fsdp2_safetensors", "shard-00002-*", r"ranks \[1\]"),
        ("zero2", "*/*_rank_2_*optim_states.pt", r"optimizer files of the ranks \[2\]"),
        ("zero3", "*/zero_pp_rank_1_*", r"model files of the ranks \[1\]"),
    ],
)
def test_a_missing_rank_is_named(tmp_path, name, file, message):
    for path in shutil.copytree(FIXTURES / name, tmp_path / name).glob(file):
        path.unlink()
    with pytest.raises(CheckpointError, match=message):
        sx.open(tmp_path / name)


def test_a_plan_names_a_missing_last_rank_of_which_the_other_files_say_nothing(tmp_path):
    folder = shutil.copytree(FIXTURES / "fsdp2_safetensors", tmp_path / "run")
    like = {key: jax.ShapeDtypeStruct(view.shape, view.dtype) for key, view in sx.open(folder).items()}
    next(folder.glob("shard-00003-*")).unlink()
    with pytest.raises(ShapeMismatchError, match="had a rank 2, copy shard-00003"):
        sx.plan({key: like[key] for key in sx.open(folder)}, folder)


@pytest.mark.parametrize(
    "name",
    ["nested.ckpt", "legacy.pth", "fsdp2/__2_0.distcp", "zero2/global_step2/mp_rank_00_model_states.pt"],
)
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    file = shutil.copytree(FIXTURES, tmp_path / "all") / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 9 // 10 if "/" not in name else 2000])
    with pytest.raises(CheckpointError, match=file.name):
        sx.open(tmp_path / "all" / name.partition("/")[0])


def test_weights_under_the_usual_names_come_before_a_trainers_own_files(tmp_path):
    folder = saved(shutil.copytree(FIXTURES / "two_axes", tmp_path / "run"), {"w": numbered(2)})
    assert list(sx.open(folder)) == ["w"]
    with pytest.raises(CheckpointError, match="its .metadata"):
        sx.open(folder / "__0_0.distcp")
    assert "grid" in sx.open(folder / ".metadata")
    with pytest.raises(CheckpointError, match="another format with sx.plan"):
        sx.restore(folder, {"w": numbered(2)})


def test_adamw_from_fsdp2_on_three_ranks_continues_in_optax_on_two_devices():
    after = values(FIXTURES / "fsdp2.next")
    shapes = {"0.weight": (7, 5), "0.bias": (7,), "2.weight": (2, 7), "2.bias": (2,)}
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    optimizer = sx.optimizer(optax.adamw(0.05, weight_decay=0.1))
    rules = {
        "params.*": sx.key("model.*"),
        "state.0.mu.*": sx.key("optimizer.state.*.exp_avg"),
        "state.0.nu.*": sx.key("optimizer.state.*.exp_avg_sq"),
        "state.0.count": sx.key("optimizer.state.0.weight.step").astype(np.int32),
    }
    like = {"params": params, "state": jax.eval_shape(optimizer.init, params)}
    layouts = {"*.weight": sx.Flat("fsdp"), "*.bias": sx.Flat("fsdp")}
    other_steps = ["*.bias.step", "*.2.weight.step"]
    run = sx.plan(like, FIXTURES / "fsdp2", rules, mesh=mesh_of(fsdp=2), layouts=layouts, ignore=other_steps)

    def loss_fn(p, x, y):
        return jnp.mean(
            (jnp.tanh(x @ p["0.weight"].T + p["0.bias"]) @ p["2.weight"].T + p["2.bias"] - y) ** 2
        )

    @jax.jit
    def step(params, state):
        loss, grads = sx.value_and_grad(loss_fn)(params, after["x"], after["y"])
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    loaded = run.load()
    params, state = loaded["params"], loaded["state"]
    for expected in after["losses"]:
        params, state, loss = step(params, state)
        np.testing.assert_allclose(loss, expected, rtol=1e-5)


ARRAYS = {
    "a.b": numbered(3, 4),
    "fortran": np.asfortranarray(numbered(3, 4, 2, dtype=np.int16)),
    "half": numbered(5, dtype=ml_dtypes.bfloat16),
    "scalar": np.array(True),
    "empty": np.zeros((0, 3), np.float32),
}


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz_gives_what_numpy_saved(tmp_path, write):
    write(tmp_path / "a.npz", **ARRAYS, big_endian=numbered(4).astype(">f4"), names=np.array(["x"]))
    checkpoint = sx.open(tmp_path / "a.npz")
    assert list(checkpoint.unread) == ["names"]
    assert checkpoint.bytes_read == 0
    assert_same(values(checkpoint), ARRAYS | {"big_endian": numbered(4)})
    np.testing.assert_array_equal(checkpoint["a.b"].T.load(jax.P("x"), mesh_of(x=4)), ARRAYS["a.b"].T)


@pytest.mark.parametrize("tree", [[numbered(2, 3)], {0: numbered(2, 3)}], ids=["list", "integer keys"])
def test_a_msgpack_file_need_not_start_with_a_name(tmp_path, tree):
    (tmp_path / "layers.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    assert_same(values(tmp_path), {"0": numbered(2, 3)})


def test_msgpack_gives_what_flax_saved_even_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 32)
    tree = {"params": ARRAYS, "moments": (numbered(2), np.float32(3)), "step": 7, "name": "run"}
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.to_bytes(tree))
    assert sx.open(tmp_path).bytes_read == 0
    expected = {f"params.{key}": value for key, value in ARRAYS.items()}
    assert_same(values(tmp_path), expected | {"moments.0": numbered(2), "moments.1": np.float32(3)})


@pytest.mark.parametrize("version", ["0.2.3", "0.5.3"])
def test_an_old_orbax_checkpoint_keeps_its_aggregated_leaves(version):
    layer = {"kernel": numbered(2, 3, first=0), "bias": np.full(3, 7, ml_dtypes.bfloat16)}
    like = {"layers": [jax.tree.map(np.zeros_like, layer)], "step": 0, "name": ""}
    step = FIXTURES.parent / "old-orbax" / version / "5"
    restored = sx.restore(step, like)
    assert (restored["step"], restored["name"]) == (5, "run")
    assert_same(restored["layers"][0], layer)
    assert sorted(sx.open(step)) == ["layers.0.bias", "layers.0.kernel", "step"]


def test_an_old_orbax_checkpoint_without_its_aggregate_file_is_refused(tmp_path):
    step = shutil.copytree(FIXTURES.parent / "old-orbax/0.5.3/5", tmp_path / "5")
    (step / "default/checkpoint").unlink()
    with pytest.raises(CheckpointError, match="should be in its file 'checkpoint'"):
        sx.open(step)


def test_what_the_v1_api_of_orbax_saved_restores_into_the_same_tree(tmp_path):
    from orbax.checkpoint import v1

    v1.save(tmp_path / "run", {"w": jnp.arange(6.0)})
    assert sx.restore(tmp_path / "run", {"w": jnp.zeros(6)})["w"].tolist() == list(range(6))


def flipped(file, values):
    data = bytearray(file.read_bytes())
    data[data.index(values.tobytes()) + values.nbytes - 1] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("layout", [None, sx.Flat("x"), jax.P(None, "x")], ids=str)
def test_a_zip_member_is_checked_once_all_of_it_has_been_read(tmp_path, layout, monkeypatch):
    monkeypatch.setattr(File, "task_bytes", 1000)  # so that several threads each read a part
    weights = numbered(100, 40)
    np.savez(file := tmp_path / "a.npz", w=weights)
    view = sx.open(file)["w"]
    np.testing.assert_array_equal(view[10:30], weights[10:30])
    np.testing.assert_array_equal(sx.unshard(view.load(layout, layout and mesh_of(x=4))), weights)
    flipped(file, weights)
    view = sx.open(file)["w"]
    np.testing.assert_array_equal(view[10:30], weights[10:30])
    for _ in range(2):
        with pytest.raises(sx.errors.CheckpointError, match="w.npy.*checksum"):
            view.load(layout, layout and mesh_of(x=4))


@pytest.mark.parametrize(("name", "pattern"), [("module.pt", ""), ("fsdp2", "__0_0.distcp")])
def test_a_flipped_bit_in_a_tensor_of_pytorch_is_noticed(tmp_path, name, pattern):
    source = (shutil.copytree if pattern else shutil.copy)(FIXTURES / name, tmp_path / name)
    key, view = max(sx.open(source).items(), key=lambda entry: entry[1].size * np.any(entry[1]))
    first = np.asarray(view.tensors[0])
    flipped(Path(source) / pattern, first)
    with pytest.raises(sx.errors.CheckpointError, match="checksum"):
        np.asarray(sx.open(source)[key])


def test_a_distributed_checkpoints_and_a_zero_runs_numbers_are_read():
    assert any(key.endswith(".lr") for key in sx.open(FIXTURES / "fsdp2").scalars)
    assert "global_steps" in sx.open(FIXTURES / "zero2").scalars
