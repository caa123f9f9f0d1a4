"""Drawn models, losses, optimizers, layouts and meshes take the same steps as stock Flax on one device."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import shardax as sx
from tests.meshes import mesh_of
from tests.training.odd_models import assert_close

VOCAB, TIME, STEPS = 24, 6, 3


class Tower(nnx.Module):
    """Stock layers, among them some whose rows meet and some that draw."""

    def __init__(self, width, kind):
        rngs = nnx.Rngs(0)
        self.kind = kind
        self.embed = nnx.Embed(VOCAB, width, embedding_metadata={"axes": ("vocab", "embed")}, rngs=rngs)
        self.blocks = nnx.List([self._block(width, rngs) for _ in range(2)])
        self.temperature = nnx.Param(jnp.float32(0.5))

    def _block(self, width, rngs):
        up = nnx.Linear(width, 12, use_bias=False, kernel_metadata={"axes": ("embed", "mlp")}, rngs=rngs)
        down = nnx.Linear(12, width, kernel_metadata={"axes": ("mlp", "embed")}, rngs=rngs)
        if self.kind == "convolution":
            return nnx.Sequential(
                up, nnx.Conv(12, 12, 3, rngs=rngs), jnp.tanh, nnx.LayerNorm(12, rngs=rngs), down
            )
        return nnx.Sequential(up, nnx.BatchNorm(12, rngs=rngs), jnp.tanh, nnx.Dropout(0.2, rngs=rngs), down)

    def __call__(self, tokens):
        x = self.embed(tokens)
        if self.kind == "layers":
            x = sx.apply_layers(lambda block, x: x + block(x), self.blocks, x)
        else:
            for block in self.blocks:
                x = x + block(x)
        return self.embed.attend(x) * self.temperature[...]

    def log_probs(self, tokens, targets):
        return -optax.softmax_cross_entropy_with_integer_labels(self(tokens), targets)


def decoder(width, kind):
    config = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": width, "intermediate_size": 12}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
    if kind != "llama":
        config |= {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    model = sx.models.create(config)
    if kind == "adapted experts":
        model = sx.nn.add_lora(
            model, ["*.v_proj", "*.up_proj", "lm_head"], rank=2, dropout=0.3, rngs=nnx.Rngs(0)
        )
    return jax.tree.map(
        lambda w: w * 5 + 0.05 if w.ndim > 1 else w, model
    )  # so that no adapter starts at zero


MODELS = dict.fromkeys(("statistics", "convolution", "layers"), Tower)
MODELS |= dict.fromkeys(("llama", "experts", "adapted experts"), decoder)


def scores(model, batch):
    return model.log_probs(batch["tokens"], batch["targets"])


def preference(model, batch):
    chosen, rejected = scores(model, batch).mean(axis=-1).reshape(2, -1)
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def contrast(model, batch):
    pooled = model(batch["tokens"]).mean(axis=1)
    return optax.softmax_cross_entropy_with_integer_labels(pooled @ pooled.T, jnp.arange(len(pooled))).mean()


def balanced(model, batch):
    if isinstance(model, Tower):
        return -scores(model, batch).mean() + 0.01 * optax.tree.norm(nnx.state(model, nnx.Param)) ** 2
    found, balance = model.log_probs(batch["tokens"], batch["targets"], with_balance_loss=True)
    return -found.mean() + balance


LOSSES = {
    "sum": lambda model, batch: -scores(model, batch).sum() / 50,
    "masked mean": lambda model, batch: -scores(model, batch).mean(where=batch["mask"]),
    "weighted": lambda model, batch: -(scores(model, batch) * batch["table"][batch["targets"]]).mean(),
    "preference": preference,
    "contrast": contrast,
    "with a term": balanced,
}

# Each has a floor under what it divides by, or it would blow up the rounding in a gradient that is zero.
OPTIMIZERS = {
    "masked adamw": optax.adamw(
        1e-2, eps=1e-2, weight_decay=1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    ),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=2, eps=1e-4),
    "clipped by block": optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(0.5, momentum=0.9)),
    "lamb": optax.lamb(1e-2, eps=1e-2),
}

MESHES = [
    {"fsdp": 1},
    {"fsdp": 3},
    {"fsdp": 4},
    {"data": 2, "fsdp": 2},
    {"fsdp": 2, "tp": 2},
    {"fsdp": 2, "ep": 2},
]


def drawn_layouts(draw, sizes):
    if "tp" in sizes:
        return sx.Flat("fsdp", within=sx.Axes(mlp="tp", heads="tp", vocab="tp"))
    if "ep" in sizes:
        rest = draw.choice(["fsdp", ("fsdp", "ep")])
        return sx.Flat(rest), sx.Flat("fsdp", within=sx.Axes(experts="ep"))
    units = [1 + rank % 2 for rank in range(sizes["fsdp"])]
    return draw.choice([sx.Flat("fsdp"), sx.Flat(tuple(sizes)), sx.Ragged("fsdp", units), P()])


def trained(state, loss, transform, batches):
    @jax.jit
    def step(state, batch):
        model, optimizer = state
        value, grads = transform(loss)(model, batch)
        optimizer.update(model, grads)
        return state, value

    losses = []
    for batch in batches:
        state, value = step(state, batch)
        losses.append(value)
    return {"model": state[0], "losses": jnp.stack(losses)}


def marks(seed):
    return [pytest.mark.slow] * (seed >= 1) + [pytest.mark.extended] * (seed >= 9)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=marks(seed)) for seed in range(72)])
def test_steps_match_stock_flax_on_one_device(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    kind = list(MODELS)[seed % len(MODELS)]
    loss, tx, sizes = draw.choice(list(LOSSES)), draw.choice(list(OPTIMIZERS)), draw.choice(MESHES)
    width, rows, explicit = draw.choice([8, 10]), draw.choice([6, 12]), draw.random() < 0.5
    layouts = drawn_layouts(draw, sizes)
    if isinstance(layouts, tuple):
        layouts = {"*.experts.*": layouts[1], "*": layouts[0]} if "experts" in kind else layouts[0]
    print(kind, loss, tx, sizes, width, rows, explicit, layouts)

    def make():
        model = MODELS[kind](width, kind)
        return model, nnx.Optimizer(model, OPTIMIZERS[tx], wrt=nnx.Param)

    def batch():
        tokens, targets = numbers.integers(0, VOCAB, (2, rows, TIME))
        mask = (numbers.random((rows, TIME)) < 0.7) & (np.arange(rows) >= rows // 2)[:, None]
        return {
            "tokens": tokens,
            "targets": targets,
            "mask": mask,
            "table": numbers.random(VOCAB, np.float32),
        }

    batches = [batch() for _ in range(STEPS)]
    sharded = sx.shard(make(), layouts, mesh=mesh_of(explicit, **sizes))
    found = trained(sharded, LOSSES[loss], sx.value_and_grad, batches)
    assert_close(found, trained(make(), LOSSES[loss], nnx.value_and_grad, batches), tolerance=2e-5)
