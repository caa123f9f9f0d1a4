"""A quantized target takes each weight in the form in which a quantized checkpoint has it."""

import jax
import numpy as np
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import FormatError
from tests.calibration.small import llama
from tests.meshes import mesh_of
from tests.nn.stock import packed_paths
from tests.nn.test_attention_layers import Q4, TOKENS, LinenNet, Net
from tests.state.states import assert_same


def test_attention_that_was_stored_dense_comes_back_dense(tmp_path):
    saved = sx.quantize(Net(), {"attn.*": None, "all-layers": Q4})
    sx.save(tmp_path, saved)
    like = sx.shard(sx.quantize(nnx.eval_shape(Net), Q4), sx.Axes(heads="tp"), mesh=mesh_of(tp=2))
    restored = sx.restore(tmp_path, like)
    assert_same(restored, saved)
    assert isinstance(restored.attn.key.kernel, nnx.Param)
    assert restored.attn.key.kernel[...].sharding.shard_shape((32, 4, 16)) == (32, 2, 16)


def test_attention_that_was_stored_as_stacks_comes_back_so(tmp_path):
    variables = jax.jit(LinenNet().init)(jax.random.key(0), TOKENS)
    saved = jax.tree.map(lambda array: sx.quantize(array, sx.Int8()) if array.ndim == 3 else array, variables)
    sx.save(tmp_path, saved)
    restored = sx.restore(tmp_path, sx.quantize(variables, sx.Int8()))
    np.testing.assert_array_equal(
        LinenNet().apply(restored, TOKENS), LinenNet().apply(sx.dequantize(saved), TOKENS)
    )


def test_an_embedding_that_was_stored_packed_comes_back_packed(tmp_path):
    saved = sx.quantize(llama(), {"*": sx.Int8()})
    sx.save(tmp_path, saved)
    like = sx.quantize(llama(), sx.Int8())
    assert packed_paths(saved) - packed_paths(like) == {"embed_tokens.embedding"}
    assert_same(sx.restore(tmp_path, like), saved)
    with pytest.raises(FormatError, match="has it packed as Int"):
        sx.restore(tmp_path, sx.quantize(llama(), Q4))
