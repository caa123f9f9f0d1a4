import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import ConfigError
from shardax.layouts.targets import current_layout
from shardax.layouts.trees import flatten
from tests.meshes import mesh_of
from tests.nn.stock import TOKENS, Stock, packed_paths

FORMAT = sx.Affine(bits=4, group_size=32)
run = jax.jit(lambda model: sx.unshard(model)(TOKENS))


def adapted(model, targets=("up", "down", "experts")):
    """`model` with adapters that are not zero."""
    model = sx.nn.add_lora(model, targets, rank=2, alpha=6, rngs=nnx.Rngs(1))
    leaves, rebuild = flatten(model)
    values = [leaf.value for leaf in leaves]
    for index, leaf in enumerate(leaves):
        if leaf.path.endswith("lora.b"):
            flat, sharding = current_layout(leaf.value)
            b = 0.1 * np.random.default_rng(0).normal(size=leaf.shape).astype(np.float32)
            values[index] = sx.shard(b, flat or sharding, mesh=getattr(sharding, "mesh", None))
    return rebuild(values)


def test_a_new_adapter_changes_nothing_and_leaves_the_original_alone():
    model = Stock()
    with_lora = sx.nn.add_lora(model, "up", rank=2, rngs=nnx.Rngs(1))
    np.testing.assert_allclose(run(with_lora), run(model), atol=1e-6)
    assert not hasattr(model.up, "lora")
    assert {path for path, _ in nnx.to_flat_state(nnx.state(with_lora, nnx.LoRAParam))} == {
        ("up", "lora", "a"),
        ("up", "lora", "b"),
    }


def test_an_adapter_adds_its_product_scaled_by_alpha_over_rank():
    model, x = adapted(Stock(), "down"), np.ones((1, 128), np.float32)
    expected = Stock().down(x) + 3 * x @ model.down.lora.a[...] @ model.down.lora.b[...]
    np.testing.assert_allclose(model.down(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "packed"),
    [
        (sx.Flat("fsdp"), True),
        pytest.param(sx.Axes(mlp="tp", experts="tp"), True, marks=pytest.mark.slow),
        pytest.param(sx.Flat("fsdp", within=sx.Axes(mlp="tp")), False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_adapters_and_merged_kernels_follow_the_layout_of_the_base(layout, packed):
    base = sx.quantize(Stock(), FORMAT) if packed else Stock()
    expected = run(adapted(base))
    model = adapted(sx.shard(base, layout, mesh=mesh_of(fsdp=3, tp=2)))
    merged = sx.nn.merge_lora(model)
    np.testing.assert_allclose(run(model), expected, atol=1e-4)
    np.testing.assert_allclose(run(merged), expected, atol=1e-4)
    for variable in (model.down.lora.a, merged.down.kernel):
        value = flatten(variable)[0][0].value
        assert isinstance(value, sx.FlatArray) == isinstance(layout, sx.Flat)
        assert not jax.tree.leaves(variable)[0].is_fully_replicated
    assert not nnx.state(merged, nnx.LoRAParam)
    assert packed_paths(merged) == ({"embed.embedding", "twin.kernel"} if packed else set())


def test_an_adapter_runs_on_an_explicit_mesh():
    layer = nnx.Linear(64, 8, use_bias=False, rngs=nnx.Rngs(0))
    x = np.ones((2, 64), np.float32)
    split = sx.shard(sx.quantize({"only": layer}, FORMAT), P("tp"), mesh=mesh_of(explicit=True, tp=2))
    expected = adapted(sx.quantize({"only": layer}, FORMAT), "only")["only"](x)
    np.testing.assert_allclose(adapted(split, "only")["only"](x), expected, atol=1e-5)
    np.testing.assert_allclose(sx.nn.merge_lora(adapted(split, "only"))["only"](x), expected, atol=1e-5)


def test_the_backward_pass_keeps_no_dense_weight():
    model = adapted(sx.quantize({"only": nnx.Linear(256, 192, rngs=nnx.Rngs(0))}, FORMAT), "only")["only"]
    x = jnp.ones((3, 256))
    _, backward = jax.vjp(model, x)
    assert max(np.size(kept) for kept in jax.tree.leaves(backward)) <= 256 * 192 // 8
    dense = sx.nn.merge_lora(model).kernel[...]
    np.testing.assert_allclose(backward(jnp.ones((3, 192)))[0], np.ones((3, 192)) @ dense.T, atol=1e-4)


def test_an_abstract_model_gets_abstract_adapters():
    model = sx.nn.add_lora(nnx.eval_shape(Stock), "up", rank=2, rngs=nnx.Rngs(0))
    assert model.up.lora.a.get_raw_value() == jax.ShapeDtypeStruct((64, 2), jnp.float32)
    with pytest.raises(ConfigError, match="only shapes"):
        sx.nn.merge_lora(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": ["up", "norm"], "rank": 2}, "'norm' matches no linear"),
        ({"targets": [], "rank": 2}, "one or more globs"),
        ({"targets": None, "rank": 2}, "one or more globs"),
        ({"targets": "up", "rank": 2, "dtype": "int8"}, "dtype"),
        ({"targets": "up", "rank": 2, "rngs": 0}, r"nnx\.Rngs\(0\)"),
        ({"targets": "up", "rank": 0}, "rank"),
        ({"targets": "up", "rank": 2, "alpha": -1}, "alpha"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        sx.nn.add_lora(Stock(), **{"rngs": nnx.Rngs(0)} | arguments)


def test_a_bare_layer_name_is_answered_with_its_glob():
    with pytest.raises(ConfigError, match=r"use '\*\.up'"):
        adapted({"block": Stock()}, ["up"])


def test_a_layer_that_applies_an_adapter_of_its_own_applies_it_once():
    layer = nnx.LoRALinear(64, 2, lora_rank=1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    layer.lora.lora_a[...], layer.lora.lora_b[...] = jnp.ones((64, 1)), jnp.ones((1, 2))
    packed = sx.quantize(layer, FORMAT)
    np.testing.assert_allclose(packed(jnp.ones((1, 64))), [[128, 128]], rtol=1e-6)
    with pytest.raises(ConfigError, match="no adapter"):
        sx.nn.merge_lora(packed)


def test_a_second_adapter_and_a_merge_of_none_are_refused():
    with pytest.raises(ConfigError, match="up has an adapter already"):
        adapted(adapted(Stock()), "up")
    with pytest.raises(ConfigError, match="no adapter"):
        sx.nn.merge_lora(Stock())


def adapted_sequence(alpha=None):
    layers = nnx.Sequential(nnx.Linear(7, 5, rngs=nnx.Rngs(0)))
    model = sx.nn.add_lora(layers, "*", rank=2, alpha=alpha, rngs=nnx.Rngs(0))
    model.layers[0].lora.b[...] += 0.25
    return model


@pytest.mark.parametrize("part", [lambda model: model, lambda model: nnx.state(model, nnx.LoRAParam)])
def test_a_saved_adapter_comes_back_only_under_its_own_alpha(tmp_path, part):
    sx.save(tmp_path / "tuned", part(adapted_sequence(16)))
    with pytest.raises(sx.errors.MismatchError, match="lora.b.*alpha=2,.*alpha=16"):
        sx.restore(tmp_path / "tuned", part(adapted_sequence()))
    rescaled = adapted_sequence()
    rescaled.layers[0].lora.scale = 8
    sx.restore(tmp_path / "tuned", part(rescaled))


def test_the_model_without_its_adapters_shares_weights_and_survives_donation():
    x, base = np.ones((4, 7), np.float32), nnx.Linear(7, 5, rngs=nnx.Rngs(0))
    model = sx.shard(adapted_sequence(), sx.Flat("fsdp"), mesh=mesh_of(fsdp=2))
    outside = sx.nn.without_lora(model)
    assert outside.layers[0].kernel is model.layers[0].kernel and hasattr(model.layers[0], "lora")

    def loss(model, x):
        reference = sx.nn.without_lora(model)(x)
        return ((model(x) - reference) ** 2).mean(), reference

    @nnx.jit(donate_argnums=0)
    def step(model, x):
        return sx.value_and_grad(loss, has_aux=True, wrt=nnx.LoRAParam)(model, x)[0]

    for _ in range(2):
        distance, reference = step(model, x)
    assert distance > 0
    np.testing.assert_allclose(reference, base(x), atol=1e-6)
    np.testing.assert_allclose(sx.unshard(outside)(x), base(x), atol=1e-6)
    with pytest.raises(sx.errors.ConfigError, match="no adapter"):
        sx.nn.without_lora(outside)
