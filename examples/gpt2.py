"""GPT-2 in stock NNX layers, loaded from its published checkpoint by one table of rules."""

import jax
import jax.numpy as jnp
from flax import nnx

import shardax as sx


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.ln_1 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.ln_1(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, vocab: int, context: int, width: int, heads: int, depth: int, rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(vocab, width, rngs=rngs)
        self.wpe = nnx.Embed(context, width, rngs=rngs)
        self.h = nnx.List([Block(width, heads, rngs) for _ in range(depth)])
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[-1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def plan(source: str = "openai-community/gpt2", **options: object) -> sx.Plan:
    """Returns the plan for any size of GPT-2. `options` are those of `sx.plan`, such as `mesh` and `layouts`."""
    checkpoint = sx.open(source)
    config = checkpoint.config
    width = config["n_embd"]
    heads = config["n_head"]

    # GPT-2 stores its kernels as [in, out], as Flax does, so none of them needs `.T`.
    # The norms' biases have the same path here as there, and need no rule.
    rules = {
        "*.embedding": "*.weight",
        "*.scale": "*.weight",
        "h.{i}.attn.out.kernel": sx.key("h.{i}.attn.c_proj.weight").reshape(heads, -1, width),
        "h.{i}.attn.out.bias": "h.{i}.attn.c_proj.bias",
        "h.{i}.up.kernel": "h.{i}.mlp.c_fc.weight",
        "h.{i}.up.bias": "h.{i}.mlp.c_fc.bias",
        "h.{i}.down.kernel": "h.{i}.mlp.c_proj.weight",
        "h.{i}.down.bias": "h.{i}.mlp.c_proj.bias",
    }
    # The query, the key and the value are stored side by side in one tensor.
    kernels = sx.key("h.{i}.attn.c_attn.weight")
    biases = sx.key("h.{i}.attn.c_attn.bias")
    for piece, name in enumerate(("query", "key", "value")):
        rules[f"h.{{i}}.attn.{name}.kernel"] = kernels.split(3, piece, axis=1).reshape(width, heads, -1)
        rules[f"h.{{i}}.attn.{name}.bias"] = biases.split(3, piece).reshape(heads, -1)

    def make() -> GPT2:
        return GPT2(config["vocab_size"], config["n_positions"], width, heads, config["n_layer"], nnx.Rngs(0))

    return sx.plan(make, checkpoint, rules, ignore="h.*.attn.bias", **options)  # the stored causal masks


if __name__ == "__main__":
    gpt2_plan = plan()
    print(gpt2_plan)
    model = gpt2_plan.load()
    logits = model(jnp.array([[15496, 11, 616, 1438]]))
    print("The token after 'Hello, my name':", logits[0, -1].argmax())
