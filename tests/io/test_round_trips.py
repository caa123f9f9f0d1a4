"""Random rules, layouts and meshes against NumPy, through load, move, save, restore and export."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardax as sx
from shardax.errors import ExportError
from shardax.io.formats.orbax import chunk_grid
from shardax.io.transfer import device_transpose, pipeline, write_path
from tests.files import numbered, saved, stored
from tests.io.test_views import shapes_of
from tests.strategies import layouts_for


def random_rule(data, tensors):
    """A rule over the tensors `t.0`, `t.1`, ..., what NumPy makes of them, and whether that has every element."""
    arrays, whole = list(tensors.values()), True
    if data.draw(st.booleans()):
        axis = data.draw(st.integers(0, arrays[0].ndim))
        rule, array = sx.stack("t.{i}", over="i", axis=axis), np.stack(arrays, axis)
    else:
        axis = data.draw(st.integers(0, arrays[0].ndim - 1))
        rule, array = sx.concat(list(tensors), axis), np.concatenate(arrays, axis)
    for _ in range(data.draw(st.integers(0, 3))):
        kind = data.draw(st.sampled_from(["transpose", "reshape", "transpose", "flip", "slice"]))
        axis = data.draw(st.integers(0, array.ndim - 1))
        if kind == "transpose":
            order = data.draw(st.permutations(range(array.ndim)))
            rule, array = rule.transpose(order), array.transpose(order)
        elif kind == "reshape":
            shape = data.draw(shapes_of(array.size))
            rule, array = rule.reshape(shape), array.reshape(shape)
        else:
            size = array.shape[axis]
            part = (
                slice(None, None, -1)
                if kind == "flip"
                else data.draw(st.slices(size).filter(lambda s, n=size: range(n)[s]))
            )
            index = (*[slice(None)] * axis, part)
            rule, array, whole = rule[index], array[index], whole and len(range(size)[part]) == size
    return rule, array, whole


def round_trip(data):
    shape = data.draw(shapes_of(data.draw(st.sampled_from([6, 24, 60]))))
    tensors = {f"t.{i}": numbered(*shape, first=100 * i) for i in range(data.draw(st.integers(1, 3)))}
    rule, expected, whole = random_rule(data, tensors)
    like, dtype = (
        {"w": jax.ShapeDtypeStruct(expected.shape, np.float32)},
        data.draw(st.sampled_from([None, np.float16])),
    )

    def somewhere():
        layout, mesh = data.draw(layouts_for(expected.shape))
        return {"layouts": layout, "mesh": mesh}

    def check(tree):
        np.testing.assert_array_equal(sx.unshard(tree)["w"], expected)
        return tree

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for module, name in (
            (pipeline, "WINDOW_BYTES"),
            (pipeline, "SMALLEST_WINDOW"),
            (write_path, "WINDOW_BYTES"),
        ):
            patch.setattr(module, name, 64)
        patch.setattr(chunk_grid, "_LARGEST_BYTES", 96)
        patch.setattr(device_transpose, "SMALLEST_BYTES", 0)
        on_device = data.draw(st.booleans())
        patch.setattr(device_transpose, "is_accelerator", lambda _: on_device)
        chunk_grid.plan_chunks.cache_clear()
        folder = Path(folder)
        plan = sx.plan(like, saved(folder / "source", tensors), {"w": rule}, dtype=dtype, **somewhere())
        tree = check(sx.shard(check(plan.load()), **somewhere()))
        sx.save(folder / "saved", tree)
        np.testing.assert_array_equal(ocp.PyTreeCheckpointer().restore(folder / "saved")["w"], expected)
        tree = check(sx.restore(folder / "saved", like, cast=True, **somewhere()))
        if whole:
            plan.export(tree, folder / "exported", shard_bytes=data.draw(st.sampled_from([1, 10**6])))
            assert stored(folder / "exported") == stored(folder / "source")
        else:
            with pytest.raises(ExportError, match="in no parameter"):
                plan.export(tree, folder / "source")
            np.testing.assert_array_equal(sx.open(folder / "source")["t.0"].load(), tensors["t.0"])
    chunk_grid.plan_chunks.cache_clear()


@settings(max_examples=10)
@given(st.data())
def test_a_weight_survives_every_verb(data):
    round_trip(data)


@pytest.mark.slow
@pytest.mark.extended
@settings(max_examples=120)
@given(st.data())
def test_many_more_weights_survive_every_verb(data):
    round_trip(data)
