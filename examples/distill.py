"""Distils a 4-bit model from its dense one, and ships it as one GGUF file.

    python examples/distill.py book.txt smol.gguf

Calibration fixes the codes. Then the scales learn to give the dense model's predictions, while the weights stay packed.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from tokenizers import Tokenizer

import shardax as sx


def divergence(
    changes: dict, packed: sx.models.Decoder, dense: sx.models.Decoder, rows: jax.Array
) -> jax.Array:
    """Returns the mean KL divergence from `dense` of `packed` with these `changes` to its scales."""
    teacher_log_probs = jax.nn.log_softmax(dense(rows))
    student = sx.nn.with_scales(packed, changes)
    student_log_probs = jax.nn.log_softmax(student(rows))
    return optax.losses.kl_divergence_with_log_targets(student_log_probs, teacher_log_probs).mean()


def rows_of(text: str, checkpoint: sx.Checkpoint, length: int) -> np.ndarray:
    """Returns the tokens of `text` as `[rows, length]`, without those that fill no last row."""
    tokenizer = Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    count = len(tokens) // length
    return tokens[: count * length].reshape(count, length)


def main(options: argparse.Namespace) -> None:
    checkpoint = sx.open(options.model)
    rows = rows_of(options.text.read_text("utf-8-sig"), checkpoint, options.length)
    if len(rows) < 8:
        raise SystemExit(
            f"{options.text} fills {len(rows)} rows of {options.length} tokens. Give it at least 8."
        )
    held_out = rows[-4:]
    rows = rows[:-4]
    random = np.random.default_rng(0)

    mesh = jax.make_mesh((jax.device_count(),), ("fsdp",))
    dense = sx.load_pretrained(checkpoint, mesh, sx.Flat("fsdp"), np.float32)
    calibration_rows = random.permutation(rows)[: options.calibration_rows]
    packed = sx.quantize(dense, sx.IQ4(), calibration=calibration_rows)
    print(f"Calibrated: KL {sx.quality(dense, packed, held_out).kl:.4f}")

    changes = sx.nn.scale_changes(packed)
    schedule = optax.cosine_decay_schedule(options.learning_rate, options.steps)
    tx = sx.optimizer(optax.adam(schedule))
    state = tx.init(changes)

    @jax.jit
    def step(
        changes: dict,
        state: optax.OptState,
        packed: sx.models.Decoder,
        dense: sx.models.Decoder,
        rows: jax.Array,
    ) -> tuple[dict, optax.OptState]:
        _, grads = sx.value_and_grad(divergence)(changes, packed, dense, rows)
        updates, state = tx.update(grads, state, changes)
        return optax.apply_updates(changes, updates), state

    for _ in range(options.steps):
        batch = random.choice(rows, options.batch)
        changes, state = step(changes, state, packed, dense, batch)
    packed = sx.nn.merge_scales(packed, changes)
    print(f"Distilled: KL {sx.quality(dense, packed, held_out).kl:.4f}")
    sx.save_pretrained(packed, options.file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to calibrate and to train on; its end is held out")
    parser.add_argument("file", help="the .gguf file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--calibration-rows", type=int, default=32)
    parser.add_argument("--batch", type=int, default=2, help="rows in a step")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    main(parser.parse_args())
