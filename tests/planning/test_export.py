import errno
import json
import os
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import shardax as sx
from shardax import errors
from tests.files import numbered, saved, stored
from tests.meshes import mesh_of
from tests.strategies import layouts_for

SOURCE = {
    "qkv": numbered(24, 6, dtype=jnp.bfloat16),
    "gate": numbered(4, 6),
    "up": numbered(2, 6, first=30),
    **{f"expert.{e}": numbered(4, 6, first=e) for e in range(3)},
    "scalar": np.float32(7),
    "empty": numbered(0, 4),
}
RULES = {
    **{
        name: sx.key("qkv").split((2, 1, 1), i, groups=3).T.astype(np.float32) for i, name in enumerate("qkv")
    },
    "gate_up": sx.concat(["gate", "up"])[::-1].reshape(4, 9),
    "experts": sx.stack(sx.key("expert.{e}").T, over="e", axis=1),
}
SHAPES = {
    "q": (6, 12),
    "k": (6, 6),
    "v": (6, 6),
    "gate_up": (4, 9),
    "experts": (6, 3, 4),
    "scalar": (),
    "empty": (0, 4),
}
LIKE = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in SHAPES.items()}


def values_in(folder):
    return {key: np.asarray(view.load()).tolist() for key, view in sx.open(folder).items()}


@pytest.mark.slow
@settings(max_examples=15)
@given(st.data())
def test_load_then_export_gives_back_every_bit_from_any_layouts(data):
    with tempfile.TemporaryDirectory() as name:
        folder = saved(Path(name), SOURCE)
        plan = sx.plan(LIKE, folder, RULES)
        tree = {}
        for path, array in plan.load().items():
            layout, mesh = data.draw(layouts_for(array.shape))
            tree[path] = sx.shard(array, layout, mesh=mesh)
        plan.export(tree, folder / "out", shard_bytes=data.draw(st.sampled_from([1, 300, 10**6])))
        assert stored(folder / "out") == stored(folder)


def test_shards_are_indexed_and_aligned(tmp_path):
    source = {"a": numbered(3, dtype=np.uint8), "b": numbered(3), "c": numbered(64)}
    sx.export(source, tmp_path / "out", shard_bytes=100)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    assert index["metadata"]["total_size"] == 271
    assert index["weight_map"] == {"a": first, "b": first, "c": second}
    assert all(
        view.tensors[0].byte_range[0] % view.dtype.itemsize == 0
        for view in sx.open(tmp_path / "out").values()
    )


def test_steps_that_round_are_marked_and_inverted(tmp_path):
    source = {"a": -numbered(4), "gain": numbered(4) / 8}
    plan = sx.plan(source, source, {"a": sx.key("a").negate_log(), "gain": sx.key("gain").add(1)})
    assert plan["a"].lossy and plan["gain"].lossy
    plan.export(plan.load(), tmp_path)
    for key, value in load_file(tmp_path / "model.safetensors").items():
        np.testing.assert_allclose(value, source[key], rtol=1e-6)


def test_arrays_in_any_memory_order_are_written_by_their_logical_values(tmp_path):
    base = numbered(4, 6)
    tree = {"transposed": base.T, "strided": base[::2, ::-3], "fortran": np.asfortranarray(base)}
    sx.plan(tree, tree).export(tree, tmp_path / "a")
    sx.export(tree, tmp_path / "b")
    for folder in "ab":
        for key, value in load_file(tmp_path / folder / "model.safetensors").items():
            np.testing.assert_array_equal(value, tree[key], strict=True)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"a": sx.key("w")[:2], "b": sx.key("w")[1:3]}, "2 of the 8 elements of 'w' are in no parameter"),
        ({"a": sx.key("w").reshape(2, 4)[:, :2], "b": sx.keep()}, r"b is under keep\(\)"),
    ],
)
def test_what_cannot_be_inverted_is_refused_before_anything_is_written(tmp_path, rules, message):
    plan = sx.plan({"a": numbered(2, 2), "b": numbered(2, 2)}, {"w": numbered(4, 2)}, rules)
    with pytest.raises(errors.ExportError, match=message):
        plan.export(plan.load(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_kept_parameter_is_written_or_omitted_as_asked(tmp_path):
    plan = sx.plan({"a": numbered(2), "head": numbered(1)}, {"a": numbered(2)}, {"head": sx.keep()})
    for kept, keys in (("write", {"a", "head"}), ("omit", {"a"})):
        plan.export(plan.load(), tmp_path, kept=kept)
        assert set(stored(tmp_path)) == keys


def test_a_tree_that_is_not_the_plans_is_refused(tmp_path):
    tree = {"a": numbered(2), "b": numbered(2)}
    with pytest.raises(errors.MismatchError) as raised:
        sx.plan(tree, tree).export({"a": numbered(3), "adapter": numbered(1)}, tmp_path)
    kinds = [errors.ExportError, errors.ShapeMismatchError, errors.MissingSourceError]
    assert [type(problem) for problem in raised.value.problems] == kinds


def test_two_parameters_from_one_tensor_must_still_agree(tmp_path):
    like = {"embed": numbered(4, 2), "head": numbered(2, 4)}
    plan = sx.plan(like, {"w": numbered(4, 2)}, {"embed": "w", "head": sx.key("w").T})
    tree = plan.load()
    plan.export(tree, tmp_path / "same")
    assert values_in(tmp_path / "same") == {"w": numbered(4, 2).tolist()}
    with pytest.raises(errors.ExportError, match="values now differ"):
        plan.export(tree | {"head": tree["head"].at[1, 2].add(1)}, tmp_path / "differing")
    assert [path.name for path in tmp_path.iterdir()] == ["same"]


def test_an_export_into_its_sharded_source_leaves_nothing_stale_and_harms_nothing(tmp_path):
    source = {"a": numbered(64), "b": numbered(64, first=100)}
    sx.export(source, tmp_path, shard_bytes=1)
    (tmp_path / "notes.txt").write_text("mine")
    saved(tmp_path, {"x": numbered(1)}, "adapter.safetensors")
    plan = sx.plan(source, tmp_path, mesh=mesh_of(x=3), layouts=sx.Flat("x"))
    model = plan.load()
    plan.export(jax.tree.map(jnp.negative, model), tmp_path, files={"tokenizer.json": b"{}"})
    names = [
        "adapter.safetensors",
        "model.safetensors",
        "model.safetensors.index.json",
        "notes.txt",
        "tokenizer.json",
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert values_in(tmp_path)["b"] == (-source["b"]).tolist()
    np.testing.assert_array_equal(sx.unshard(model)["b"], source["b"])


@pytest.mark.slow
@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace", "unlink"])
@pytest.mark.parametrize("shard_bytes", [1, 100])
def test_a_failure_at_any_step_leaves_the_old_checkpoint_or_the_new_one_whole(
    tmp_path, monkeypatch, call, shard_bytes
):
    monkeypatch.setattr("shardax.io.files.lease.LEASE_SECONDS", 0.5)  # a failed unlink leaves it to run out
    old, new = (
        sx.open({"a": numbered(2, first=n), "b": numbered(2, first=n)}, config={"n": n}) for n in (1, 5)
    )
    real, failures = getattr(os, call), 0
    for allowed in range(20):
        folder = tmp_path / str(allowed)
        sx.export(old, folder, shard_bytes=1)
        calls = iter(range(allowed))

        def failing(*args, calls=calls, **options):
            if next(calls, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                sx.export(new, folder, shard_bytes=shard_bytes)
                break
            except errors.ExportError:
                failures += 1
        n = sx.open(folder).config["n"]
        assert values_in(folder) == {"a": [n, n + 1], "b": [n, n + 1]}
    assert values_in(folder) == {"a": [5, 6], "b": [5, 6]}
    assert failures or (call, shard_bytes) == ("unlink", 1)


def test_a_checkpoint_is_cast_and_quantized_without_a_model(tmp_path):
    weight = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    source = saved(
        tmp_path,
        {"a.weight": weight, "b.weight": weight, "norm.weight": weight[0]},
        config={"dtype": "float32"},
    )
    sx.export(source, tmp_path / "packed", dtype=jnp.bfloat16, quantize={"a": sx.Affine(4, 32)})
    packed = sx.open(tmp_path / "packed")
    assert packed.config["quantization"] == {"group_size": 32, "bits": 4, "mode": "affine"}
    assert packed["b.weight"].dtype == packed.config["dtype"] == "bfloat16"
    expected = np.asarray(sx.dequantize(sx.quantize(weight.T, sx.Affine(4, 32)))).T
    np.testing.assert_array_equal(sx.dequantize(packed["a.weight"].load()), expected)
    sx.export(packed, tmp_path / "dense", quantize={"*": None})
    assert "quantization" not in sx.open(tmp_path / "dense").config
    np.testing.assert_allclose(
        load_file(tmp_path / "dense/model.safetensors")["a.weight"], expected, atol=1e-6
    )
    with pytest.raises(errors.QuantizationError, match="'c'"):
        sx.export(source, tmp_path / "typo", quantize={"c": sx.Int8()})


def test_a_new_head_is_written_under_the_key_that_its_rule_looks_for(tmp_path):
    like, rules = (
        {"a": numbered(2), "head": numbered(2, 3)},
        {"head": sx.first_of(sx.key("cls").T, sx.keep())},
    )
    plan = sx.plan(like, {"a": numbered(2), "cls": numbered(9, 2)}, rules, ignore="cls")
    plan.export(plan.load() | {"head": -like["head"]}, tmp_path, kept="write")
    assert values_in(tmp_path)["cls"] == (-like["head"].T).tolist()
    np.testing.assert_array_equal(sx.plan(like, tmp_path, rules).load()["head"], -like["head"])

    plan = sx.plan(like, {"head": numbered(2)}, {"a": "head", "head": sx.keep()})
    with pytest.raises(errors.ExportError, match="another's key"):
        plan.export(like, tmp_path, kept="write")


def test_kept_batch_statistics_are_written_and_prng_keys_are_not(tmp_path):
    model = nnx.Dict(norm=nnx.BatchNorm(2, rngs=nnx.Rngs(0)), drop=nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    sx.plan(model, {}, {"*": sx.keep()}).export(model, tmp_path, kept="write")
    assert set(stored(tmp_path)) == {"norm.bias", "norm.scale", "norm.mean", "norm.var"}


def test_an_export_never_deletes_what_its_plan_ignored(tmp_path):
    source = saved(tmp_path / "source", {"text": numbered(2), "vision": numbered(3)})
    (tmp_path / "link").symlink_to(source)
    plan = sx.plan({"text": numbered(2)}, source, ignore="vision")
    for folder in (source, tmp_path / "link"):
        with pytest.raises(errors.ExportError, match="would delete.*'vision'"):
            plan.export(plan.load(), folder)
    plan.export(plan.load(), source / "text")
    assert set(stored(source)) == {"text", "vision"} and set(stored(source / "text")) == {"text"}


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ({}, {}),
        ({"__metadata__": numbered(1)}, {}),
        ({"a.weight": numbered(2, 64), "a.scales": numbered(1)}, {"quantize": sx.Affine(4, 64)}),
        ({"a": numbered(1)}, {"files": ["tokenizer.json"]}),
    ],
)
def test_what_would_make_a_broken_export_leaves_the_old_one(tmp_path, source, options):
    with pytest.raises(errors.ShardaxError):
        sx.export(source, saved(tmp_path, {"old": numbered(1)}), **options)
    assert values_in(tmp_path) == {"old": [1]}


def test_an_export_without_a_config_keeps_the_folders_but_not_its_quantization(tmp_path):
    dense = {"a.weight": numbered(8, 128)}
    sx.export(dense, tmp_path / "4bit", quantize=sx.Affine(4, 64))
    # Eight bits in groups of 32 have tensors of the same shapes, so nothing else would notice.
    sx.export(sx.open(dense, config={"model_type": "mine"}), tmp_path / "out", quantize=sx.Affine(8, 32))
    sx.export(dict(sx.open(tmp_path / "4bit")), tmp_path / "out")
    assert sx.open(tmp_path / "out")["a.weight"].format == sx.Affine(4, 64)
    sx.export(dense, tmp_path / "out")
    assert sx.open(tmp_path / "out").config == {"model_type": "mine"}
