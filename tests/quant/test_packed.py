import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import FormatError
from shardax.kernels.trust.samples import random_packed
from shardax.quant.formats import FP8, Integer
from tests.meshes import mesh_of


def test_int8_is_the_symmetric_integer_format_per_channel():
    assert sx.Int8() == Integer(8) == sx.Int8()
    assert hash(sx.Int8()) == hash(Integer(8))
    assert len({sx.Int8(), Integer(8, 64), Integer(8, symmetric=False), sx.Affine(8, 64), FP8()}) == 5


@pytest.mark.parametrize(("bits", "group_size"), [(7, 64), (4.0, 64), (4, 0), (4, 12), (3, 16), (4, None)])
def test_impossible_format_is_refused(bits, group_size):
    with pytest.raises(FormatError, match="Affine"):
        sx.Affine(bits, group_size)


def test_shape_follows_the_parts_and_transposing_moves_no_data():
    w = random_packed((3, 96, 5), sx.Affine(3, 32))
    assert (w.shape, w.T.shape, w.T.T.shape) == ((3, 96, 5), (3, 5, 96), (3, 96, 5))
    assert w.T.words is w.words
    assert (w.grain(), w.T.grain()) == ((1, 32, 1), (1, 1, 32))
    assert w.T.part_axes()["scales"] == (0, 2, 1)
    assert w.nbytes == 3 * 5 * (36 + 2 * 3 * 2)
    assert jax.tree.map(lambda part: part[0], w).shape == (96, 5)


def test_parts_have_key_paths_and_survive_pickling():
    w = random_packed((64, 2), Integer(4, 32), order=True)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(w)]
    assert paths == [".words", ".scales", ".order"]
    assert jax.tree.structure(pickle.loads(pickle.dumps(w))) == jax.tree.structure(w)


def test_sharding_stays_with_the_trailing_axes():
    w = random_packed((2, 64, 4), sx.Affine())
    w = w.with_parts(w.parts(), NamedSharding(mesh_of(ep=2, tp=2), P("ep", "tp")))
    assert w.T.sharding.spec == P("ep", None, "tp")
    assert jax.tree.map(lambda part: part[0], w).sharding.spec == P("tp", None)
    assert jax.tree.map(lambda part: part[None], w).sharding.spec == P(None, "ep", "tp", None)


def test_scales_of_a_short_last_group_are_never_split():
    assert random_packed((192, 4), FP8(128)).part_axes()["scales"] == (None, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": None}, "needs offsets"),
        ({"scales": np.ones((1, 2), np.float32)}, r"scales that are floating \(2, 2\)"),
        ({"words": np.ones((16, 2), np.int32)}, "words that are uint32"),
        ({"order": np.arange(64, dtype=np.int32)}, r"order that are int32 \(128,\)"),
    ],
)
def test_parts_that_contradict_the_format_are_refused(change, message):
    parts = random_packed((128, 2), sx.Affine()).parts()
    with pytest.raises(FormatError, match=message):
        sx.PackedArray(**parts | change, format=sx.Affine(), dtype=jnp.bfloat16)


def test_is_never_made_dense_silently():
    w = random_packed((64, 2), sx.Affine())
    with pytest.raises(TypeError, match=r"sx\.dequantize"):
        np.asarray(w)
    with pytest.raises(TypeError):
        jnp.ones((1, 64)) @ w
