"""DoRA, against its formula in NumPy and against PEFT."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import shardax as sx
from shardax.errors import ConfigError, ExportError, MissingSourceError
from tests.meshes import mesh_of
from tests.models import tiny

X = np.random.default_rng(0).normal(size=(6, 32)).astype(np.float32)


def moved(model):
    """Returns the model after its adapters have moved from their start."""
    rng = np.random.default_rng(1)
    state = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype(np.float32), state))
    return model


def dora(model, targets="*", **options):
    return sx.nn.add_lora(model, targets, rank=2, alpha=6, dora=True, rngs=nnx.Rngs(0), **options)


def parts_of(layer):
    """Returns the kernel, the sum with its correction, and the gain of each column."""
    kernel = layer.kernel.get_value()
    kernel = np.float64(sx.dequantize(kernel) if isinstance(kernel, sx.PackedArray) else kernel)
    both = kernel + 3 * np.float64(layer.lora.a[...]) @ np.float64(layer.lora.b[...])
    return kernel, both, np.float64(layer.lora.magnitude[...]) / np.linalg.norm(both, axis=-2)


def linear():
    return nnx.Sequential(nnx.Linear(32, 8, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("packed", [False, True])
def test_it_starts_as_its_base_and_then_follows_the_formula_as_does_the_merged_kernel(packed):
    base = sx.quantize(linear(), sx.Int4(32)) if packed else linear()
    model = dora(base)
    np.testing.assert_allclose(model(X), base(X), atol=1e-4)
    _, both, gains = parts_of(moved(model).layers[0])
    for own in (model, sx.nn.merge_lora(model)):
        np.testing.assert_allclose(own(X), X @ both * gains + 1, atol=1e-4)


def test_no_gradient_flows_through_the_lengths():
    model = moved(dora(linear()))
    layer = model.layers[0]
    _, both, gains = parts_of(layer)
    grads = sx.value_and_grad(lambda m, x: m(x).sum(), wrt=nnx.LoRAParam)(model, X)[1]["layers"][0]["lora"]
    np.testing.assert_allclose(grads["b"][...], 3 * np.outer(X.sum(0) @ layer.lora.a[...], gains), atol=1e-4)
    np.testing.assert_allclose(
        grads["magnitude"][...], (X @ both).sum(0) / np.linalg.norm(both, axis=0), atol=1e-4
    )


def test_dropout_reaches_all_that_the_adapter_adds():
    model = moved(dora(linear(), dropout=0.5))
    kernel, both, gains = parts_of(model.layers[0])
    added = np.asarray(model(np.eye(32, dtype=np.float32))) - kernel - 1
    kept = np.abs(added).max(axis=1) > 1e-4
    assert 0 < kept.sum() < 32
    np.testing.assert_allclose(added[kept], 2 * (both * gains - kernel)[kept], atol=1e-4)


@pytest.mark.slow
def test_experts_and_attention_compute_what_their_merged_kernels_do():
    experts = moved(dora(nnx.Dict(experts=sx.nn.Experts(3, 32, 8, rngs=nnx.Rngs(0)))))["experts"]
    _, both, gains = parts_of(experts)
    owners = [0, 0, 2, 2, 2, 2]
    expected = np.einsum("ri,rio->ro", X, both[owners]) * gains[owners]
    np.testing.assert_allclose(experts(X, jnp.array([2, 0, 4])), expected, atol=1e-4)
    attention = moved(dora(nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0))))
    np.testing.assert_allclose(attention(X), sx.nn.merge_lora(attention)(X), atol=1e-4)


def test_what_has_no_dora_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"DoRA.*embed_tokens"):
        dora(tiny.loaded("mixtral"), "embed_tokens")
    with pytest.raises(ExportError, match="linear modules only"):
        sx.models.save_adapter(dora(tiny.loaded("mixtral"), "layers.0.mlp.experts.up_proj"), tmp_path)
    sx.models.save_adapter(sx.nn.add_lora(linear(), "*", rank=2, rngs=nnx.Rngs(0)), tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    with pytest.raises(MissingSourceError, match="lora_magnitude_vector"):
        sx.models.load_adapter(linear(), tmp_path, config=config | {"use_dora": True})


def part_of_a_fused_module_and_a_plain_adapter():
    model = dora(tiny.loaded("phi3"), ["*.q_proj", "*.down_proj"])
    return moved(sx.nn.add_lora(model, "*.o_proj", rank=3, rngs=nnx.Rngs(1)))


@pytest.mark.slow
def test_an_adapter_is_saved_and_loaded(tmp_path):
    model, tokens = part_of_a_fused_module_and_a_plain_adapter(), tiny.expected("phi3")["tokens"]
    sx.models.save_adapter(model, tmp_path)
    np.testing.assert_allclose(
        sx.models.load_adapter(tiny.loaded("phi3"), tmp_path)(tokens), model(tokens), atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.extended
def test_a_packed_model_trains_in_shards_as_on_one_device():
    base = sx.quantize(tiny.loaded("llama"), {"*_proj": sx.Int4(32)})
    tokens = np.random.default_rng(0).integers(0, 101, (4, 9), np.int32)
    layout = sx.Flat("fsdp", within=sx.Axes(heads="tp", mlp="tp"))
    losses = []
    for own in (base, sx.shard(base, layout, mesh=mesh_of(fsdp=2, tp=2))):
        model = dora(own, "*_proj")
        optimizer = nnx.Optimizer(model, sx.optimizer(optax.sgd(0.3)), wrt=nnx.LoRAParam)

        @nnx.jit
        def step(model, optimizer):
            loss, grads = sx.value_and_grad(
                lambda m, t: -m.log_probs(t[:, :-1], t[:, 1:]).mean(), wrt=nnx.LoRAParam
            )(model, tokens)
            optimizer.update(model, grads)
            return loss

        losses.append([float(step(model, optimizer)) for _ in range(3)])
    assert losses[0][-1] < losses[0][0] - 0.1
    np.testing.assert_allclose(*losses, atol=1e-3)
    np.testing.assert_allclose(sx.nn.merge_lora(model)(tokens), model(tokens), atol=1e-3)


@pytest.mark.peers
@pytest.mark.extended
def test_adapters_go_to_peft_and_come_from_it(tmp_path):
    model, tokens = part_of_a_fused_module_and_a_plain_adapter(), tiny.expected("phi3")["tokens"]
    sx.models.save_adapter(model, tmp_path / "ours")
    theirs = tiny.peer_logits(tmp_path, tokens, "torch", tiny.FOLDER / "phi3", "ours")
    np.testing.assert_allclose(model(tokens), theirs, atol=1e-3)
    settings = json.dumps({"r": 2, "use_dora": True, "target_modules": ["qkv_proj", "down_proj"]})
    theirs = tiny.peer_logits(tmp_path, tokens, "new-adapter", tiny.FOLDER / "phi3", "theirs", settings)
    again = sx.models.load_adapter(tiny.loaded("phi3"), tmp_path / "theirs")
    np.testing.assert_allclose(again(tokens), theirs, atol=1e-3)
