"""Optimizer state and frozen weights in host memory. On a CPU that is a label, which JAX checks all the same."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.errors import LayoutError
from tests.meshes import mesh_of
from tests.models.tiny import loaded
from tests.training.odd_models import assert_close, values

FLAT, HOST = sx.Flat("fsdp"), sx.InMemory("host")
ON_HOST, ON_DEVICE = {"pinned_host"}, {"device"}


def memories(tree):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree) if leaf.ndim}


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("layout", [FLAT, P(None, "fsdp")], ids=str)
def test_moving_saving_and_restoring_keep_host_memory(tmp_path, layout, packed):
    plain = {"kernel": sx.quantize(values(64, 4), sx.Affine()) if packed else values(64, 4)}
    tree, other = sx.shard(plain, sx.InMemory("host", layout), mesh=mesh_of(fsdp=4)), mesh_of(fsdp=2)
    sx.save(tmp_path / "tree", tree)
    args = sx.restore_args(tree, mesh=other)
    for found in (
        tree,
        sx.shard(tree, None, mesh=other),
        sx.shard(tree, sx.Ragged("fsdp", (1, 2)), mesh=other),
        sx.restore(tmp_path / "tree", tree),
        sx.restore(tmp_path / "tree", tree, mesh=other, layouts=FLAT),
        sx.restore(tmp_path / "tree", plain, mesh=other, layouts=sx.InMemory("host", layout)),
        sx.attach(ocp.PyTreeCheckpointer().restore(tmp_path / "tree", restore_args=args), args),
        sx.plan(plain, tmp_path / "tree", mesh=other, layouts=sx.InMemory("host", layout)).load(),
    ):
        back = sx.shard(found, sx.InMemory("device", P()))
        assert (memories(found), memories(back)) == (ON_HOST, ON_DEVICE)
        for got, wanted in zip(jax.tree.leaves(back), jax.tree.leaves(plain), strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_host_memory_is_a_layout_wherever_one_is_taken(tmp_path):
    mesh, layout = mesh_of(fsdp=3), sx.InMemory("host", FLAT)
    shape = jax.ShapeDtypeStruct((5, 7), jnp.float32)
    assert memories(sx.init(lambda: jnp.ones((5, 7)), layout, mesh=mesh)) == ON_HOST
    assert memories(sx.shard(shape, layout, mesh=AbstractMesh((3,), ("fsdp",)))) == ON_HOST
    assert memories(sx.shard(jnp.ones(3), HOST)) == ON_HOST
    (tmp_path / "a.toml").write_text('[mesh]\nfsdp = 3\n[layouts."*"]\nflat = "fsdp"\nmemory = "host"')
    assert sx.read_config(tmp_path / "a.toml", 3)["layouts"] == {"*": layout}
    with pytest.raises(LayoutError, match="'host' or 'device'"):
        sx.InMemory(FLAT)


@pytest.mark.parametrize("layout", [FLAT, P()], ids=str)
@pytest.mark.slow
def test_offloaded_moments_train_as_any_and_stay_on_the_host(layout):
    def trained(layouts):
        model = nnx.Linear(7, 5, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, sx.optimizer(optax.adamw(0.1), model), wrt=nnx.Param)
        state = sx.shard({"model": model, "optimizer": optimizer}, layouts, mesh=mesh_of(fsdp=3))

        @jax.jit
        def step(state):
            grads = sx.value_and_grad(lambda model, x: (model(x) ** 2).mean())(state["model"], values(6, 7))[
                1
            ]
            state["optimizer"].update(state["model"], grads)
            return state

        return step(step(state))

    found = trained({"optimizer.*": HOST, "*": layout})
    assert (memories(found["model"]), memories(found["optimizer"])) == (ON_DEVICE, ON_HOST)
    assert_close(nnx.state(found["model"]), nnx.state(sx.unshard(trained(layout)["model"])))


@pytest.mark.slow
def test_adapters_train_on_frozen_weights_in_host_memory():
    model = sx.nn.add_lora(sx.quantize(loaded("llama"), sx.Affine(4, 32)), "*_proj", rank=2, rngs=nnx.Rngs(0))
    tokens = np.arange(24).reshape(4, 6)
    gradients = sx.value_and_grad(lambda model, x: model.log_probs(x, x).mean(), wrt=nnx.LoRAParam)
    offloaded = sx.shard(model, {"*.lora.*": FLAT, "*": sx.InMemory("host", FLAT)}, mesh=mesh_of(fsdp=2))
    assert memories(offloaded.layers[0].mlp.up_proj.kernel) == ON_HOST
    assert_close(jax.jit(gradients)(offloaded, tokens), jax.jit(gradients)(model, tokens))
