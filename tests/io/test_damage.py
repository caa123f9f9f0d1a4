"""Flipped bits, unfinished steps, values out of range, absurd sizes and names that are not plain text."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from click.testing import CliRunner
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.cli.main import main
from shardax.errors import CheckpointError, ConfigError, RangeError, ShardaxError
from tests.meshes import mesh_of
from tests.state.states import assert_same

NOISE = np.random.default_rng(0).random((40, 100), np.float32)
LLAMA = {"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def flips(folder, count):
    """Flips one bit at a time, in each file in turn, and puts it back."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    random = np.random.default_rng(0)
    for turn in range(count):
        data = (file := files[turn % len(files)]).read_bytes()
        at = random.integers(len(data))
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << random.integers(8)]) + data[at + 1 :])
        yield
        file.write_bytes(data)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(o, marks=pytest.mark.slow)
            for o in ({"use_ocdbt": False, "use_compression": False}, {"use_zarr3": True})
        ),
    ],
    ids=str,
)
def test_a_flipped_bit_in_an_orbax_checkpoint_is_noticed_or_changes_nothing(tmp_path, options):
    tree = {"w": NOISE, "packed": sx.quantize(NOISE[:32], sx.Affine(4, 32)), "step": 7, "run": "seventh"}
    with ocp.Checkpointer(sx.args.Handler(**options)) as checkpointer:
        checkpointer.save(tmp_path / "saved", args=sx.args.Save(tree))
    noticed = 0
    for _ in flips(tmp_path / "saved", 80):
        try:
            restored = sx.restore(tmp_path / "saved", tree)
        except ShardaxError:
            noticed += 1
        else:
            assert_same(restored, tree)
    assert noticed > 20


def test_a_flipped_bit_in_records_is_noticed_or_changes_nothing(tmp_path):
    tree = {"w": NOISE[0].astype(np.float16), "v": NOISE[1]}
    flat = sx.shard(tree, sx.Flat("x"), mesh=mesh_of(x=2))
    for rank in range(2):
        sx.records.write(tmp_path / f"{rank}.safetensors", sx.records.take(flat, rank, save_id="s"))
    for _ in flips(tmp_path, 200):
        with pytest.raises(ShardaxError):
            [view.load() for view in sx.open(tmp_path).values()]


def test_a_step_that_was_written_in_place_and_never_committed_is_refused(tmp_path):
    mode = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
    with ocp.CheckpointManager(
        tmp_path, options=ocp.CheckpointManagerOptions(atomicity_options=mode)
    ) as manager:
        manager.save(1, args=ocp.args.Composite(model=sx.args.Save({"w": NOISE})))
    assert list(sx.open(tmp_path / "1")) == ["model.w"]
    step = shutil.copytree(tmp_path / "1", tmp_path / "2")
    (step / "commit_success.txt").unlink()
    metadata = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    (step / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata | {"commit_timestamp_nsecs": None}))
    for path in (step, step / "model"):
        with pytest.raises(CheckpointError, match="unfinished"):
            sx.open(path)


def restored(folder, values, dtype):
    sx.save(folder, {"w": values})
    return sx.restore(folder, {"w": jax.ShapeDtypeStruct(values.shape, dtype)}, cast=True)


def through_orbax(folder, values, dtype):
    sx.save(folder, {"w": values})
    args = sx.restore_args({"w": jax.ShapeDtypeStruct(values.shape, dtype)}, cast=True)
    return ocp.PyTreeCheckpointer().restore(folder, restore_args=args)


def on_host(folder, values, dtype):
    sx.save(folder, {"w": values})
    return sx.restore(folder, {"w": np.zeros(values.shape, dtype)}, cast=True)


def planned(folder, values, dtype):
    return sx.plan({"w": jax.ShapeDtypeStruct(values.shape, dtype)}, {"w": values}, cast=True).load()


@pytest.mark.parametrize("path", [restored, through_orbax, on_host, planned])
@pytest.mark.parametrize(("value", "dtype"), [(np.float32(1e5), np.float16), (np.int64(-1), np.uint32)])
def test_a_cast_that_overflows_is_refused(tmp_path, path, value, dtype):
    with pytest.raises(RangeError, match=f"w.*{value} does not fit in {np.dtype(dtype)}"):
        path(tmp_path, np.array([0, value], value.dtype), dtype)


@pytest.mark.parametrize("value", [2**40, 2**70, np.array([2**31]), np.array([1e300])], ids=repr)
def test_a_host_value_that_jax_would_narrow_is_refused(value):
    with pytest.raises(RangeError, match="tokens.*does not fit"):
        sx.shard({"tokens": value}, P(), mesh=mesh_of(x=2))


def test_steps_and_exports_do_not_overflow(tmp_path):
    with pytest.raises(RangeError, match="tokens"):
        sx.open({"tokens": 2**40})
    with pytest.raises(RangeError, match="'w'"):
        sx.open({"w": np.float16([65000])})["w"].add(1000).load()
    packed = sx.quantize(NOISE[:32] * 1e6, sx.Affine(4, 32)).T.astype(jnp.float16)
    with pytest.raises(RangeError, match="float16"):
        sx.export({"a.weight": packed}, tmp_path, quantize={"a": None})


@pytest.mark.parametrize(
    "settings",
    [
        {"num_hidden_layers": 10**9},
        {"head_dim": 10**12},
        {"hidden_size": 10**12},
        {"vocab_size": 10**30},
        {"model_type": "mixtral", "num_local_experts": 10**9},
        {
            "model_type": "mixtral",
            "num_local_experts": 8000,
            "num_hidden_layers": 1000,
            "num_key_value_heads": 2,
        },
    ],
    ids=str,
)
def test_an_absurd_config_is_refused_at_a_stated_limit(settings):
    with pytest.raises(ConfigError, match=r"(at most|the limit is) \d"):
        sx.models.abstract(LLAMA | settings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a" + ".a" * 100_000 + " = 1", "dots"),
        ("#" * 2**21, "limit of 1,048,576 characters"),
        ('[mesh]\nx = 1_000_000_000\n[layouts."*"]\nflat = "x"', "limit of 131,072"),
    ],
    ids=lambda value: value[:12],
)
def test_an_absurd_layout_file_is_refused_at_a_stated_limit(tmp_path, text, cause):
    (tmp_path / "layout.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        sx.read_config(tmp_path / "layout.toml", 10**9)


@pytest.mark.parametrize(
    "flags", ["plan x --devices", "convert x y --to records --world", "generate x y --max-new-tokens"]
)
def test_an_absurd_flag_is_refused_at_a_stated_limit(flags):
    result = CliRunner().invoke(main, [*flags.split(), str(10**12)])
    assert result.exit_code == 2 and "is not in the range 1<=x<=" in result.output


def test_names_stay_text_in_every_repr_and_error(tmp_path):
    name = "\x1b[2J\u202ew"
    sx.export({name: NOISE}, tmp_path / name)
    checkpoint, like = sx.open(tmp_path / name), {name: jnp.zeros(NOISE.shape)}
    plan = sx.plan(like, checkpoint, mesh=mesh_of(x=2), layouts=sx.Flat("x"))
    flat, entry = plan.load(), plan[name]
    with pytest.raises(ShardaxError) as raised:
        sx.plan({name: jnp.zeros(1)}, checkpoint)
    shown = [
        checkpoint,
        checkpoint[name],
        plan,
        entry,
        entry.shard(0),
        entry.explain((0, 0)),
        sx.restore_args(flat),
    ]
    shown += [
        sx.records.take(flat, 0, save_id=name),
        sx.records.write_items(name, flat[name], 0),
        sx.key(name),
    ]
    shown += [sx.Flat(name), sx.Ragged(name, (1,)), sx.Axes(**{name: name}), sx.show(plan)]
    for text in (*map(repr, shown), *map(str, shown), str(raised.value)):
        assert text.replace("\n", "").isprintable(), text
