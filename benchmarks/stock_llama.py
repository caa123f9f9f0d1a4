"""A Llama training step as it is commonly written in JAX: stacked layers under `lax.scan`, sharded by `NamedSharding`.

Only attention is shardax's, as JAX's own call to cuDNN cannot be compiled for an absent GPU. It makes the same call.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardax as sx
from shardax.sizing.model_flops import flops_per_token

TX = optax.adamw(1e-4)
_POLICIES = jax.checkpoint_policies
POLICIES = {
    "full": _POLICIES.nothing_saveable,
    "selective": _POLICIES.save_from_both_policies(
        _POLICIES.dots_with_no_batch_dims_saveable, _POLICIES.save_only_these_names("shardax_attention")
    ),
}


def weight_shapes(config):
    hidden = config["hidden_size"]
    wide = config["intermediate_size"]
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = {"q": (hidden, hidden), "k": (hidden, keys), "v": (hidden, keys), "o": (hidden, hidden)}
    layer |= {"gate": (hidden, wide), "up": (hidden, wide), "down": (wide, hidden)}
    layer |= {"first_norm": (hidden,), "second_norm": (hidden,)}
    outer = {
        "embedding": (config["vocab_size"], hidden),
        "head": (hidden, config["vocab_size"]),
        "norm": (hidden,),
    }
    stacked = {name: (config["num_hidden_layers"], *shape) for name, shape in layer.items()}
    return outer, stacked


def normed(x, gain):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def rotated(x):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 500_000.0 ** (-jnp.arange(half) / half)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def by_rows(x):
    return lax.with_sharding_constraint(x, P("fsdp"))


def loss_of(weights, batch, head_dim, policy):
    outer, stacked = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights)

    @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
    def layer(x, own):
        inputs = normed(x, own["first_norm"])
        query, key, value = (
            by_rows(inputs @ own[name]).reshape(*x.shape[:2], -1, head_dim) for name in "qkv"
        )
        mixed = sx.attention(rotated(query), rotated(key), value)
        x = by_rows(x + mixed.reshape(x.shape) @ own["o"])
        inputs = normed(x, own["second_norm"])
        inner = jax.nn.silu(by_rows(inputs @ own["gate"])) * by_rows(inputs @ own["up"])
        return by_rows(x + inner @ own["down"]), None

    x, _ = lax.scan(layer, by_rows(outer["embedding"][batch["tokens"]]), stacked)
    logits = by_rows(normed(x, outer["norm"]) @ outer["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


def fit(config, gpus, *, rows, tokens, recompute):
    """Returns the report of its step, with the options that overlap collectives."""
    mesh = sx.sizing.absent_mesh(gpus)
    head_dim = config["hidden_size"] // config["num_attention_heads"]

    def sharded(shape, *spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    outer, stacked = weight_shapes(config)
    weights = (
        {name: sharded(shape, "fsdp") for name, shape in outer.items()},
        {name: sharded(shape, None, "fsdp") for name, shape in stacked.items()},
    )
    adam, *others = jax.eval_shape(TX.init, weights)
    moments = (adam._replace(mu=weights, nu=weights), *others)
    batch = dict.fromkeys(["tokens", "targets"], sharded((rows * mesh.size, tokens), "fsdp", dtype=jnp.int32))

    @jax.jit(donate_argnums=(0, 1))
    def step(weights, moments, batch):
        loss, grads = jax.value_and_grad(loss_of)(weights, batch, head_dim, POLICIES[recompute])
        updates, moments = TX.update(grads, moments, weights)
        return optax.apply_updates(weights, updates), moments, loss

    return sx.sizing.fit_step(
        step,
        weights,
        moments,
        batch,
        gpus=gpus,
        compiler_options=sx.sizing.overlap_options(),
        tokens=batch["tokens"].size,
        flops_per_token=flops_per_token(sx.models.abstract(config), tokens),
    )
