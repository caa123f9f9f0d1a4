import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.inspection import pixels
from shardax.inspection.pixels import pixels_of
from shardax.layouts import buffers
from tests.files import saved
from tests.meshes import mesh_of

VALUES = np.random.default_rng(0).normal(size=(2, 23, 18)).astype(np.float32)
VALUES[1, 20, 3] = np.nan


def pooled(matrix, steps):
    cells = [
        [
            matrix[row : row + steps[0], column : column + steps[1]]
            for column in range(0, matrix.shape[1], steps[1])
        ]
        for row in range(0, len(matrix), steps[0])
    ]
    return [[cell.flat[np.abs(cell).argmax()] for cell in row] for row in cells]


def borders(shards):
    return [np.argwhere(np.diff(shards, axis=axis)).tolist() for axis in (0, 1)]


@pytest.mark.parametrize(
    "index", [(), np.s_[1], np.s_[1, 3:22, -16:], np.s_[:, 20], np.s_[0, 2, 5:], (1, 20, 3)]
)
def test_a_cell_has_its_largest_value_and_nothing_else_is_read(tmp_path, monkeypatch, index):
    monkeypatch.setattr(pixels, "MOST_CELLS", 5)
    monkeypatch.setattr(pixels, "_VALUES_AT_ONCE", 50)
    window = np.atleast_2d(VALUES[0 if index == () else index])
    checkpoint = sx.open(saved(tmp_path, {"w": VALUES}))
    for tensor in (checkpoint["w"], sx.shard(VALUES, sx.Flat("x"), mesh=mesh_of(x=5))):
        found = pixels_of(tensor, index)
        np.testing.assert_array_equal(found.values, pooled(window, found.steps))
    assert checkpoint.bytes_read == window.nbytes
    assert sx.display.heat_map(checkpoint["w"], index).html.startswith("<svg")


def test_borders_are_those_of_devices_and_of_stored_pieces(tmp_path, monkeypatch):
    flat = sx.shard(VALUES[0], sx.Flat("x"), mesh=mesh_of(x=4))
    wanted = borders(np.arange(23 * 18).reshape(23, 18) // 104)
    for rank in range(4):
        sx.records.write(
            tmp_path / f"records/{rank}.safetensors", sx.records.take({"w": flat}, rank, save_id="a")
        )
    assert borders(pixels_of(flat, ()).shards) == wanted
    assert borders(pixels_of(sx.open(tmp_path / "records")["w"], ()).shards) == wanted
    assert "Lines divide 4 shards" in sx.display.heat_map(flat).text

    columns = sx.shard(VALUES[0], P(None, "x"), mesh=mesh_of(x=2))
    sx.save(tmp_path / "orbax", {"w": columns})
    monkeypatch.setattr(buffers, "is_host_memory", lambda buffer: False)
    for tensor in (columns, sx.open(tmp_path / "orbax")["w"]):
        found = pixels_of(tensor, ())
        assert borders(found.shards) == borders(np.tile(np.arange(18) // 9, (23, 1)))
        np.testing.assert_array_equal(found.values, VALUES[0])


def test_packed_weights_and_differences_show_their_values():
    packed = sx.quantize(np.resize(VALUES[0], (64, 6)), sx.Affine(4, 32))
    for tensor in (packed, sx.open({"w": packed})["w"]):
        np.testing.assert_allclose(
            pixels_of(tensor, np.s_[5:40]).values, sx.dequantize(packed)[5:40], atol=1e-5
        )
    change = sx.diff({"w": VALUES[0]}, {"w": 2 * VALUES[0]})["w"]
    np.testing.assert_array_equal(pixels_of(change, ()).values, VALUES[0])


@pytest.mark.parametrize("index", [np.s_[::2], np.s_[5:5], 9, (0, 0, 0), "a"])
def test_an_index_that_picks_no_window_is_refused(index):
    with pytest.raises(sx.errors.ConfigError, match="`index`"):
        sx.display.heat_map(jnp.ones((4, 4)), index)
