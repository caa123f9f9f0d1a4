"""Plans, loads, trains, saves, restores, quantizes and runs a language model: `make demo`."""

import ctypes
import functools
import gc
import hashlib
import json
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tokenizers
from flax import nnx
from jax.sharding import Mesh

import shardax as sx


def next_token_loss(model: sx.models.Decoder, rows: jax.Array) -> jax.Array:
    return -model.log_probs(rows[:, :-1], rows[:, 1:]).mean()  # never holds all logits


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: sx.models.Decoder, optimizer: nnx.Optimizer, rows: jax.Array) -> jax.Array:
    loss, grads = sx.value_and_grad(next_token_loss)(model, rows)
    optimizer.update(model, grads)
    return loss


def mesh_of(size: int) -> Mesh:
    """Returns a mesh of up to `size` accelerators, or of simulated CPU devices if there are none."""
    return Mesh(np.array(jax.devices()[:size]), ("fsdp",))


def write_tiny_model(config: Path, folder: Path) -> Path:
    """A checkpoint with random weights, and a tokenizer that has one token for each Latin-1 character."""
    sx.save_pretrained(sx.models.create(json.loads(config.read_bytes())), folder)
    characters = {"type": "BPE", "vocab": {chr(code): code for code in range(256)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": characters, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def digests(tree: Any) -> list[str]:
    """A hash of each array's logical values. It gathers one array at a time."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return [hashlib.sha256(np.asarray(sx.unshard(leaf)[...]).tobytes()).hexdigest() for leaf in leaves]


def tidy_host_memory(state: Any) -> None:
    """For simulated devices, which share the host's memory.

    They only borrow the buffers that a restore has filled, so a step could not update those in place.
    """
    for variable in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        variable.set_raw_value(jax.block_until_ready(jax.tree.map(jnp.copy, variable.get_raw_value())))
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the pages of what was freed


def main(settings_file: Path, scratch: Path) -> None:
    settings = tomllib.loads(settings_file.read_text(encoding="utf-8-sig"))
    train, units, generate = settings["train"], settings["resume"]["units"], settings["generate"]
    jax.config.update("jax_num_cpu_devices", max(train["devices"], len(units)))
    huggingface_hub.utils.disable_progress_bars()
    huggingface_hub.utils.logging.set_verbosity_error()

    try:
        checkpoint, learning_rate = sx.open(settings["model"]["name"]), train["learning_rate"]
    except sx.errors.UnreachableError:
        print("The Hub cannot be reached, so a tiny random model stands in. Its text will be noise.")
        tiny = write_tiny_model(settings_file.parent / settings["model"]["offline_config"], scratch / "tiny")
        checkpoint, learning_rate = sx.open(tiny), train["offline_learning_rate"]
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()

    mesh = mesh_of(train["devices"])
    plan = sx.models.plan(checkpoint, mesh=mesh, layouts=sx.Flat("fsdp"), dtype=np.float32)
    print(
        f"1. Planned {len(plan)} parameters from headers, reading {checkpoint.bytes_read} bytes of weights."
    )
    print(f"   Bytes for each device: {', '.join(f'{nbytes:,}' for nbytes in plan.device_bytes)}")

    model = plan.load(progress=True)
    print(
        f"2. Loaded {checkpoint.bytes_read:,} bytes into flat shards on {mesh.size} x {jax.devices()[0].device_kind}."
    )

    text = (settings_file.parent / train["text"]).read_text(encoding="utf-8-sig")
    rows = np.resize(np.array(tokenizer.encode(text).ids, np.int32), (train["rows"], train["tokens"]))
    matrices = functools.partial(jax.tree.map, lambda weight: weight.ndim > 1)
    optimizer = nnx.Optimizer(model, sx.optimizer(optax.adamw(learning_rate, mask=matrices)), wrt=nnx.Param)
    state = sx.shard({"model": model, "optimizer": optimizer}, sx.Flat("fsdp"), mesh=mesh)
    losses = [float(train_step(state["model"], state["optimizer"], rows)) for _ in range(train["steps"])]
    print(f"3. AdamW losses: {', '.join(f'{loss:.3f}' for loss in losses)}")
    print(f"   Each layer was gathered alone and recomputed. Attention: {model.explain_attention()}")

    sx.save(scratch / "state", state)
    saved = digests(state)
    other_mesh = mesh_of(len(units))
    ragged = sx.Ragged("fsdp", units[: other_mesh.size])
    args = sx.restore_args(state, mesh=other_mesh, layouts=ragged)
    del model, optimizer, state  # as when a job has ended
    resumed = sx.attach(ocp.PyTreeCheckpointer().restore(scratch / "state", restore_args=args), args)
    if digests(resumed) != saved:
        sys.exit("The restored state differs from the saved one.")
    print(f"4. Saved with Orbax and restored as {ragged}: model and optimizer are identical.")
    tidy_host_memory(resumed)
    print(f"   Next loss: {float(train_step(resumed['model'], resumed['optimizer'], rows)):.3f}")

    format = sx.IQ4()
    packed = sx.shard(resumed["model"], jax.P(), mesh=mesh_of(1))
    del resumed
    packed = sx.quantize(packed, format, calibration=settings_file.parent / generate["calibration"])
    prompt = [tokenizer.encode(generate["prompt"]).ids]
    sx.generate(packed, prompt, generate["new_tokens"], stop_tokens=())  # compiles
    start = time.perf_counter()
    (new_tokens,) = sx.generate(packed, prompt, generate["new_tokens"], stop_tokens=())
    speed = len(new_tokens) / (time.perf_counter() - start)
    kernel = packed.layers[0].mlp.up_proj.kernel.get_value()
    backend = sx.kernels.explain(jax.ShapeDtypeStruct((1, kernel.shape[0]), kernel.dtype), kernel)
    print(f"5. Calibrated and quantized to {format}: {speed:.0f} tokens per second through {backend}")
    print(f"   {generate['prompt'] + tokenizer.decode(new_tokens.tolist())!r}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(
            Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent / "../configs/demo.toml"),
            Path(folder),
        )
