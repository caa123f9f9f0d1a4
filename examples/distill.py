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
    wanted = jax.nn.log_softmax(dense(rows))
    found = jax.nn.log_softmax(sx.nn.with_scales(packed, changes)(rows))
    return optax.losses.kl_divergence_with_log_targets(found, wanted).mean()


def main(options: argparse.Namespace) -> None:
    checkpoint = sx.open(options.model)
    tokenizer = Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()
    tokens = np.array(tokenizer.encode(options.text.read_text("utf-8-sig")).ids, np.int32)
    rows = tokens[: len(tokens) // options.length * options.length].reshape(-1, options.length)
    if len(rows) < 8:
        raise SystemExit(
            f"{options.text} fills {len(rows)} rows of {options.length} tokens. Give it at least 8."
        )
    rows, held_out = rows[:-4], rows[-4:]
    random = np.random.default_rng(0)

    mesh = jax.make_mesh((jax.device_count(),), ("fsdp",))
    dense = sx.load_pretrained(checkpoint, mesh, sx.Flat("fsdp"), np.float32)
    packed = sx.quantize(dense, sx.IQ4(), calibration=random.permutation(rows)[: options.calibration_rows])
    print(f"Calibrated: KL {sx.quality(dense, packed, held_out).kl:.4f}")

    changes = sx.nn.scale_changes(packed)
    tx = sx.optimizer(optax.adam(optax.cosine_decay_schedule(options.learning_rate, options.steps)))
    state = tx.init(changes)

    @jax.jit
    def step(changes: dict, state: optax.OptState, *others: object) -> tuple[dict, optax.OptState]:
        _, grads = sx.value_and_grad(divergence)(changes, *others)
        updates, state = tx.update(grads, state, changes)
        return optax.apply_updates(changes, updates), state

    for _ in range(options.steps):
        changes, state = step(changes, state, packed, dense, random.choice(rows, options.batch))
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
