import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import QuantizationError
from tests.meshes import mesh_of
from tests.nn.stock import TOKENS, Stock, packed_paths, with_dequantized_weights

FORMAT = sx.Affine(bits=4, group_size=64)
WEIGHTS = {"embed.embedding", "twin.kernel", "down.kernel", "experts.kernel"}
run = jax.jit(lambda model: model(TOKENS))


@pytest.mark.parametrize("format", [FORMAT, sx.Int8(), sx.MXFP4()], ids=str)
def test_a_stock_model_runs_unchanged_on_packed_weights(format):
    dense = Stock()
    packed = sx.quantize(dense, format)
    assert packed_paths(packed) == WEIGHTS and not packed_paths(dense)
    assert packed.up.kernel is packed.twin.kernel
    np.testing.assert_allclose(run(packed), run(with_dequantized_weights(dense, packed)), atol=1e-4)


def test_only_the_dense_parameters_get_gradients():
    grads = nnx.jit(nnx.grad(lambda model: model(TOKENS).sum()))(sx.quantize(Stock(), FORMAT))
    assert {".".join(path) for path, _ in nnx.to_flat_state(grads)} == {
        "up.bias",
        "down.bias",
        "norm.scale",
        "norm.bias",
    }


def test_globs_match_weights_layers_and_aliases_and_the_first_wins():
    packed = sx.quantize(Stock(), {"embed": None, "up.kernel": sx.Int8(), "*": FORMAT})
    assert packed_paths(packed) == WEIGHTS - {"embed.embedding"}
    assert (packed.twin.kernel.get_value().format, packed.down.kernel.get_value().format) == (
        sx.Int8(),
        FORMAT,
    )


def test_a_convolution_stays_dense():
    tree = {"conv": nnx.Conv(64, 4, (3,), rngs=nnx.Rngs(0)), "linear": nnx.Linear(64, 4, rngs=nnx.Rngs(0))}
    assert (
        packed_paths(sx.quantize(tree, FORMAT))
        == packed_paths(sx.quantize(tree, {"*": FORMAT}))
        == {"linear.kernel"}
    )


def test_a_plain_tree_is_packed_by_name_or_by_glob():
    tree = {"a": {"kernel": np.ones((64, 2), np.float32), "bias": np.ones(2)}, "w": jnp.ones((64, 2))}
    assert packed_paths(sx.quantize(tree, FORMAT)) == {"a.kernel"}
    assert packed_paths(sx.quantize(tree, {"*": FORMAT})) == {"a.kernel", "w"}


@pytest.mark.parametrize(
    ("layout", "explicit"),
    [
        (sx.Ragged("fsdp", units=(0, 1)), False),
        (sx.Axes(mlp="tp", vocab="tp", experts="fsdp"), False),
        (sx.Flat("fsdp", within=sx.Axes(mlp="tp")), True),
    ],
    ids=str,
)
def test_a_sharded_model_gives_the_same_bits_in_the_same_layout(layout, explicit):
    mesh = mesh_of(explicit, fsdp=2, tp=4)  # four ways cuts `down` inside its groups
    got = sx.quantize(sx.shard(Stock(), layout, mesh=mesh), FORMAT)
    expected = sx.shard(sx.quantize(Stock(), FORMAT), layout, mesh=mesh)
    assert jax.tree.structure(nnx.state(got)) == jax.tree.structure(nnx.state(expected))
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


def test_shares_of_less_than_a_word_are_replicated():
    kernel = np.arange(64, dtype=np.float32).reshape(32, 2)
    tree = sx.shard({"kernel": kernel}, P("tp"), mesh=mesh_of(tp=8))
    packed, whole = (sx.quantize(weights, sx.MXFP4()) for weights in (tree, kernel))
    np.testing.assert_array_equal(sx.dequantize(packed["kernel"]), sx.dequantize(whole))


def test_an_abstract_model_gives_the_shapes_of_a_real_one():
    shapes = [
        [(a.shape, a.dtype) for a in jax.tree.leaves(sx.quantize(m, FORMAT))]
        for m in (Stock(), nnx.eval_shape(Stock))
    ]
    assert shapes[0] == shapes[1]


def test_a_nan_is_refused_by_name():
    model = Stock()
    model.down.kernel[3, 3] = jnp.nan
    with pytest.raises(QuantizationError, match=r"down\.kernel holds NaN"):
        sx.quantize(model, FORMAT)


def test_every_width_that_the_group_does_not_divide_is_named_at_once():
    with pytest.raises(
        QuantizationError, match=r"(?s)3 problems.*embed\.embedding.*experts\.kernel.*twin\.kernel"
    ):
        sx.quantize(Stock(), sx.Affine(bits=4, group_size=128))


@pytest.mark.parametrize("formats", [{"upp": FORMAT}, {"norm.*": FORMAT}, {"up": 4}, "int8", None])
def test_a_glob_that_matches_nothing_or_a_non_format_is_refused(formats):
    with pytest.raises(QuantizationError):
        sx.quantize(Stock(), formats)


def test_a_packed_weight_is_never_rounded_twice():
    packed = sx.quantize(Stock(), {"down": FORMAT})
    assert packed_paths(sx.quantize(packed, FORMAT)) == WEIGHTS
    with pytest.raises(QuantizationError, match=r"down\.kernel is packed already"):
        sx.quantize(packed, sx.Int8())


@pytest.mark.parametrize("devices", [2, 4])
def test_three_groups_split_over_devices_that_cut_them_give_the_right_product(devices):
    rng = np.random.default_rng(0)
    kernel, x = (rng.normal(size=shape).astype(np.float32) for shape in ((384, 8), (2, 384)))
    format = sx.Affine(bits=4, group_size=128)
    split = sx.quantize(sx.shard({"kernel": kernel}, P("tp"), mesh=mesh_of(tp=devices)), format)["kernel"]
    assert not split.words.is_fully_replicated
    want = x @ np.asarray(sx.dequantize(sx.quantize(kernel, format)))
    np.testing.assert_allclose(sx.matmul(x, split), want, atol=1e-4)
