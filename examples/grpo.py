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
PADDING = -1
IGNORED = -100  # a target that is not trained on
LARGEST_RATIO = 2.0  # importance weights are clipped to this
TEMPERATURE = 0.9  # of the sampler, and so of the policy's probabilities


def reward(answer: str) -> float:
    return sum(map(str.isdigit, answer)) / max(len(answer), 1)


def batch_of(
    prompts: list[list[int]], samples: sx.models.Samples, rewards: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns a training row for each sample. `rewards` is `[prompts, samples of each]`."""
    # Prompts are padded on the left, so that all answers start in one column.
    width = max(len(prompt) for prompt in prompts)
    padded = [[PADDING] * (width - len(prompt)) + prompt for prompt in prompts]
    prompt_rows = np.repeat(padded, rewards.shape[1], axis=0)
    # The last token of a prompt predicts the first of its answer.
    before_answer = ((0, 0), (width - 1, 0))
    targets = np.where(samples.mask, samples.tokens, IGNORED)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-6)
    return {
        "tokens": np.concatenate([prompt_rows, samples.tokens[:, :-1]], axis=1),
        "targets": np.pad(targets, before_answer, constant_values=IGNORED),
        "sampler_log_probs": np.pad(samples.sampling_log_probs, before_answer),
        "advantages": advantages.reshape(-1, 1).astype(np.float32),
    }


def loss_fn(policy: sx.models.Decoder, batch: dict[str, jax.Array]) -> sx.Mean:
    tokens = batch["tokens"]
    targets = batch["targets"]
    log_probs = policy.log_probs(tokens, targets, attention_mask=tokens != PADDING, temperature=TEMPERATURE)
    # The 4-bit sampler is not quite the policy, so each token is weighed by how much likelier the policy finds it.
    ratios = jnp.exp(log_probs - batch["sampler_log_probs"])
    weights = jax.lax.stop_gradient(jnp.minimum(ratios, LARGEST_RATIO))
    total = -(weights * batch["advantages"] * log_probs).sum()
    return sx.Mean(total, (targets != IGNORED).sum())


@nnx.jit(donate_argnums=0)
def train_step(state: dict, batch: dict[str, np.ndarray]) -> None:
    _, grads = sx.value_and_grad(loss_fn)(state["policy"], batch)
    state["optimizer"].update(state["policy"], grads)


def main(options: argparse.Namespace) -> None:
    count = jax.device_count()
    flat = sx.Flat("fsdp")
    training_mesh = jax.make_mesh((count,), ("fsdp",))
    sampling_mesh = jax.make_mesh((count // options.tp, options.tp), ("data", "tp"))
    checkpoint = sx.open(options.model)
    tokenizer = Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()
    prompts = [list(tokenizer.encode(prompt, padding=None, truncation=None).ids) for prompt in PROMPTS]
    policy = sx.load_pretrained(checkpoint, training_mesh, flat, jnp.float32)
    optimizer = nnx.Optimizer(policy, optax.adam(options.learning_rate), wrt=nnx.Param)
    state = sx.shard({"policy": policy, "optimizer": optimizer}, flat, mesh=training_mesh)

    for step in range(options.steps):
        sampler = sx.shard(
            state["policy"],
            sx.Axes(heads="tp", mlp="tp"),
            mesh=sampling_mesh,
            dtype=jnp.bfloat16,
            quantize=sx.Affine(bits=4, group_size=32),
        )
        samples = sx.models.sample(
            sampler,
            prompts,
            options.tokens,
            samples=options.group,
            temperature=TEMPERATURE,
            key=jax.random.key(step),
        )
        answers = [
            tokenizer.decode(row[:length].tolist())
            for row, length in zip(samples.tokens, samples.lengths, strict=True)
        ]
        rewards = np.reshape([reward(answer) for answer in answers], (len(prompts), options.group))
        print(f"step {step + 1}: reward {rewards.mean():.3f}, as for {answers[0]!r}", flush=True)
        train_step(state, batch_of(prompts, samples, rewards))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--group", type=int, default=8, help="samples for each prompt")
parser.add_argument("--tokens", type=int, default=8, help="in an answer, at most")
parser.add_argument("--tp", type=int, default=1, help="devices that share one copy of the sampler")
parser.add_argument("--learning-rate", type=float, default=3e-5)

if __name__ == "__main__":
    main(parser.parse_args())
