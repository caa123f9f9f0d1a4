import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xxhash
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from safetensors import safe_open
from safetensors.numpy import save_file

import shardax as sx
from shardax import errors
from tests.meshes import mesh_of
from tests.state.states import ADAMW, Constant, assert_same, assert_same_buffers
from tests.training.odd_models import logical, ragged, values

FLAT = sx.Flat("fsdp")


def make_state(seed, world):
    model = nnx.Dict(
        w=nnx.Param(values(7, 5, seed=seed)), gain=nnx.Param(values(seed=seed).astype(jnp.float16))
    )
    model.tied, model.zfrozen = nnx.Dict(w=model.w), Constant(values(2, seed=seed).astype(jnp.bfloat16))
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    optimizer.opt_state[0].mu["tied"]["w"][...] = values(7, 5, seed=seed + 9)
    return sx.shard({"model": model, "optimizer": optimizer}, FLAT, mesh=mesh_of(fsdp=world))


def write_set(folder, tree, world, save_id="run/100"):
    for rank in range(world):
        sx.records.write(folder / f"rank-{rank}.safetensors", sx.records.take(tree, rank, save_id=save_id))
    return sorted(folder.iterdir())


def record(**changes):
    fields = {"path": "w", "shape": (7, 5), "rank": 1, "world": 4, "dtype": "float32", "trainable": True}
    return sx.records.Record(**{**fields, "save_id": "a", "values": np.zeros(9, np.float32), **changes})


def test_records_round_trip_through_files_bit_for_bit(tmp_path):
    state = make_state(0, 4)
    records = [record for file in write_set(tmp_path, state, 4) for record in sx.records.read(file)]
    assert records[0].values.meter.bytes == 0
    assert_same_buffers(sx.records.load(make_state(1, 4), records), state)


def test_the_reference_reader_sees_a_rank_s_padded_piece(tmp_path):
    files = write_set(tmp_path, sx.shard({"w": jnp.arange(1.0, 8)}, FLAT, mesh=mesh_of(fsdp=3)), 3)
    with safe_open(files[2], "numpy") as file:
        assert file.get_tensor("w").tolist() == [7, 0, 0]
        stored = json.loads(file.metadata()["shardax.records"])
        assert len(stored.pop("checksum")) == 8
        assert stored == {
            "version": 3,
            "scalars": {},
            "checksums": {"w": xxhash.xxh3_64_hexdigest(np.float32([7, 0, 0]).tobytes())[:8]},
            "save_id": "run/100",
            "rank": 2,
            "world": 3,
            "records": {"w": {"shape": [7], "aliases": [], "trainable": True, "replicated": False}},
        }


def test_repartition_from_files_moves_parameters_and_moments_to_fewer_ranks(tmp_path):
    write_set(tmp_path, make_state(0, 8), 8)
    state = make_state(1, 3)
    for rank in range(3):
        state = sx.records.load(state, sx.records.repartition(tmp_path, rank, 3), rank=rank)
    assert_same_buffers(state, make_state(0, 3))


@settings(max_examples=60)
@given(st.lists(st.integers(1, 7), max_size=3), st.integers(1, 9), st.integers(1, 9), st.data())
def test_repartition_equals_cutting_the_flat_array_and_zeroes_the_padding(shape, old, new, data):
    flat, rank = (
        np.arange(1, np.prod(shape, dtype=int) + 1, dtype=np.float32),
        data.draw(st.integers(0, new - 1)),
    )

    def pieces(world, fill):
        return np.pad(flat, (0, -len(flat) % world), constant_values=fill).reshape(world, -1)

    records = [
        record(shape=shape, rank=r, world=old, values=piece) for r, piece in enumerate(pieces(old, np.nan))
    ]
    (cut,) = sx.records.repartition(records[::-1], rank, new)
    assert (cut.rank, cut.world, cut.shape) == (rank, new, tuple(shape))
    np.testing.assert_array_equal(cut.values, pieces(new, 0)[rank])


def test_repartition_reads_only_the_blocks_that_overlap(tmp_path):
    files = write_set(
        tmp_path, sx.shard({"w": np.ones((20, 2**18), np.float32)}, FLAT, mesh=mesh_of(fsdp=4)), 4
    )
    records = [sx.records.read(file)[0] for file in files]
    sx.records.repartition(records, 1, 5)
    assert [record.values.meter.bytes / 2**20 for record in records] == [1, 3, 0, 0]


def test_open_reads_a_complete_set_as_logical_tensors(tmp_path):
    state = make_state(0, 5)
    write_set(tmp_path, state, 5)
    checkpoint, whole = sx.open(tmp_path), sx.unshard(state)
    assert checkpoint.bytes_read == 0
    assert_same(checkpoint["model.tied.w"].T.load(), whole["model"].w[...].T)
    assert_same(checkpoint["model.gain"].load(), whole["model"].gain[...])
    assert_same(checkpoint["optimizer.opt_state.0.mu.tied.w"].load(), values(7, 5, seed=9))


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"shape": (7, 0)}, errors.GeometryError),
        ({"shape": (2**40, 2**40)}, errors.GeometryError),
        ({"rank": 4}, errors.GeometryError),
        ({"rank": -1}, errors.GeometryError),
        ({"world": 0}, errors.GeometryError),
        ({"values": np.zeros(8, np.float32)}, errors.GeometryError),
        ({"values": np.zeros((3, 3), np.float32)}, errors.GeometryError),
        ({"version": 2}, errors.RecordError),
        ({"save_id": ""}, errors.RecordError),
        ({"dtype": "float16"}, errors.DtypeMismatchError),
        ({"dtype": np.int32, "values": np.zeros(9, np.int32)}, errors.DtypeMismatchError),
        ({"trainable": 1}, errors.TrainabilityMismatchError),
    ],
)
def test_an_invalid_record_cannot_be_made(changes, error):
    with pytest.raises(error):
        record(**changes)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"path": "v"}, errors.RecordError),
        ({"aliases": ("head",)}, errors.RecordError),
        ({"rank": 2}, errors.RecordError),
        ({"world": 5, "values": np.zeros(7, np.float32)}, errors.RecordError),
        ({"shape": (5, 7)}, errors.RecordError),
        ({"dtype": jnp.float16, "values": np.zeros(9, np.float16)}, errors.DtypeMismatchError),
        ({"trainable": False}, errors.TrainabilityMismatchError),
    ],
)
def test_a_live_parameter_takes_only_its_own_record(changes, error):
    tree = sx.shard({"w": jnp.ones((7, 5))}, FLAT, mesh=mesh_of(fsdp=4))
    assert logical(sx.records.load(tree, [record()], rank=1))["['w']"].sum() == 35 - 9
    with pytest.raises(error):
        sx.records.load(tree, [record(**changes)], rank=1)


def test_loading_keeps_nan_payloads_and_fills_every_replica():
    bits = np.array([0x7FC00001, 0x80000000, 0x00000001] * 3, np.uint32)
    tree = sx.shard({"w": jnp.ones((7, 5))}, FLAT, mesh=mesh_of(replica=2, fsdp=4))
    shards = sx.records.load(tree, [record(values=bits.view(np.float32))], rank=1)[
        "w"
    ].buffer.addressable_shards
    assert [np.asarray(shard.data).tobytes() == bits.tobytes() for shard in shards] == [0, 1, 0, 0] * 2


def test_records_move_between_devices_and_must_meet_to_be_repartitioned():
    tree = sx.shard({"w": values(7, 5)}, FLAT, mesh=mesh_of(fsdp=2))
    records, device = [sx.records.take(tree, rank, save_id="a")[0] for rank in range(2)], jax.devices()[5]
    with pytest.raises(errors.DeviceMismatchError, match=r"record\.to"):
        sx.records.repartition(records, 0, 1)
    moved = [record.to(device) for record in records]
    assert repr(moved) == repr(records) and moved[0].device == device
    (whole,) = sx.records.repartition(moved, 0, 1)
    assert whole.device == device
    assert_same(whole.values, values(7, 5).ravel())


def test_an_incomplete_or_mixed_set_is_refused(tmp_path):
    tree = lambda world, name="w": sx.shard({name: values(7, 5)}, FLAT, mesh=mesh_of(fsdp=world))  # noqa: E731
    files = write_set(tmp_path / "set", tree(3), 3)
    strangers = {
        "none of rank 2": [],
        "two records": [files[1], files[2]],
        "different saves": write_set(tmp_path / "later", tree(3), 3, "run/200")[2:],
        "has world 4": write_set(tmp_path / "wider", tree(4), 4)[2:3],
        "2 of its 3 ranks": write_set(tmp_path / "other", tree(3, "v"), 3)[2:],
    }
    for message, extra in strangers.items():
        with pytest.raises(errors.RecordError, match=message):
            sx.records.repartition(files[:2] + extra, 0, 2)
    files[0].unlink()
    with pytest.raises(errors.RecordError, match="none of rank 0"):
        sx.open(tmp_path / "set")


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"version": 4}, errors.RecordError, "version 4"),
        ({"version": 2}, errors.RecordError, "damaged"),
        ({"records": {}}, errors.RecordError, "describes"),
        ({"records": {"w": {"aliases": []}}}, errors.RecordError, "damaged"),
        ({"rank": 9}, errors.GeometryError, "rank 9 of 4"),
        ({"world": 2}, errors.GeometryError, r"needs values of shape \(18,\)"),
    ],
)
def test_a_file_with_wrong_metadata_is_refused_by_name(tmp_path, metadata, error, message):
    described = {"w": {"shape": [7, 5], "aliases": [], "trainable": True}}
    stored = {"version": 1, "save_id": "a", "rank": 1, "world": 4, "records": described} | metadata
    save_file(
        {"w": np.zeros(9, np.float32)}, tmp_path / "r.safetensors", {"shardax.records": json.dumps(stored)}
    )
    with pytest.raises(error, match=rf"r\.safetensors.*{message}"):
        sx.records.read(tmp_path / "r.safetensors")


def test_a_file_holds_one_rank_and_a_refused_write_keeps_the_old_one(tmp_path):
    path = tmp_path / "r.safetensors"
    sx.records.write(path, [record()])
    for records in ([], [record(), record()], [record(), record(path="v", rank=2)]):
        with pytest.raises(errors.RecordError):
            sx.records.write(path, records)
    assert [repr(read) for read in sx.records.read(path)] == [repr(record())]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("layout", [P(), ragged(3), sx.Flat("fsdp", keep=1)], ids=str)
def test_only_plain_flat_parameters_have_records(layout):
    with pytest.raises(errors.LayoutError, match="w must be"):
        sx.records.take(sx.shard({"w": values(7, 5)}, layout, mesh=mesh_of(fsdp=3)), 0, save_id="a")


@pytest.mark.parametrize(
    "layout", [FLAT, ragged(3), sx.Flat("fsdp", keep=1, within=P(None, None, "tp"))], ids=str
)
def test_write_items_cover_a_parameter_with_its_values(layout):
    array = values(3, 5, 4)
    parameter = sx.shard(nnx.Param(array), layout, mesh=mesh_of(tp=2, fsdp=3))
    rebuilt = np.full(array.shape, np.nan, np.float32)
    for rank in range(6):
        for item in sx.records.write_items("w", parameter, rank):
            assert (item.name, item.dtype, item.shape) == ("w", np.float32, (3, 5, 4))
            rebuilt[sx.Box(item.offsets, item.sizes).slices] = sx.records.box_values(
                parameter, rank, item.offsets
            )
    np.testing.assert_array_equal(rebuilt, array)


def test_write_items_name_their_boxes_and_refuse_what_has_none():
    parameter = sx.shard(values(3, 4), sx.Ragged("fsdp", (2, 7, 0, 3)), mesh=mesh_of(fsdp=4))
    boxes = [dataclasses.astuple(item)[1:3] for item in sx.records.write_items("w", parameter, 1)]
    assert boxes == [((0, 2), (1, 2)), ((1, 0), (1, 4)), ((2, 0), (1, 1))]
    assert sx.records.write_items("w", parameter, 2) == []
    with pytest.raises(errors.GeometryError, match=r"no box at \(0, 0\)"):
        sx.records.box_values(parameter, 1, (0, 0))
    with pytest.raises(errors.GeometryError, match="rank 4 of 4"):
        sx.records.write_items("w", parameter, 4)
    with pytest.raises(errors.LayoutError, match="flat or ragged"):
        sx.records.write_items("w", values(3, 4), 0)


def test_what_is_no_flat_list_of_records_is_refused(tmp_path):
    tree = sx.shard({"w": np.ones(4, np.float32)}, sx.Flat("fsdp"), mesh=mesh_of(fsdp=2))
    by_rank = [sx.records.take(tree, rank, save_id="step") for rank in range(2)]
    for call in (
        lambda: sx.records.load(tree, "ranks"),
        lambda: sx.records.load(tree, by_rank),
        lambda: sx.records.repartition(by_rank, 0, 3),
        lambda: sx.records.write(tmp_path / "rank", by_rank[0][0]),
    ):
        with pytest.raises(errors.RecordError, match="one flat list"):
            call()


def running(world, steps):
    """A state whose counts, keys and statistics show how many steps it has made."""

    def make():
        model = nnx.Dict(
            norm=nnx.BatchNorm(5, rngs=nnx.Rngs(0)), dropout=nnx.Dropout(0.5, rngs=nnx.Rngs(steps))
        )
        model.norm.mean[...] += steps
        model.dropout.rngs.count[...] += steps
        tx = sx.optimizer(optax.inject_hyperparams(optax.adam)(0.5 + steps))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.step[...] += steps
        return {"model": model, "optimizer": optimizer}

    return sx.init(make, sx.Flat("fsdp"), mesh=mesh_of(fsdp=world)) | {"epoch": steps}


def test_counts_keys_and_statistics_come_back_on_another_number_of_ranks(tmp_path):
    state = running(3, 7)
    for rank in range(3):
        sx.records.write(tmp_path / f"{rank}.safetensors", sx.records.take(state, rank, save_id="7"))
    records = [record for rank in range(2) for record in sx.records.repartition(tmp_path, rank, 2)]
    assert_same(sx.records.load(running(2, 0), records), running(2, 7))
    assert np.asarray(sx.open(tmp_path)["optimizer.step"]) == 7
    flat = [record for record in records if not record.replicated]
    with pytest.raises(errors.RecordError, match="(?s)partial=True.*optimizer.step has no record"):
        sx.records.load(running(2, 0), flat)
    assert sx.records.load(running(2, 0), flat, partial=True)["epoch"] == 0
    with pytest.raises(errors.RecordError, match="run is a string"):
        sx.records.take(state | {"run": "first"}, 0, save_id="7")


@pytest.mark.parametrize(("rank", "world"), [(0, 2), (2, 3)])
def test_a_file_of_a_new_save_does_not_join_an_older_set(tmp_path, rank, world):
    def write(rank, world, save_id):
        tree = sx.shard({"w": np.full(5, float(save_id), "f")}, sx.Flat("fsdp"), mesh=mesh_of(fsdp=world))
        sx.records.write(
            tmp_path / f"rank-{rank:05d}.safetensors", sx.records.take(tree, rank, save_id=save_id)
        )

    for each in (0, 1, 1):  # a rank may write again
        write(each, 2, "1")
    with pytest.raises(errors.RecordError, match="a folder of its own"):
        write(rank, world, "2")
    assert np.asarray(sx.open(tmp_path)["w"]).tolist() == [1] * 5


def test_a_file_whose_mark_is_damaged_does_not_pass_for_plain_tensors(tmp_path):
    file = tmp_path / "0.safetensors"
    sx.records.write(file, sx.records.take(running(1, 0), 0, save_id="0"))
    file.write_bytes(file.read_bytes().replace(b"shardax.records", b"rhardax.records"))
    with pytest.raises(errors.RecordError, match="mark"):
        sx.open(tmp_path)
