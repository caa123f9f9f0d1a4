"""A training step in flat shards beside plain `NamedSharding` FSDP, and the bytes per device of both."""

import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx

WORLD, DEPTH, HIDDEN, WIDE = 4, 4, 576, 1536
ROUNDS = 9
TX = optax.adamw(1e-3)


def block(weights, x):
    normed = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights["gain"]
    return x + (jax.nn.silu(normed @ weights["gate"]) * (normed @ weights["up"])) @ weights["down"]


def loss(layers, x, constrain=lambda x: x):
    for weights in layers:
        x = constrain(block(weights, x))
    return (x**2).mean()


def stepper(gradients, params, x):
    """A function that takes one more step and returns its loss."""

    @jax.jit(donate_argnums=0)
    def step(state, x):
        params, moments = state
        value, grads = gradients(params, x)
        updates, moments = TX.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), value

    state = (params, TX.init(params))

    def advance():
        nonlocal state
        state, value = jax.block_until_ready(step(state, x))
        return float(value)

    return advance


def step_times(mesh, rows):
    random = np.random.default_rng(0)
    shapes = {"gain": (HIDDEN,), "gate": (HIDDEN, WIDE), "up": (HIDDEN, WIDE), "down": (WIDE, HIDDEN)}
    layers = [
        {name: random.normal(0, 0.02, shape).astype(np.float32) for name, shape in shapes.items()}
        for _ in range(DEPTH)
    ]
    split = NamedSharding(mesh, P("fsdp"))
    x = jax.device_put(random.normal(size=(rows, HIDDEN)).astype(np.float32), split)

    def plain(params, x):
        value, grads = jax.value_and_grad(loss)(
            params, x, lambda x: jax.lax.with_sharding_constraint(x, split)
        )
        return value, jax.lax.with_sharding_constraint(grads, split)

    steps = {
        "plain": stepper(plain, sx.shard(layers, split), x),
        "flat": stepper(sx.value_and_grad(loss), sx.shard(layers, sx.Flat("fsdp"), mesh=mesh), x),
    }
    for _ in range(3):
        np.testing.assert_allclose(steps["flat"](), steps["plain"](), rtol=1e-4)
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, advance in steps.items():
            start = time.perf_counter()
            advance()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def decoder_shapes(vocab, hidden, layers, key_value, wide, experts=()):
    attention = [(hidden, hidden), (hidden, key_value), (hidden, key_value), (hidden, hidden)]
    mlp = [(*experts, hidden, wide), (*experts, hidden, wide), (*experts, wide, hidden)]
    router = [(hidden, *experts)] if experts else []
    return [(vocab, hidden), (hidden,), *([(hidden,), (hidden,), *attention, *mlp, *router] * layers)]


def bytes_per_device(shapes, world):
    """Of float32 parameters. A plain spec replicates what it cannot split evenly."""
    abstract = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    flat = sx.shard(abstract, sx.Flat("fsdp"), mesh=AbstractMesh((world,), ("fsdp",)))

    def plain(axes):
        return sum(
            4 * math.prod(shape) // (world if any(size % world == 0 for size in shape[axes]) else 1)
            for shape in shapes
        )

    return plain(slice(1)), plain(slice(None)), sum(4 * array.placement.shard_length for array in flat)


def main():
    jax.config.update("jax_num_cpu_devices", WORLD)
    mesh = Mesh(np.array(jax.devices()[:WORLD]), ("fsdp",))
    print(f"AdamW step, {DEPTH} gated MLPs of {HIDDEN}x{WIDE}, {mesh.size} x {jax.devices()[0].device_kind}")
    for rows in (256, 2048):
        times = step_times(mesh, rows)
        print(
            f"  {rows:4} rows: NamedSharding {1e3 * times['plain']:.0f} ms, "
            f"flat {1e3 * times['flat']:.0f} ms, "
            f"ratio {times['flat'] / times['plain']:.2f}"
        )
    granite, smol = (
        decoder_shapes(49155, 1024, 24, 512, 512, (32,)),
        decoder_shapes(49152, 576, 30, 192, 1536),
    )
    print("Float32 parameters, MB per device")
    for name, shapes, world in (
        ("Granite 1B", granite, 8),
        ("Granite 1B", granite, 6),
        ("SmolLM2 135M", smol, 5),
    ):
        first, best, flat = (nbytes / 1e6 for nbytes in bytes_per_device(shapes, world))
        print(
            f"  {name} on {world}: NamedSharding {first:.0f} (first axis), "
            f"{best:.0f} (any axis), flat {flat:.0f}"
        )


if __name__ == "__main__":
    main()
