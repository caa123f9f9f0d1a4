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

IGNORED = -100
ROLES = ("system", "developer", "user", "assistant", "tool")


def chat_template(checkpoint: sx.Checkpoint) -> Template:
    """The model's template, with the tokens and functions that transformers gives it."""

    def refuse(message: str) -> None:
        raise ValueError(f"The chat template says: {message}")

    settings = {}
    for name in ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json"):
        if file := checkpoint.side_file(name):
            settings |= {key: value for key, value in json.loads(file.read_bytes()).items() if value}
    file = checkpoint.side_file("chat_template.jinja")
    source = file.read_text(encoding="utf-8-sig") if file else settings.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not source:
        raise ValueError(f"{checkpoint.name} has no chat template. Give --model an instruct model.")
    # `generation` blocks only mark the replies, which are found below in any template.
    source = re.sub(r"({%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    given = {
        k: v["content"] if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")
    }
    given |= {"tools": None, "raise_exception": refuse, "strftime_now": datetime.now().strftime}
    return sandbox.from_string(source, given)


def messages_of(line: str) -> list[dict]:
    """The turns of `{"messages": [{"role": "user", "content": "..."}, ...]}`."""
    messages = record.get("messages") if isinstance(record := json.loads(line), dict) else None
    if not isinstance(messages, list):
        raise ValueError(f'Expected an object with a list of "messages", but found {line:.60}')
    for turn in messages:
        if not (
            isinstance(turn, dict) and turn.get("role") in ROLES and isinstance(turn.get("content"), str)
        ):
            raise ValueError(f'A message needs a "role" of {ROLES} and text as its "content": {turn!r:.80}')
    if all(turn["role"] != "assistant" for turn in messages):
        raise ValueError('No message has the role "assistant", so there is nothing to learn.')
    return messages


def labelled(messages: list[dict], template: Template, tokenizer: Any) -> tuple[list[int], list[int]]:
    """A conversation's tokens, and their labels: the assistant's tokens, and IGNORED for the rest."""
    tokens, labels, done = [], [], ""
    for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
        for is_reply in (False, True):
            text = template.render(messages=messages[: turn + is_reply], add_generation_prompt=not is_reply)
            if not text.startswith(done):
                raise ValueError("This chat template rewrites earlier turns. Give one reply in each line.")
            # The text is encoded from its start, as a piece of it alone may give other tokens.
            ids = list(tokenizer.encode(text, add_special_tokens=False, padding=None, truncation=None).ids)
            same = next((i for i, token in enumerate(tokens) if ids[i : i + 1] != [token]), len(tokens))
            labels[same:] = ids[same:] if is_reply else [IGNORED] * (len(ids) - same)
            tokens, done = ids, text
    return tokens, labels


def encoded(checkpoint: sx.Checkpoint, data: Path) -> Iterator[tuple[list[int], list[int]]]:
    """The tokens and labels of each line of `data`."""
    tokenizer = Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()
    template = chat_template(checkpoint)
    for number, line in enumerate(data.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                yield labelled(messages_of(line), template, tokenizer)
        except json.JSONDecodeError as error:
            raise ValueError(f"Line {number} of {data} must be one JSON object: {error.msg}.") from None
        except ValueError as error:
            raise ValueError(f"Line {number} of {data}: {error}") from None


def packed(conversations: list[tuple[list[int], list[int]]], length: int) -> np.ndarray:
    """`[rows, 3, length]`: tokens, targets and segment ids. A conversation is cut only if no row holds it."""
    rows, used = [], length
    for index, (tokens, labels) in enumerate(conversations, 1):
        size = min(len(tokens) - 1, length)
        if max(labels[: size + 1]) == IGNORED:
            raise ValueError(
                f"Conversation {index} has no reply in its first {length} tokens. Raise --tokens, or drop it."
            )
        if used + size > length:
            rows.append(np.repeat([[0], [IGNORED], [0]], length, axis=1))
            used = 0
        rows[-1][:, used : used + size] = tokens[:size], labels[1 : size + 1], [index] * size
        used += size
    return np.array(rows, np.int32)


def loss_fn(model: sx.models.Decoder, rows: jax.Array) -> sx.Mean:
    tokens, targets, segments = rows.swapaxes(0, 1)
    return sx.Mean(-model.log_probs(tokens, targets, segments).sum(), (targets != IGNORED).sum())


@nnx.jit(donate_argnums=0)
def train_step(state: dict, rows: jax.Array) -> jax.Array:
    loss, grads = sx.value_and_grad(loss_fn, gather_dtype=jnp.bfloat16)(state["model"], rows)
    state["optimizer"].update(state["model"], grads)
    return loss


def main(options: argparse.Namespace) -> None:
    mesh, flat = jax.make_mesh((jax.device_count(),), ("fsdp",)), sx.Flat("fsdp")
    checkpoint, leads = sx.open(options.model), jax.process_index() == 0
    rows = packed(list(encoded(checkpoint, options.data)), options.tokens)
    if len(rows) < 2 * options.rows:
        raise ValueError(
            f"{options.data} fills {len(rows)} rows, and a batch and the held-out one need {2 * options.rows}. "
            "Add conversations, or lower --rows."
        )
    held_out, rows = rows[: options.rows], rows[options.rows :]

    def batch(rows: np.ndarray) -> jax.Array:
        return sx.global_batch(np.split(rows, jax.process_count())[jax.process_index()], mesh)

    def state_of(model: sx.models.Decoder) -> dict:
        tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(options.learning_rate))
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    # The weights are float32, so that small updates are not rounded away. They compute in bfloat16.
    if saved := sorted(options.out.glob("step-*")):
        like = nnx.eval_shape(state_of, sx.models.abstract(checkpoint, dtype=jnp.float32))
        state = sx.restore(saved[-1], like, mesh=mesh, layouts=flat)
    else:
        state = sx.shard(state_of(sx.load_pretrained(checkpoint, mesh, flat, jnp.float32)), flat, mesh=mesh)

    evaluate = jax.jit(sx.evaluate(loss_fn, gather_dtype=jnp.bfloat16))
    for step in range(int(state["optimizer"].step[...]) + 1, options.steps + 1):
        chosen = np.random.default_rng(step).choice(rows, options.rows, replace=False)
        report = f"step {step}: loss {float(train_step(state, batch(chosen))):.3f}"
        if step % options.every == 0:
            report += f", held out {float(evaluate(state['model'], batch(held_out))):.3f}"
            sx.save(options.out / f"step-{step:08}", state)
            for old in sorted(options.out.glob("step-*"))[:-1] * leads:
                shutil.rmtree(old)
        if leads:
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
