import math
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import DtypeMismatchError, RuleError
from shardax.io.transfer import copies, device_transpose, pipeline
from shardax.io.transfer.read_path import read_box
from shardax.io.views.joined import concatenate, stack
from tests.files import numbered, saved
from tests.meshes import mesh_of
from tests.strategies import layouts_for


@st.composite
def shapes_of(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def random_step(data, view, array):
    """The same random index step on a view and on its NumPy values."""
    kind = data.draw(st.sampled_from(["transpose", "reshape", "slice", "reshape", "concatenate", "stack"]))
    axis = data.draw(st.integers(0, array.ndim - 1))
    if kind == "transpose":
        order = data.draw(st.permutations(range(array.ndim)))
        return view.transpose(order), array.transpose(order)
    if kind == "reshape":
        shape = data.draw(shapes_of(array.size))
        return view.reshape(shape), array.reshape(shape)
    if kind == "slice":
        size = array.shape[axis]
        index = (*[slice(None)] * axis, data.draw(st.slices(size).filter(lambda s: range(size)[s])))
        return view[index], array[index]
    join, other = (stack, np.stack) if kind == "stack" else (concatenate, np.concatenate)
    return join([view, view[::-1].add(1)], axis), other([array, array[::-1] + 1], axis)


@settings(max_examples=150)
@given(st.data())
def test_any_chain_of_steps_loads_what_numpy_computes_and_reads_no_byte_twice(data):
    array = numbered(*data.draw(shapes_of(data.draw(st.sampled_from([24, 36, 60, 210])))))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "WINDOW_BYTES", 64)
        patch.setattr(pipeline, "SMALLEST_WINDOW", 64)
        patch.setattr("shardax.io.files.file.File.gap", data.draw(st.sampled_from([0, 8])))
        on_disk = data.draw(st.booleans())
        checkpoint = sx.open(saved(Path(folder), {"w": array}) if on_disk else {"w": array})
        view, nbytes = checkpoint["w"], array.nbytes
        for _ in range(data.draw(st.integers(1, 5))):
            view, array = random_step(data, view, array)
        loaded = view.load(*data.draw(layouts_for(array.shape)))
        np.testing.assert_array_equal(sx.unshard(loaded), array, strict=True)
        assert checkpoint.bytes_read <= nbytes


@pytest.mark.parametrize("dtype", [np.uint8, jnp.bfloat16, np.float32])
def test_a_large_transposition_is_exact(tmp_path, dtype):
    array = np.random.default_rng(0).integers(0, 200, (3, 700, 1024)).astype(dtype)
    view = sx.open(saved(tmp_path, {"w": array}))["w"].transpose(0, 2, 1)
    loaded = sx.unshard(view.load(sx.Flat("x"), mesh_of(x=3)))
    assert np.asarray(loaded).tobytes() == array.transpose(0, 2, 1).tobytes()


@pytest.mark.parametrize("index", [1, -1, (..., 2), (None, 0, slice(1, None)), (1, 2, 3), slice(2, 2)])
def test_indices_mean_what_they_mean_in_numpy(index):
    array = numbered(2, 3, 4)
    np.testing.assert_array_equal(read_box(sx.open({"w": array})["w"][index]), array[index], strict=True)


def test_a_fused_tensor_splits_by_proportion_and_by_head():
    array = numbered(12, 2)
    view = sx.open({"qkv": array})["qkv"]
    np.testing.assert_array_equal(read_box(view.split((4, 1, 1), 1)), array[8:10])
    np.testing.assert_array_equal(read_box(view.split((2, 1, 1), 0, groups=3)), array[[0, 1, 4, 5, 8, 9]])
    np.testing.assert_array_equal(read_box(view.T.split(3, 2, axis=-1, groups=2)), array[[4, 5, 10, 11]].T)


def test_value_steps_run_in_order_and_say_whether_they_round():
    array = -numbered(4, dtype=jnp.bfloat16)
    view = sx.open({"a": array})["a"]
    found = view.astype(np.float32).negate_log().add(-1)
    np.testing.assert_allclose(found.load(), [math.log(n) - 1 for n in (1, 2, 3, 4)], rtol=1e-6)
    assert found.lossy and view.astype(np.float16).lossy and not view.astype(np.float32).T.lossy


@pytest.mark.parametrize(
    ("values", "step", "message"),
    [
        (np.float32([1e6]), lambda view: view.astype(np.float16), "does not fit in float16"),
        (np.float32([500]), lambda view: view.astype(jnp.float8_e4m3fn), "does not fit"),
        (np.int64([2**40]), lambda view: view.astype(np.int32), "does not fit in int32"),
        (np.float32([0.5]), lambda view: view.negate_log(), "needs negative values"),
    ],
)
def test_a_value_that_a_step_would_ruin_is_an_error_that_names_the_key(values, step, message):
    with pytest.raises(RuleError, match=f"'w'.*{message}"):
        step(sx.open({"w": values})["w"]).load()


def test_64_bit_values_are_not_narrowed_silently():
    with pytest.raises(DtypeMismatchError, match=r"astype\('int32'\)"):
        sx.open({"ids": np.arange(3, dtype=np.int64)})["ids"].load()


@pytest.mark.parametrize(
    "step",
    [
        lambda view: view.reshape(5, -1),
        lambda view: view.reshape(-1, -1),
        lambda view: view.transpose(0, 0),
        lambda view: view.transpose(0, 2),
        lambda view: view[3],
        lambda view: view[0, 0, 0],
        lambda view: view[[0, 1]],
        lambda view: view[::0],
        lambda view: view.split(2, 0),
        lambda view: view.split(3, 3),
        lambda view: view.astype(np.int32).add(1),
    ],
)
def test_a_step_that_does_not_fit_is_a_rule_error(step):
    with pytest.raises(RuleError):
        step(sx.open({"w": numbered(3, 4)})["w"])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.float32(100), jnp.float4_e2m1fn),
        (np.float32("inf"), jnp.float8_e4m3fn),
        (np.complex64(1j), np.float32),
    ],
)
def test_a_cast_never_replaces_a_value_that_the_dtype_lacks(value, dtype):
    with pytest.raises(RuleError):
        read_box(sx.open({"w": np.array([value])})["w"].astype(dtype))


@pytest.mark.parametrize(
    "layout", [P(None, None, "x"), sx.Flat("x"), sx.Ragged("x", (2, 0, 1), keep=1)], ids=str
)
def test_an_accelerator_is_sent_the_stored_order_and_transposes_it_itself(tmp_path, monkeypatch, layout):
    def plain_copy(target, values):
        assert values.ndim < 2 or np.argmin(np.abs(values.strides)) == np.argmin(np.abs(target.strides))
        target[...] = values

    monkeypatch.setattr(device_transpose, "is_accelerator", lambda placement: True)
    monkeypatch.setattr(device_transpose, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(copies, "assign", plain_copy)
    array = numbered(2, 12, 7)
    view = sx.open(saved(tmp_path, {"w": array}))["w"].transpose(0, 2, 1)
    np.testing.assert_array_equal(sx.unshard(view.load(layout, mesh_of(x=3))), array.transpose(0, 2, 1))
