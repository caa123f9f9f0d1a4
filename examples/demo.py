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

Settings = dict[str, dict[str, Any]]
State = dict[str, Any]  # the model and its optimizer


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
    """Writes random weights, and a tokenizer that has one token for each Latin-1 character."""
    sx.save_pretrained(sx.models.create(json.loads(config.read_bytes())), folder)
    characters = {"type": "BPE", "vocab": {chr(code): code for code in range(256)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": characters, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def digests(tree: Any) -> list[str]:
    """Returns a hash of each array's logical values. It gathers one array at a time."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return [hashlib.sha256(np.asarray(sx.unshard(leaf)[...]).tobytes()).hexdigest() for leaf in leaves]


def tidy_host_memory(state: Any) -> None:
    """Copies the state of simulated devices, which share the host's memory, and gives back what is free.

    They only borrow the buffers that a restore has filled, so a step could not update those in place.
    """
    for variable in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        variable.set_raw_value(jax.block_until_ready(jax.tree.map(jnp.copy, variable.get_raw_value())))
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the pages of what was freed


def opened(settings: Settings, folder: Path, scratch: Path) -> tuple[sx.Checkpoint, float]:
    """Returns the model's checkpoint, and the learning rate for it."""
    huggingface_hub.utils.disable_progress_bars()
    huggingface_hub.utils.logging.set_verbosity_error()
    try:
        return sx.open(settings["model"]["name"]), settings["train"]["learning_rate"]
    except sx.errors.UnreachableError:
        print("The Hub cannot be reached, so a tiny random model stands in. Its text will be noise.")
        tiny = write_tiny_model(folder / settings["model"]["offline_config"], scratch / "tiny")
        return sx.open(tiny), settings["train"]["offline_learning_rate"]


def loaded(checkpoint: sx.Checkpoint, mesh: Mesh) -> sx.models.Decoder:
    plan = sx.models.plan(checkpoint, mesh=mesh, layouts=sx.Flat("fsdp"), dtype=np.float32)
    print(
        f"1. Planned {len(plan)} parameters from headers, reading {checkpoint.bytes_read} bytes of weights."
    )
    print(f"   Bytes for each device: {', '.join(f'{nbytes:,}' for nbytes in plan.device_bytes)}")
    model = plan.load(progress=True)
    devices = f"{mesh.size} x {jax.devices()[0].device_kind}"
    print(f"2. Loaded {checkpoint.bytes_read:,} bytes into flat shards on {devices}.")
    return model


def trained(
    model: sx.models.Decoder, mesh: Mesh, rows: np.ndarray, learning_rate: float, steps: int
) -> State:
    matrices = functools.partial(jax.tree.map, lambda weight: weight.ndim > 1)
    optimizer = nnx.Optimizer(model, sx.optimizer(optax.adamw(learning_rate, mask=matrices)), wrt=nnx.Param)
    state = sx.shard({"model": model, "optimizer": optimizer}, sx.Flat("fsdp"), mesh=mesh)
    losses = [float(train_step(state["model"], state["optimizer"], rows)) for _ in range(steps)]
    print(f"3. AdamW losses: {', '.join(f'{loss:.3f}' for loss in losses)}")
    print(f"   Each layer was gathered alone and recomputed. Attention: {model.explain_attention()}")
    return state


def resumed(state: State, folder: Path, units: list[int], rows: np.ndarray) -> sx.models.Decoder:
    """Saves `state` and empties it, as when a job has ended. Then trains on from the save, on another mesh."""
    sx.save(folder, state)
    saved = digests(state)
    mesh = mesh_of(len(units))
    ragged = sx.Ragged("fsdp", units[: mesh.size])
    args = sx.restore_args(state, mesh=mesh, layouts=ragged)
    state.clear()
    restored = sx.attach(ocp.PyTreeCheckpointer().restore(folder, restore_args=args), args)
    if digests(restored) != saved:
        sys.exit("The restored state differs from the saved one.")
    print(f"4. Saved with Orbax and restored as {ragged}: model and optimizer are identical.")
    tidy_host_memory(restored)
    loss = train_step(restored["model"], restored["optimizer"], rows)
    print(f"   Next loss: {float(loss):.3f}")
    return restored["model"]


def calibrated(model: sx.models.Decoder, text: Path) -> sx.models.Decoder:
    start = time.perf_counter()
    packed = sx.quantize(model, sx.IQ4(), calibration=text)
    print(f"5. Calibrated and quantized to {sx.IQ4()} in {time.perf_counter() - start:.0f} s.")
    return packed


def generate(packed: sx.models.Decoder, tokenizer: tokenizers.Tokenizer, prompt: str, length: int) -> None:
    prompts = [tokenizer.encode(prompt).ids]
    sx.generate(packed, prompts, length, stop_tokens=())  # compiles
    start = time.perf_counter()
    (new_tokens,) = sx.generate(packed, prompts, length, stop_tokens=())
    speed = len(new_tokens) / (time.perf_counter() - start)
    kernel = packed.layers[0].mlp.up_proj.kernel.get_value()
    backend = sx.kernels.explain(jax.ShapeDtypeStruct((1, kernel.shape[0]), kernel.dtype), kernel)
    print(f"   It writes {speed:.0f} tokens per second through {backend}")
    print(f"   {prompt + tokenizer.decode(new_tokens.tolist())!r}")


def main(settings_file: Path, scratch: Path) -> None:
    settings = tomllib.loads(settings_file.read_text(encoding="utf-8-sig"))
    folder = settings_file.parent
    train = settings["train"]
    units = settings["resume"]["units"]
    jax.config.update("jax_num_cpu_devices", max(train["devices"], len(units)))

    checkpoint, learning_rate = opened(settings, folder, scratch)
    tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.side_file("tokenizer.json"))).compile()
    text = (folder / train["text"]).read_text(encoding="utf-8-sig")
    rows = np.resize(np.array(tokenizer.encode(text).ids, np.int32), (train["rows"], train["tokens"]))

    mesh = mesh_of(train["devices"])
    state = trained(loaded(checkpoint, mesh), mesh, rows, learning_rate, train["steps"])
    model = resumed(state, scratch / "state", units, rows)
    model = sx.shard(model, jax.P(), mesh=mesh_of(1))
    packed = calibrated(model, folder / settings["generate"]["calibration"])
    generate(packed, tokenizer, settings["generate"]["prompt"], settings["generate"]["new_tokens"])


if __name__ == "__main__":
    default = Path(__file__).parents[1] / "configs/demo.toml"
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]) if len(sys.argv) > 1 else default, Path(temporary))
