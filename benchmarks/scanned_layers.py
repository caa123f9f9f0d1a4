"""Temporary memory of a model that scans its own stacked layers: in flat shards, and under stock sharding."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx

WORLD, DEPTH, HIDDEN, WIDE, ROWS = 8, 24, 1024, 4096, 512


class LinenBlock(linen.Module):
    hidden: int
    wide: int

    @linen.compact
    def __call__(self, x, constrain):
        return constrain(x + linen.Dense(self.hidden)(linen.gelu(linen.Dense(self.wide)(x)))), None


def linen_model(hidden, wide, recompute):
    block = linen.remat(LinenBlock, static_argnums=(2,)) if recompute else LinenBlock
    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "in_axes": linen.broadcast}
    net = linen.scan(block, length=DEPTH, **options)(hidden, wide)
    params = jax.eval_shape(lambda: net.init(jax.random.key(0), jnp.zeros((1, hidden)), lambda x: x))
    return params, lambda params, x, constrain: net.apply(params, x, constrain)[0]


def nnx_model(hidden, wide, recompute):
    def make(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(
            nnx.Linear(hidden, wide, rngs=rngs), nnx.gelu, nnx.Linear(wide, hidden, rngs=rngs)
        )

    def run(layers, x, constrain):
        def block(layer, x):
            return constrain(x + layer(x))

        scanned = nnx.scan(
            nnx.remat(block) if recompute else block, in_axes=(0, nnx.Carry), out_axes=nnx.Carry
        )
        return scanned(layers, x)

    return nnx.eval_shape(lambda: jax.vmap(make)(jax.random.split(jax.random.key(0), DEPTH))), run


def temporaries(step, model, hidden, mesh):
    x = jax.ShapeDtypeStruct((ROWS, hidden), jnp.float32, sharding=NamedSharding(mesh, P("fsdp")))
    return jax.jit(step).lower(model, x).compile().memory_analysis().temp_size_in_bytes


def stock(build, recompute, mesh):
    model, run = build(HIDDEN, WIDE, recompute)
    split = NamedSharding(mesh, P(None, "fsdp"))

    def loss(model, x):
        return (
            run(model, x, lambda x: jax.lax.with_sharding_constraint(x, split.update(spec=P("fsdp")))) ** 2
        ).mean()

    def step(model, x):
        return jax.lax.with_sharding_constraint(jax.grad(loss)(model, x), split)

    return temporaries(step, sx.shard(model, split), HIDDEN, mesh)


def flat(build, recompute, mesh):
    model, run = build(HIDDEN - 1, WIDE - 1, recompute)  # which stock sharding cannot split
    step = sx.value_and_grad(lambda model, x: (run(model, x, lambda x: x) ** 2).mean())
    return temporaries(step, sx.shard(model, sx.Flat("fsdp", keep=1), mesh=mesh), HIDDEN - 1, mesh)


def main():
    jax.config.update("jax_num_cpu_devices", WORLD)
    mesh = Mesh(np.array(jax.devices()[:WORLD]), ("fsdp",))
    print(
        f"Compiled temporaries: {DEPTH} MLPs of {HIDDEN}x{WIDE}, {ROWS} rows, {WORLD} x {mesh.devices[0].platform}"
    )
    for name, build in (("linen.scan", linen_model), ("nnx.scan", nnx_model)):
        for recompute in (False, True):
            theirs = stock(build, recompute, mesh)
            ours = flat(build, recompute, mesh)
            print(
                f"  {name}{' with remat' * recompute}: stock {theirs / 1e6:.0f} MB, "
                f"flat {ours / 1e6:.0f} MB, ratio {ours / theirs:.2f}"
            )


if __name__ == "__main__":
    main()
