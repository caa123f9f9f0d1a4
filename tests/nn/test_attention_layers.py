"""Packing and adapting `nnx.LinearGeneral` and Linen's layers."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import QuantizationError
from shardax.layouts.trees import flatten
from tests.meshes import mesh_of
from tests.nn.stock import _normal, packed_paths

Q4 = sx.Affine(4, 32)
ALL = {"all-layers": Q4}
TOKENS = np.arange(12).reshape(3, 4)
ATTENTION = {f"attn.{role}.kernel" for role in ("query", "key", "value", "out")}
INITS = {"kernel_init": _normal, "bias_init": _normal}


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        names = {
            "kernel_metadata": {"axes": (None, "heads", None)},
            "out_kernel_metadata": {"axes": ("heads", None, None)},
        }
        self.embed = nnx.Embed(12, 32, embedding_init=_normal, rngs=rngs)
        self.pos = nnx.Param(_normal(None, (1, 4, 32), jnp.float32))
        self.attn = nnx.MultiHeadAttention(4, 32, 64, decode=False, rngs=rngs, **INITS, **names)
        self.fc = nnx.Linear(32, 32, rngs=rngs, **INITS)

    def __call__(self, tokens):
        return self.embed.attend(self.fc(self.attn(self.embed(tokens) + self.pos[...])))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(12, 32, embedding_init=_normal, name="embed")
        x = linen.MultiHeadAttention(4, qkv_features=64, name="attn", **INITS)(embed(tokens))
        return embed.attend(linen.Dense(32, name="fc", **INITS)(x))


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


call = jax.jit(lambda model: model(TOKENS))
apply = jax.jit(lambda variables: LinenNet().apply(variables, TOKENS))


@jax.jit
def apply_in_place(variables):
    with sx.nn.linen_kernels():
        return LinenNet().apply(variables, TOKENS)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(LinenNet().init)(jax.random.key(0), TOKENS)


def trained(model, targets, **options):
    leaves, rebuild = flatten(sx.nn.add_lora(model, targets, rank=2, alpha=3, rngs=nnx.Rngs(0), **options))
    is_ours = [
        leaf.role == "parameter" and "lora" in leaf.path and "base" not in leaf.path for leaf in leaves
    ]
    return rebuild(
        [
            _normal(None, x.shape, x.dtype) if ours else x.value
            for x, ours in zip(leaves, is_ours, strict=True)
        ]
    )


def close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-6)


def test_packed_attention_computes_what_its_dense_values_do():
    packed = sx.quantize(Net(), ALL)
    assert packed_paths(packed) == ATTENTION | {"embed.embedding", "fc.kernel"}
    dense = sx.dequantize(packed)
    assert (packed.attn.out.kernel.get_value().shape, dense.attn.out.kernel.shape) == ((64, 32), (4, 16, 32))
    close(call(packed), call(flatten(Net())[1]([leaf.value for leaf in flatten(dense)[0]])))
    np.testing.assert_allclose(dense.attn.key.kernel[...], Net().attn.key.kernel[...], atol=0.03)


@pytest.mark.parametrize("formats", [Q4, {"pos": None, "*": Q4}, {"*.kernel": Q4, "embed": Q4}])
def test_a_glob_or_a_format_alone_includes_attention(formats):
    packed = sx.quantize(nnx.eval_shape(Net), formats)
    assert packed_paths(packed) == ATTENTION | {"embed.embedding", "fc.kernel"}


def test_attention_is_picked_or_left_by_a_glob_of_its_own():
    like = nnx.eval_shape(Net)
    assert packed_paths(sx.quantize(like, {"attn.*": Q4})) == ATTENTION
    assert packed_paths(sx.quantize(like, {"attn.*": None, "*.kernel": Q4})) == {"fc.kernel"}
    with pytest.raises(QuantizationError, match="such as fc.kernel"):
        sx.quantize(like, {"atn.*": Q4})


def test_a_layout_for_the_dense_kernel_fits_the_packed_one():
    mesh, want = mesh_of(tp=2), sx.quantize(Net(), ALL)
    specs = {"*.out.kernel": P("tp", None, None), "attn.*.kernel": P(None, "tp", None), "*": P()}
    for packed in (
        sx.quantize(sx.shard(Net(), specs, mesh=mesh), ALL),
        sx.shard(Net(), sx.Axes(heads="tp"), mesh=mesh, quantize=ALL),
        sx.shard(want, specs, mesh=mesh),
    ):
        split = [
            layer.kernel.get_value().words.sharding.shard_shape((8, 8))
            for layer in (packed.attn.key, packed.attn.out)
        ]
        assert split == [(8, 4), (4, 8)]
        np.testing.assert_array_equal(
            packed.attn.out.kernel.get_value().words, want.attn.out.kernel.get_value().words
        )
    assert sx.dequantize(packed).attn.key.kernel[...].sharding.shard_shape((32, 4, 16)) == (32, 2, 16)


def test_packed_attention_is_saved_restored_exported_and_loaded(tmp_path):
    like = nnx.eval_shape(Net)
    packed, rules = sx.quantize(Net(), ALL), sx.torch_rules(like)
    sx.save(tmp_path / "saved", packed)
    shapes = {"embed.weight": (12, 32), "pos": (1, 4, 32), "fc.weight": (32, 32), "fc.bias": (32,)}
    shapes |= {f"attn.{role}.weight": (64, 32) for role in ("query", "key", "value")} | {
        "attn.out.weight": (32, 64)
    }
    shapes |= {f"attn.{role}.bias": (64,) for role in ("query", "key", "value")} | {"attn.out.bias": (32,)}
    plan = sx.plan(like, {key: np.zeros(shape, "f") for key, shape in shapes.items()}, rules)
    plan.export(Net(), tmp_path / "dense")
    plan.export(packed, tmp_path / "packed")
    for again in (
        sx.restore(tmp_path / "saved", sx.quantize(like, ALL)),
        sx.restore(tmp_path / "saved", like, change_trainability=True),
        sx.plan(like, tmp_path / "packed", rules).load(),
        sx.plan(sx.quantize(like, ALL), tmp_path / "packed", rules).load(),
        sx.plan(like, tmp_path / "dense", rules, quantize=ALL).load(),
    ):
        np.testing.assert_array_equal(call(again), call(packed))


@pytest.mark.parametrize("pack", [pytest.param(False, marks=pytest.mark.slow), True])
def test_adapters_on_attention_and_embeddings_merge_and_come_off(pack):
    base = sx.quantize(Net(), ALL) if pack else Net()
    model = trained(base, "all-layers", modules_to_save="fc")
    assert np.abs(call(model) - call(base)).max() > 0.005
    close(call(sx.nn.merge_lora(model)), call(model))
    close(call(sx.nn.without_lora(model)), call(base))


def test_a_glob_adapts_all_that_it_matches():
    model = sx.nn.add_lora(nnx.eval_shape(Net), "*", rank=1, rngs=nnx.Rngs(0))
    adapters = nnx.state(model, nnx.LoRAParam)
    assert (list(adapters), len(adapters["attn"])) == (["attn", "embed", "fc"], 4)


@pytest.mark.slow
def test_dropout_is_new_at_each_call_until_eval():
    model, x = trained(Net(), "fc", dropout=0.5), jnp.ones((4, 32))
    assert not np.allclose(model.fc(x), model.fc(x))
    model.eval()
    close(model.fc(x), trained(Net(), "fc").fc(x))


def test_packed_subclasses_pickle():
    layer, x = sx.quantize(Doubled(32, 2, rngs=nnx.Rngs(0)), Q4), jnp.ones((1, 32))
    again = pickle.loads(pickle.dumps(layer))
    assert type(again) is type(layer)
    np.testing.assert_array_equal(again(x), layer(x))


def test_packed_linen_variables_run_in_apply(variables):
    packed = sx.quantize(variables, Q4)
    assert packed["params"]["attn"]["key"]["kernel"].shape == (32, 64)
    want = apply(sx.dequantize(packed))
    close(apply(packed), want)
    close(apply_in_place(packed), want)


def test_linen_kernels_keep_no_dense_weight_for_the_backward_pass():
    net, x = linen.Dense(96, use_bias=False), jnp.ones((2, 64))
    packed = sx.quantize({"params": {"kernel": jnp.ones((64, 96))}}, Q4)

    def kept():
        return {
            leaf.shape
            for leaf in jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(lambda x: net.apply(packed, x), x)[1]))
        }

    assert (64, 96) in kept()
    with sx.nn.linen_kernels():
        assert (64, 96) not in kept()


@pytest.mark.slow
def test_linen_variables_take_adapters(variables, tmp_path):
    base = sx.quantize(variables, ALL)
    adapted = trained(base, "all-layers", modules_to_save="fc")
    want = apply(sx.nn.merge_lora(adapted))
    assert np.abs(want - apply(base)).max() > 0.01
    close(apply(adapted), want)
    close(apply_in_place(adapted), want)
    close(apply(sx.nn.without_lora(adapted)), apply(base))
    sx.save(tmp_path / "saved", adapted)
    close(apply(sx.restore(tmp_path / "saved", adapted)), want)


@pytest.mark.slow
def test_packed_linen_variables_train_in_flat_shards(variables):
    base = sx.shard(variables, sx.Flat("fsdp"), mesh=mesh_of(fsdp=3), quantize=ALL)
    adapted = sx.nn.add_lora(base, ["attn.*", "embed"], rank=2, dropout=0.1, rngs=nnx.Rngs(0))

    def loss_fn(variables, tokens, key):
        with sx.nn.linen_kernels():
            logits = LinenNet().apply(variables, tokens, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    @jax.jit
    def step(variables):
        loss, grads = sx.value_and_grad(loss_fn, wrt="*.lora_*")(variables, TOKENS, jax.random.key(0))
        return jax.tree.map(
            lambda g, x: x if g is None else x - g,
            grads,
            variables,
            is_leaf=lambda g: g is None or isinstance(g, sx.FlatArray),
        ), loss

    adapted, first = step(adapted)
    assert step(adapted)[1] < first


@pytest.mark.slow
def test_a_linen_scan_runs_packed_and_adapted_layers():
    class Step(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(32, name="fc")(linen.MultiHeadAttention(4, name="attn")(x)), None

    net = linen.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    x = _normal(None, (2, 5, 32), jnp.float32)
    adapted = trained(sx.quantize(net.init(jax.random.key(0), x, None), ALL), "all-layers")
    assert len(packed_paths(adapted)) == 5
    want = net.apply(sx.nn.merge_lora(adapted), x, None)[0]
    close(net.apply(adapted, x, None)[0], want)
    with sx.nn.linen_kernels():
        close(net.apply(adapted, x, None)[0], want)


def test_each_layer_of_a_stack_has_its_own_dropout():
    stack = jax.tree.map(
        lambda weight: np.stack([weight] * 2), nnx.Linear(32, 4, kernel_init=_normal, rngs=nnx.Rngs(0))
    )
    model = trained(stack, "*", dropout=0.5)
    masks = nnx.scan(lambda layer: layer.lora.dropout(np.ones(32, "f")), in_axes=0, out_axes=0)(model)
    assert not np.array_equal(*masks)
