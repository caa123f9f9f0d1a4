"""Packing and adapting the weights of modules that know nothing of shardax."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import shardax as sx
from shardax.errors import ConfigError
from shardax.layouts.trees import flatten
from tests.meshes import mesh_of
from tests.nn.custom import TOKENS, Custom, normal
from tests.nn.stock import packed_paths

Q4 = sx.Int4(32)
MATRICES = {
    "embedder.input_embedding",
    "q_proj.w",
    "kv_proj.w",
    "o_proj.w",
    "stock.kernel",
    "heads",
    "mixers.0",
    "up",
    "down",
}
call = jax.jit(lambda model: model(TOKENS))


def assert_same_sums(found, want):
    """Sums of 32 float32 terms in another order differ by up to a rounding for each term."""
    np.testing.assert_allclose(found, want, rtol=0, atol=32 * np.finfo(np.float32).eps * np.abs(want).max())


def with_random_adapters(model):
    leaves, rebuild = flatten(sx.nn.add_lora(model, "[!m]*", rank=2, rngs=nnx.Rngs(0)))
    return rebuild([normal(*x.shape) if isinstance(x.variable, nnx.LoRAParam) else x.value for x in leaves])


def test_every_matrix_is_packed_along_its_inputs_and_nothing_else():
    packed = sx.quantize(nnx.eval_shape(Custom), Q4)
    assert packed_paths(packed) == MATRICES
    stored = {x.path: x.value.scales.shape for x in flatten(packed)[0] if x.path in MATRICES}
    assert stored["q_proj.w"] == stored["heads"] == stored["stock.kernel"] == (1, 32)
    assert stored["kv_proj.w"] == (2, 4, 1, 8)
    assert stored["o_proj.w"] == (1, 32)
    assert stored["embedder.input_embedding"] == (1, 12)
    assert (packed.q_proj.w.shape, packed.q_proj.w.ndim) == ((32, 4, 8), 3)


@pytest.mark.slow
def test_a_glob_picks_a_module_or_one_of_its_weights():
    like = nnx.eval_shape(Custom)
    assert packed_paths(sx.quantize(like, {"q_*": Q4, "up": Q4})) == {"q_proj.w", "up"}
    adapted = sx.nn.add_lora(like, ["q_*", "up"], rank=1, rngs=nnx.Rngs(0))
    assert list(nnx.state(adapted, nnx.LoRAParam)) == ["q_proj", "up_lora"]


@pytest.mark.slow
def test_packed_weights_are_decoded_however_the_module_reads_them(tmp_path):
    packed = sx.quantize(Custom(), Q4)
    assert_same_sums(call(packed), call(sx.dequantize(packed)))
    assert 0 < np.abs(call(packed) - call(Custom())).max() < 0.2 * np.abs(call(Custom())).max()
    np.testing.assert_array_equal(packed.q_proj.w.value, sx.dequantize(packed).q_proj.w[...])
    sx.save(tmp_path / "saved", packed)
    like = nnx.eval_shape(Custom)
    for again in (
        sx.restore(tmp_path / "saved", sx.quantize(like, Q4)),
        sx.restore(tmp_path / "saved", like, change_trainability=True),
        sx.plan(like, {x.path: np.asarray(x.value) for x in flatten(Custom())[0]}, quantize=Q4).load(),
    ):
        np.testing.assert_array_equal(call(again), call(packed))


@pytest.mark.slow
@pytest.mark.parametrize("pack", [pytest.param(False, marks=pytest.mark.extended), True])
def test_adapters_act_merge_and_come_off(pack):
    base = sx.quantize(Custom(), Q4) if pack else Custom()
    model = with_random_adapters(base)
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == 2 * len(MATRICES - {"mixers.0"})
    merged = sx.nn.merge_lora(model)
    update = model.q_proj.w_lora.a[...] @ model.q_proj.w_lora.b[...]
    assert_same_sums(merged.q_proj.w[...], base.q_proj.w[...] + update.reshape(32, 4, 8))
    assert_same_sums(call(merged), call(model))
    assert_same_sums(call(sx.nn.without_lora(model)), call(base))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model.q_proj)).w[...], model.q_proj.w[...])


@pytest.mark.slow
def test_adapters_on_packed_weights_train_in_flat_shards_and_are_saved(tmp_path):
    base = sx.shard(Custom(), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3), quantize=Q4)
    model = sx.nn.add_lora(base, "[!m]*", rank=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, sx.optimizer(optax.sgd(0.5)), wrt=nnx.LoRAParam)

    def loss_fn(model, tokens):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens).mean()

    @nnx.jit
    def step(model, optimizer):
        loss, grads = sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, TOKENS)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]
    sx.models.save_adapter(model, tmp_path / "adapter")
    again = sx.models.load_adapter(base, tmp_path / "adapter")
    np.testing.assert_array_equal(call(sx.unshard(again)), call(sx.unshard(model)))


@pytest.mark.slow
def test_what_an_adapter_on_a_custom_weight_cannot_do_is_refused():
    with pytest.raises(ConfigError, match=r"q_proj\.w is the weight of a custom module"):
        sx.nn.add_lora(Custom(), "q_proj", rank=1, dropout=0.1, rngs=nnx.Rngs(0))
    with pytest.raises(ConfigError, match=r"mixers\.0 is an item"):
        sx.nn.add_lora(Custom(), "*", rank=1, rngs=nnx.Rngs(0))
    model = sx.nn.add_lora(Custom(), "q_proj", rank=1, rngs=nnx.Rngs(0))
    with pytest.raises(ConfigError, match="has an adapter"):
        model.q_proj.w[...] = 0


def test_a_parent_may_read_a_stock_layers_packed_weight():
    embed = sx.quantize(nnx.Embed(4, 32, rngs=nnx.Rngs(0)), Q4)
    x = normal(2, 32)
    assert_same_sums(x @ embed.embedding[...].T, embed.attend(x))
    np.testing.assert_array_equal(embed.embedding * 2 + x[:1], embed(np.arange(4)) * 2 + x[:1])


def test_a_custom_linen_parameter_is_packed_and_adapted():
    class Projection(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jnp.einsum("bd,dnh->bnh", x, self.param("w", lambda _: normal(32, 2, 8)))

    x = normal(3, 32)
    packed = sx.quantize(Projection().init(jax.random.key(0), x), Q4)
    assert packed["params"]["w"].shape == (32, 16)
    adapted = sx.nn.add_lora(packed, "w", rank=1, rngs=nnx.Rngs(0))
    want = Projection().apply(sx.dequantize(packed), x)
    assert_same_sums(Projection().apply(adapted, x), want)
