"""Supervised fine-tuning of a chat model in flat shards. Run it again after a kill, on any devices, to resume.

    python examples/fine_tune.py out --data conversations.jsonl

On several hosts, start it on each with --distributed.
"""

import argparse
import json
import re
import shutil
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import shardax as sx

IGNORED = -100  # a target that is not trained on
ROLES = ("system", "developer", "user", "assistant", "tool")


Conversation = tuple[list[int], list[int]]  # tokens, and a label for each


def tokenizer_settings(checkpoint: sx.Checkpoint) -> dict:
    """Returns the settings in the tokenizer's JSON files. Later files win, unless their value is empty."""
    settings = {}
    for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
        file = checkpoint.side_file(name)
        if file:
            stored = json.loads(file.read_bytes())
            settings |= {key: value for key, value in stored.items() if value}
    return settings


def chat_template(checkpoint: sx.Checkpoint) -> Template:
    """Returns the model's chat template, with the tokens and functions that transformers gives it."""

    def refuse(message: str) -> None:
        raise ValueError(f"The chat template says: {message}")

    settings = tokenizer_settings(checkpoint)
    file = checkpoint.side_file("chat_template.jinja")
    source = file.read_text(encoding="utf-8-sig") if file else settings.get("chat_template")
    if isinstance(source, list):
        by_name = {entry["name"]: entry["template"] for entry in source}
        source = by_name.get("default")
    if not source:
        raise ValueError(f"{checkpoint.name} has no chat template. Give --model an instruct model.")
    # `generation` blocks only mark the replies, which `labelled` finds in any template.
    source = re.sub(r"({%-?\s*)generation\b", r"\1if true", source)
    source = re.sub(r"({%-?\s*)endgeneration\b", r"\1endif", source)

    variables = {"tools": None, "raise_exception": refuse, "strftime_now": datetime.now().strftime}
    for name, token in settings.items():
        if name.endswith("_token"):
            variables[name] = token["content"] if isinstance(token, dict) else token
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return sandbox.from_string(source, variables)


def is_message(turn: object) -> bool:
    return isinstance(turn, dict) and turn.get("role") in ROLES and isinstance(turn.get("content"), str)


def messages_of(line: str) -> list[dict]:
    """Returns the checked turns of `{"messages": [{"role": "user", "content": "..."}, ...]}`."""
    record = json.loads(line)
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError(f'Expected an object with a list of "messages", but found {line:.60}')
    for turn in messages:
        if not is_message(turn):
            raise ValueError(f'A message needs a "role" of {ROLES} and text as its "content": {turn!r:.80}')
    if all(turn["role"] != "assistant" for turn in messages):
        raise ValueError('No message has the role "assistant", so there is nothing to learn.')
    return messages


def growing_texts(messages: list[dict], template: Template) -> Iterator[tuple[str, bool]]:
    """Yields the conversation's text up to the start and up to the end of each reply, and whether it is the end."""
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            yield template.render(messages=messages[:index], add_generation_prompt=True), False
            yield template.render(messages=messages[: index + 1], add_generation_prompt=False), True


def common_prefix_length(a: list[int], b: list[int]) -> int:
    shortest = min(len(a), len(b))
    return next((index for index in range(shortest) if a[index] != b[index]), shortest)


def labelled(messages: list[dict], template: Template, tokenizer: Any) -> Conversation:
    """Returns a conversation's tokens and their labels: the assistant's tokens, and IGNORED for the rest."""
    tokens = []
    labels = []
    previous_text = ""
    for text, ends_reply in growing_texts(messages, template):
        if not text.startswith(previous_text):
            raise ValueError("This chat template rewrites earlier turns. Give one reply in each line.")
        # The text is encoded from its start, as a piece of it alone may give other tokens.
        ids = list(tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids)
        unchanged = common_prefix_length(tokens, ids)
        new_ids = ids[unchanged:]
        labels[unchanged:] = new_ids if ends_reply else [IGNORED] * len(new_ids)
        tokens = ids
        previous_text = text
    return tokens, labels


def encoded(checkpoint: sx.Checkpoint, data: Path) -> Iterator[Conversation]:
    """Yields the tokens and labels of each line of `data`."""
    tokenizer = Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()
    template = chat_template(checkpoint)
    lines = data.read_text(encoding="utf-8-sig").split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield labelled(messages_of(line), template, tokenizer)
        except json.JSONDecodeError as error:
            raise ValueError(f"Line {number} of {data} must be one JSON object: {error.msg}.") from None
        except ValueError as error:
            raise ValueError(f"Line {number} of {data}: {error}") from None


def packed(conversations: list[Conversation], length: int) -> np.ndarray:
    """Returns `[rows, 3, length]`: tokens, targets and segment ids. A conversation is cut only if no row holds it."""
    rows = []
    used = 0
    for number, (tokens, labels) in enumerate(conversations, 1):
        size = min(len(tokens) - 1, length)
        if max(labels[: size + 1]) == IGNORED:
            raise ValueError(
                f"Conversation {number} has no reply in its first {length} tokens. Raise --tokens, or drop it."
            )
        if not rows or used + size > length:
            rows.append(np.repeat([[0], [IGNORED], [0]], length, axis=1))
            used = 0
        row_tokens, row_targets, row_segments = rows[-1][:, used : used + size]
        row_tokens[:] = tokens[:size]
        row_targets[:] = labels[1 : size + 1]
        row_segments[:] = number
        used += size
    return np.array(rows, np.int32)


def loss_fn(model: sx.models.Decoder, rows: jax.Array) -> sx.Mean:
    tokens, targets, segments = rows.swapaxes(0, 1)
    total = -model.log_probs(tokens, targets, segments).sum()
    return sx.Mean(total, (targets != IGNORED).sum())


@nnx.jit(donate_argnums=0)
def train_step(state: dict, rows: jax.Array) -> jax.Array:
    loss, grads = sx.value_and_grad(loss_fn, gather_dtype=jnp.bfloat16)(state["model"], rows)
    state["optimizer"].update(state["model"], grads)
    return loss


def starting_state(checkpoint: sx.Checkpoint, mesh: jax.sharding.Mesh, options: argparse.Namespace) -> dict:
    """Returns the model and its optimizer from the last saved step, or else from the pretrained weights."""

    def with_optimizer(model: sx.models.Decoder) -> dict:
        tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(options.learning_rate))
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    # The weights are float32, so that small updates are not rounded away. They compute in bfloat16.
    flat = sx.Flat("fsdp")
    saved = sorted(options.out.glob("step-*"))
    if saved:
        like = nnx.eval_shape(with_optimizer, sx.models.abstract(checkpoint, dtype=jnp.float32))
        return sx.restore(saved[-1], like, mesh=mesh, layouts=flat)
    model = sx.load_pretrained(checkpoint, mesh, flat, jnp.float32)
    return sx.shard(with_optimizer(model), flat, mesh=mesh)


def save_step(folder: Path, step: int, state: dict) -> None:
    """Saves the state, and then removes the earlier steps."""
    sx.save(folder / f"step-{step:08}", state)
    if jax.process_index() == 0:
        for old in sorted(folder.glob("step-*"))[:-1]:
            shutil.rmtree(old)


def batch_of(rows: np.ndarray, mesh: jax.sharding.Mesh) -> jax.Array:
    """Puts `rows` on the mesh. Each process supplies its own share of them."""
    shares = np.split(rows, jax.process_count())
    return sx.global_batch(shares[jax.process_index()], mesh)


def main(options: argparse.Namespace) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("fsdp",))
    checkpoint = sx.open(options.model)
    conversations = list(encoded(checkpoint, options.data))
    rows = packed(conversations, options.tokens)
    if len(rows) < 2 * options.rows:
        raise ValueError(
            f"{options.data} fills {len(rows)} rows, and a batch and the held-out one need {2 * options.rows}. "
            "Add conversations, or lower --rows."
        )
    held_out = rows[: options.rows]
    training_rows = rows[options.rows :]

    state = starting_state(checkpoint, mesh, options)
    evaluate = jax.jit(sx.evaluate(loss_fn, gather_dtype=jnp.bfloat16))
    steps_done = int(state["optimizer"].step[...])
    for step in range(steps_done + 1, options.steps + 1):
        # The step is the seed, so a resumed run sees the same batches.
        chosen = np.random.default_rng(step).choice(training_rows, options.rows, replace=False)
        loss = train_step(state, batch_of(chosen, mesh))
        report = f"step {step}: loss {float(loss):.3f}"
        if step % options.every == 0:
            held_out_loss = evaluate(state["model"], batch_of(held_out, mesh))
            report += f", held out {float(held_out_loss):.3f}"
            save_step(options.out, step, state)
        if jax.process_index() == 0:
            print(report, flush=True)
    sx.save_pretrained(state["model"], options.out / "tuned", dtype=jnp.bfloat16)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("out", type=Path, help="for the checkpoints and the tuned model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", type=Path, default=Path(__file__).with_name("conversations.jsonl"))
parser.add_argument("--rows", type=int, default=4, help="in a batch: a multiple of the number of devices")
parser.add_argument("--tokens", type=int, default=128, help="in a row")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--every", type=int, default=4, help="steps between evaluations and checkpoints")
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--distributed", action="store_true")

if __name__ == "__main__":
    arguments = parser.parse_args()
    if arguments.distributed:
        jax.distributed.initialize()
    main(arguments)
