"""Plans, loads, trains, saves, restores, quantizes and runs a language model: `make demo`."""

import json
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import tokenizers
from flax import nnx
from jax.sharding import Mesh

import shardax as sx


def next_token_loss(model: sx.models.Decoder, rows: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(rows[:, :-1]), rows[:, 1:]).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: sx.models.Decoder, optimizer: nnx.Optimizer, rows: jax.Array) -> jax.Array:
    loss, grads = sx.value_and_grad(next_token_loss)(model, rows)
    optimizer.update(model, grads)
    return loss


def mesh_of(size: int) -> Mesh:
    """Accelerators if there are enough of them, and otherwise simulated CPU devices."""
    devices = jax.devices() if jax.device_count() >= size else jax.devices("cpu")
    return Mesh(np.array(devices[:size]), ("fsdp",))


def write_tiny_model(config: Path, folder: Path) -> Path:
    """A checkpoint with random weights, and a tokenizer that has one token for each Latin-1 character."""
    sx.save_pretrained(sx.models.create(json.loads(config.read_bytes())), folder)
    characters = {"type": "BPE", "vocab": {chr(code): code for code in range(256)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": characters, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def identical(a: Any, b: Any) -> bool:
    """Whether two trees hold the same logical values. It gathers one array at a time."""
    left, right = (jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable)) for tree in (a, b))
    return all(
        np.array_equal(sx.unshard(x)[...], sx.unshard(y)[...]) for x, y in zip(left, right, strict=True)
    )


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
    print(f"2. Loaded {checkpoint.bytes_read:,} bytes into flat shards on {mesh.size} devices.")

    text = (settings_file.parent / train["text"]).read_text(encoding="utf-8-sig")
    rows = np.resize(np.array(tokenizer.encode(text).ids, np.int32), (train["rows"], train["tokens"]))
    tx = optax.adamw(learning_rate)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    state = sx.shard({"model": model, "optimizer": optimizer}, sx.Flat("fsdp"), mesh=mesh)
    losses = [float(train_step(state["model"], state["optimizer"], rows)) for _ in range(train["steps"])]
    print(f"3. AdamW losses: {', '.join(f'{loss:.3f}' for loss in losses)}")

    sx.save(scratch / "state", state)
    ragged = sx.Ragged("fsdp", units)
    args = sx.restore_args(state, mesh=mesh_of(len(units)), layouts=ragged)
    resumed = sx.attach(ocp.PyTreeCheckpointer().restore(scratch / "state", restore_args=args), args)
    if not identical(state, resumed):
        sys.exit("The restored state differs from the saved one.")
    print(f"4. Saved with Orbax and restored as {ragged}: model and optimizer are identical.")
    del model, optimizer, state
    print(f"   Next loss: {float(train_step(resumed['model'], resumed['optimizer'], rows)):.3f}")

    format = sx.Affine(bits=generate["bits"], group_size=generate["group_size"])
    packed = sx.quantize(sx.shard(resumed["model"], jax.P(), mesh=mesh_of(1)), format)
    prompt = [tokenizer.encode(generate["prompt"]).ids]
    sx.generate(packed, prompt, generate["new_tokens"], stop_tokens=())  # compiles
    start = time.perf_counter()
    (new_tokens,) = sx.generate(packed, prompt, generate["new_tokens"], stop_tokens=())
    speed = len(new_tokens) / (time.perf_counter() - start)
    kernel = packed.layers[0].mlp.up_proj.kernel.get_value()
    backend = sx.kernels.explain(jax.ShapeDtypeStruct((1, kernel.shape[0]), kernel.dtype), kernel)
    print(f"5. Quantized to {format}: {speed:.0f} tokens per second through {backend}")
    print(f"   {generate['prompt'] + tokenizer.decode(new_tokens.tolist())!r}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(
            Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent / "../configs/demo.toml"),
            Path(folder),
        )
