import jax
import numpy as np
import optax
import pytest
from flax import nnx

import shardax as sx
from tests.meshes import mesh_of
from tests.models.tiny import HYBRID, NAMES, NEWER, loaded

TOKENS = np.random.default_rng(0).integers(3, 101, (6, 9), np.int32)
slow = pytest.mark.slow
extended = pytest.mark.extended


def loss_fn(model, tokens):
    logits = model(tokens[:, :-1], segment_ids=np.arange(8) // 5)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def assert_same_gradients(model, sharded, wrt):
    loss, grads = nnx.jit(nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, wrt)))(model, TOKENS)
    flat_loss, flat_grads = nnx.jit(sx.value_and_grad(loss_fn, wrt=wrt))(sharded, TOKENS)
    np.testing.assert_allclose(flat_loss, loss, rtol=1e-5)
    for (path, want), got in zip(
        jax.tree.leaves_with_path(grads), jax.tree.leaves(sx.unshard(flat_grads)), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=1e-4, err_msg=str(path))
    return grads


FAMILIES = [name for name in NAMES if not name.endswith(("_mlx", "_vl", "_tied")) and name not in NEWER]
MARKS = {"llama": (), "qwen3_next": (slow, extended)}  # the layers of Qwen3-Next are those of Qwen3.5


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, slow)) for name in FAMILIES])
def test_every_parameter_gets_the_same_gradient_under_flat_fsdp_as_on_one_device(name):
    flat = sx.shard(loaded(name), sx.Flat("fsdp"), mesh=mesh_of(name == HYBRID, fsdp=3))
    grads = assert_same_gradients(loaded(name), flat, nnx.Param)
    assert all(np.abs(grad).max() > 0 for grad in jax.tree.leaves(grads))


@slow
@pytest.mark.parametrize("explicit", [False, True])
def test_fsdp_combines_with_tensor_and_expert_parallelism(explicit):
    layout = sx.Flat("fsdp", within=sx.Axes(heads="tp", mlp="tp", experts="ep"))
    flat = sx.shard(loaded("mixtral"), layout, mesh=mesh_of(explicit, fsdp=2, tp=2, ep=2))
    assert_same_gradients(loaded("mixtral"), flat, nnx.Param)


@pytest.mark.parametrize("name", ["llama_mlx", pytest.param("qwen3_5_moe_mlx", marks=extended)])
@slow
def test_lora_on_packed_weights_trains_under_flat_fsdp(name):
    base = sx.shard(loaded(name), sx.Flat("fsdp"), mesh=mesh_of(fsdp=3))
    model = sx.nn.add_lora(base, ["*.v_proj", "*.0.*down_proj"], rank=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, sx.optimizer(optax.adam(0.02)), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = sx.value_and_grad(loss_fn, wrt=nnx.LoRAParam)(model, TOKENS)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(5)]
    assert losses[-1] < losses[0] - 0.3
    for before, after in zip(
        jax.tree.leaves(nnx.state(base)),
        jax.tree.leaves(nnx.state(model, nnx.Not(nnx.LoRAParam))),
        strict=True,
    ):
        np.testing.assert_array_equal(before, after)


@slow
def test_the_balance_loss_has_a_gradient_for_the_router():
    def balance(model):
        return model.with_balance_loss(TOKENS)[1]

    grads = nnx.jit(nnx.grad(balance, argnums=nnx.DiffState(0, nnx.PathContains("gate"))))(
        loaded("qwen3_moe")
    )
    assert np.abs(grads.layers[1].mlp.gate.kernel[...]).max() > 1e-3
