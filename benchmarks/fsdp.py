"""A training step in flat shards beside plain `NamedSharding` FSDP, and the bytes per device of both."""

import functools
import itertools
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.sizing.hlo import parse_module
from shardax.sizing.traffic import traffic_of

WORLD, DEPTH, HIDDEN, WIDE, VOCAB = 4, 4, 576, 1536, 4096
ROUNDS = 9
LLAMA = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": WIDE}
LLAMA |= {"num_hidden_layers": DEPTH, "num_attention_heads": 9, "num_key_value_heads": 3}


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.gate = nnx.Linear(HIDDEN, WIDE, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(HIDDEN, WIDE, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(WIDE, HIDDEN, use_bias=False, rngs=rngs)

    def __call__(self, x):
        normed = self.norm(x)
        return x + self.down(jax.nn.silu(self.gate(normed)) * self.up(normed))


def own_layers(tokens):
    """Returns a model of stock layers, a batch of so many tokens, and a loss that takes a constraint."""

    def loss(blocks, x, constrain):
        for block in blocks:
            x = constrain(block(x))
        return (x**2).mean()

    rngs = nnx.Rngs(0)
    x = np.random.default_rng(0).normal(size=(tokens, HIDDEN)).astype(np.float32)
    return nnx.List([Block(rngs) for _ in range(DEPTH)]), x, loss


def decoder(tokens):
    """Returns the same for the built-in decoder."""

    def loss(model, ids, constrain):
        return -sx.log_probs(model.lm_head, constrain(model.hidden_states(ids)), ids).mean()

    return (
        sx.models.create(LLAMA),
        np.random.default_rng(0).integers(VOCAB, size=(2 * WORLD, tokens // 2 // WORLD)),
        loss,
    )


def stepper(gradients, model, batch):
    """Returns a function that takes one more step and gives its loss, and the step's bytes in each collective."""

    def step(model, optimizer, batch):
        value, grads = gradients(model, batch)
        optimizer.update(model, grads)
        return model, optimizer, value

    state = sx.shard(
        (model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)), None, mesh=batch.sharding.mesh
    )
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*state, batch).compile()

    def advance():
        nonlocal state
        *state, value = jax.block_until_ready(compiled(*state, batch))
        return float(value)

    return advance, traffic_of(parse_module(compiled.as_text()), WORLD).sent


def compare(build, mesh, tokens):
    split = NamedSharding(mesh, P("fsdp"))
    model, batch, loss = build(tokens)
    batch = jax.device_put(batch, split)

    def constrain(tree):
        return jax.lax.with_sharding_constraint(tree, split)

    def stock(model, batch):
        value, grads = jax.value_and_grad(loss)(model, batch, constrain)
        return value, constrain(nnx.state(grads))

    flat = sx.value_and_grad(functools.partial(loss, constrain=lambda x: x))
    steps = {
        "NamedSharding": stepper(stock, sx.shard(model, split), batch),
        "flat": stepper(flat, sx.shard(model, sx.Flat("fsdp"), mesh=mesh), batch),
    }
    for _ in range(3):
        np.testing.assert_allclose(steps["flat"][0](), steps["NamedSharding"][0](), rtol=1e-4)
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, (advance, _) in steps.items():
            start = time.perf_counter()
            advance()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"  {build.__name__}, {tokens} tokens: ratio {medians['flat'] / medians['NamedSharding']:.2f}")
    for name, (_, sent) in steps.items():
        traffic = ", ".join(f"{kind} {nbytes / 1e6:.1f} MB" for kind, nbytes in sorted(sent.items()))
        print(f"    {name}: {1e3 * medians[name]:.0f} ms; {traffic}")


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

    return (
        plain(slice(1)),
        plain(slice(None)),
        sum(4 * math.prod(a.sharding.shard_shape(a.shape)) for a in jax.tree.leaves(flat)),
    )


def main():
    jax.config.update("jax_num_cpu_devices", WORLD)
    mesh = Mesh(np.array(jax.devices()[:WORLD]), ("fsdp",))
    print(f"AdamW step, {DEPTH} layers of {HIDDEN}x{WIDE}, {mesh.size} x {jax.devices()[0].device_kind}")
    for build, tokens in itertools.product((own_layers, decoder), (256, 2048)):
        compare(build, mesh, tokens)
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
