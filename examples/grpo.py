"""GRPO: a policy trains in flat shards while a 4-bit copy of it samples on a mesh of its own.

    python examples/grpo.py

The reward is the share of digits in an answer: a toy that a few steps improve. Put your own in `reward`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tokenizers import Tokenizer

import shardax as sx

PROMPTS = ["The answer is", "It was built in", "The total came to", "Her ticket said"]
IGNORED = -100
LARGEST_RATIO = 2.0
TEMPERATURE = 0.9  # of the sampler, and so of the policy's probabilities


def reward(answer: str) -> float:
    return sum(map(str.isdigit, answer)) / max(len(answer), 1)


def batch_of(prompts: list[list[int]], out: sx.models.Samples, rewards: np.ndarray) -> dict[str, np.ndarray]:
    """Prompts are padded on the left, so that all answers start in one column."""
    group, width = rewards.shape[1], max(map(len, prompts))
    padded = np.repeat([[-1] * (width - len(prompt)) + prompt for prompt in prompts], group, axis=0)
    before = ((0, 0), (width - 1, 0))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    return {
        "tokens": np.concatenate([padded, out.tokens[:, :-1]], axis=1),
        "targets": np.pad(np.where(out.mask, out.tokens, IGNORED), before, constant_values=IGNORED),
        "drawn": np.pad(out.sampling_log_probs, before),
        "advantages": advantages.reshape(-1, 1).astype(np.float32),
    }


def loss_fn(policy: sx.models.Decoder, batch: dict[str, jax.Array]) -> sx.Mean:
    tokens = batch["tokens"]
    log_probs = policy.log_probs(
        tokens, batch["targets"], attention_mask=tokens >= 0, temperature=TEMPERATURE
    )
    # The 4-bit sampler is not quite the policy, so each token is weighed by how much likelier the policy finds it.
    weights = jax.lax.stop_gradient(jnp.minimum(jnp.exp(log_probs - batch["drawn"]), LARGEST_RATIO))
    return sx.Mean(-(weights * batch["advantages"] * log_probs).sum(), (batch["targets"] != IGNORED).sum())


@nnx.jit(donate_argnums=0)
def train_step(state: dict, batch: dict[str, np.ndarray]) -> None:
    state["optimizer"].update(state["policy"], sx.value_and_grad(loss_fn)(state["policy"], batch)[1])


def main(options: argparse.Namespace) -> None:
    count = jax.device_count()
    training, flat = jax.make_mesh((count,), ("fsdp",)), sx.Flat("fsdp")
    sampling = jax.make_mesh((count // options.tp, options.tp), ("data", "tp"))
    checkpoint = sx.open(options.model)
    tokenizer = Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()
    prompts = [list(tokenizer.encode(prompt, padding=None, truncation=None).ids) for prompt in PROMPTS]
    policy = sx.load_pretrained(checkpoint, training, flat, jnp.float32)
    optimizer = nnx.Optimizer(policy, optax.adam(options.learning_rate), wrt=nnx.Param)
    state = sx.shard({"policy": policy, "optimizer": optimizer}, flat, mesh=training)

    for step in range(options.steps):
        sampler = sx.shard(
            state["policy"],
            sx.Axes(heads="tp", mlp="tp"),
            mesh=sampling,
            dtype=jnp.bfloat16,
            quantize=sx.Affine(bits=4, group_size=32),
        )
        out = sx.models.sample(
            sampler,
            prompts,
            options.tokens,
            samples=options.group,
            temperature=TEMPERATURE,
            key=jax.random.key(step),
        )
        answers = [
            tokenizer.decode(row[:length].tolist())
            for row, length in zip(out.tokens, out.lengths, strict=True)
        ]
        rewards = np.reshape([reward(answer) for answer in answers], (len(prompts), options.group))
        print(f"step {step + 1}: reward {rewards.mean():.3f}, as for {answers[0]!r}", flush=True)
        train_step(state, batch_of(prompts, out, rewards))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--group", type=int, default=8, help="samples for each prompt")
parser.add_argument("--tokens", type=int, default=8, help="in an answer, at most")
parser.add_argument("--tp", type=int, default=1, help="devices that share one copy of the sampler")
parser.add_argument("--learning-rate", type=float, default=3e-5)

if __name__ == "__main__":
    main(parser.parse_args())
