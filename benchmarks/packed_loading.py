"""Packed checkpoints: bytes on the device and load time against the file, and what each format costs in perplexity."""

import gc
import math
import pydoc_data.topics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import tokenizers
from flax import nnx
from loading import MODEL as GRANITE
from loading import plain_read

import shardax as sx

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = [sx.Int8(), *(sx.Affine(bits, 64) for bits in (8, 6, 5, 4, 3, 2)), sx.MXFP4()]
ROWS, TOKENS = 4, 512


def best_times(*runs: Callable[[], Any]) -> list[float]:
    """The least of five turns each, taken in rotation."""
    best = [math.inf] * len(runs)
    for _ in range(5):
        for index, run in enumerate(runs):
            start = time.perf_counter()
            result = jax.block_until_ready(run())
            best[index] = min(best[index], time.perf_counter() - start)
            del result
            gc.collect()
    return best


def load_costs() -> None:
    print(f"{GRANITE}\n{'':32}{'file':>9}{'device / file':>15}{'load':>8}{'/ plain read':>14}")
    for format in (sx.Affine(4, 64), sx.MXFP4(), sx.Int8()):
        with tempfile.TemporaryDirectory() as name:
            sx.export(GRANITE, name, quantize=format)
            size = sum(path.stat().st_size for path in Path(name).glob("*.safetensors"))
            plan = sx.models.plan(sx.open(name))
            held = sum(array.nbytes for array in jax.tree.leaves(plan.load()))
            plain, ours = best_times(plain_read(Path(name)), plan.load)
        print(
            f"{format!s:32}{size / 1e6:6.0f} MB{held / size:15.3f}{ours:7.2f}s{ours / plain:14.1f}",
            flush=True,
        )


@nnx.jit
def mean_loss(model: sx.models.Decoder, rows: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(rows[:, :-1]), rows[:, 1:]).mean()


def perplexities() -> None:
    checkpoint = sx.open(SMOL)
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()
    text = " ".join(
        pydoc_data.topics.topics["execmodel"].split() + pydoc_data.topics.topics["objects"].split()
    )
    rows = np.array(tokenizer.encode(text).ids[: ROWS * TOKENS], np.int32).reshape(ROWS, TOKENS)
    print(f"\n{SMOL}, {rows.size} tokens of the Python language reference\n{'':32}{'perplexity':>12}")
    for format in (None, *FORMATS):
        loss = mean_loss(sx.load_pretrained(checkpoint, dtype=np.float32, quantize=format), rows)
        print(f"{format or 'dense'!s:32}{math.exp(loss):12.2f}", flush=True)


if __name__ == "__main__":
    load_costs()
    perplexities()
