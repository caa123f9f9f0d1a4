"""Stacks under a model's own scan give the same gradients, and are gathered a layer at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import shardax as sx
from tests.meshes import mesh_of
from tests.training.test_whole_batch import assert_close

WIDTH, DEPTH = 37, 5
X = np.random.default_rng(0).normal(size=(6, WIDTH)).astype(np.float32)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        init = linen.with_logical_partitioning(linen.initializers.lecun_normal(), ("embed", "mlp"))
        x += jnp.tanh(linen.Dense(WIDTH, kernel_init=init)(x))
        return x, x.sum(axis=-1)


def linen_case(remat=False, axis=0, dtype=jnp.float32):
    scanned = linen.scan(
        linen.remat(LinenBlock) if remat else LinenBlock,
        variable_axes={"params": axis},
        split_rngs={"params": True},
        length=DEPTH,
        metadata_params={linen.PARTITION_NAME: "layers"},
    )()

    def loss(params, x):
        x, sums = scanned.apply(jax.tree.map(lambda param: param.astype(dtype), params), x, None)
        return (x**2).mean() + sums.mean()

    return scanned.init(jax.random.key(0), X, None), loss, axis + 1


def nnx_case(remat=False):
    layers = jax.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
    block = lambda layer, x: x + jnp.tanh(layer(x))  # noqa: E731
    run = nnx.scan(nnx.remat(block) if remat else block, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)

    def loss(layers, x):
        return (run(layers, x) * run(layers, -x)).mean()  # the second scan takes what the first handed back

    return layers(jax.random.split(jax.random.key(0), DEPTH)), loss, 1


def jax_case():
    @jax.checkpoint
    @jax.jit
    def run(params, x):
        def block(carry, sliced):
            (x, count), (kernel, frozen, key) = carry, sliced
            return (x + jnp.tanh(x @ kernel @ frozen) * jax.random.uniform(key), count + 1), count

        keys = jax.random.split(jax.random.key(1), DEPTH)
        sliced = params["kernel"], jax.lax.stop_gradient(params["frozen"]), keys
        return jax.lax.scan(block, (x, 0), sliced, reverse=True, unroll=2)[0][0]

    values = np.random.default_rng(1).normal(size=(2, DEPTH, WIDTH, WIDTH)).astype(np.float32) / WIDTH
    return {"kernel": values[0], "frozen": values[1]}, lambda params, x: (run(params, x) ** 2).mean(), 1


CASES = {
    "linen": linen_case,
    "linen, recomputed and cast": functools.partial(linen_case, True, dtype=jnp.float16),
    "linen, layers on the second axis": functools.partial(linen_case, axis=1),
    "nnx": nnx_case,
    "nnx, recomputed": functools.partial(nnx_case, True),
    "jax": jax_case,
}
QUICK = {("linen", True), ("nnx, recomputed", False)}


@pytest.mark.parametrize(
    "case, whole_batch",
    [
        pytest.param(case, whole, marks=() if (case, whole) in QUICK else pytest.mark.slow)
        for case in CASES
        for whole in (False, True)
    ],
)
def test_a_stack_is_never_whole(case, whole_batch):
    model, loss, keep = CASES[case]()
    flat = sx.shard(model, sx.Flat("fsdp", keep=keep), mesh=mesh_of(fsdp=3))
    compiled = jax.jit(sx.value_and_grad(loss, whole_batch=whole_batch)).lower(flat, X).compile()
    text = compiled.as_text()
    assert f"[{WIDTH},{WIDTH}]" in text and "all-gather" in text
    assert f"[{DEPTH},{WIDTH},{WIDTH}]" not in text and f"[{WIDTH},{DEPTH},{WIDTH}]" not in text

    value, grads = compiled(flat, X)
    stock = nnx.value_and_grad if isinstance(model, nnx.Module) else jax.value_and_grad
    expected, expected_grads = jax.jit(stock(loss))(model, X)
    assert_close(value, expected)
    if "cast" not in case:
        assert_close(grads, expected_grads)
        return
    for ours, theirs in zip(*map(jax.tree.leaves, (sx.unshard(grads), expected_grads)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2**-10 * np.abs(theirs).max() * 2)  # float16 cotangents


def test_another_use_of_a_stack_gathers_it():
    def loss(stack, x):
        x, _ = jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, stack)
        return (x @ stack[1]).mean() + (stack**2).sum()

    stack = jax_case()[0]["kernel"]
    flat = sx.shard(stack, sx.Flat("fsdp", keep=1), mesh=mesh_of(fsdp=2))
    assert_close(jax.jit(sx.value_and_grad(loss))(flat, X), jax.value_and_grad(loss)(stack, X))
    assert_close(jax.jit(sx.evaluate(loss))(flat, X), loss(stack, X))
