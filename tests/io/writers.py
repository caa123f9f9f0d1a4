"""Every writer behind one interface: `write(path, n)` stores version `n`, and `read(path)` tells which it finds."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import load_file

import shardax as sx
from shardax.state.converters import to_records


class Writer(NamedTuple):
    write: object
    read: object
    read_without_shardax: object = None


def tree(n):
    return {name: np.full((4, 6), n, np.float32) for name in "abc"}


def one_of(*found):
    (n,) = {float(value) for values in found for value in np.ravel(values)}
    return int(n)


def opened(path):
    checkpoint = sx.open(path)
    config = [checkpoint.config["n"]] if checkpoint.config else []
    assert sorted(checkpoint) == ["a", "b", "c"]
    return one_of(*(view.load() for view in checkpoint.values()), *config)


def export(path, n, shard_bytes):
    sx.export(sx.open(tree(n), config={"n": n}), path, shard_bytes=shard_bytes(n), files={"sub/n": b"%d" % n})


def as_transformers(path):
    names = ["model.safetensors"]
    if not (path / names[0]).is_file():
        names = set(json.loads((path / "model.safetensors.index.json").read_text())["weight_map"].values())
    tensors = [values for name in names for values in load_file(path / name).values()]
    assert len(tensors) == 3
    return one_of(
        *tensors, json.loads((path / "config.json").read_text())["n"], int((path / "sub/n").read_text())
    )


@functools.cache
def base():
    return nnx.Dict(fc=nnx.Linear(4, 4, rngs=nnx.Rngs(0)))


@functools.cache
def adapted(n):
    model = sx.nn.add_lora(base(), ["fc"], rank=2, alpha=2 * n, rngs=nnx.Rngs(0))
    model.fc.lora.a.set_value(jnp.full((4, 2), float(n)))
    return model


def adapter_in(path):
    lora = sx.models.load_adapter(base(), path).fc.lora
    return one_of(lora.a.get_value(), lora.scale)


def as_peft(path):
    values = load_file(path / "adapter_model.safetensors")["base_model.model.fc.lora_A.weight"]
    return one_of(values, json.loads((path / "adapter_config.json").read_text())["lora_alpha"] / 2)


def records(path, n):
    source = sx.open(tree(n))
    to_records(source, source, path, world=4 - n % 2, rank=None, save_id=None, overwrite=True, progress=None)


def record_file(path, n):
    shared = {
        "shape": (4, 6),
        "rank": 0,
        "world": 1,
        "dtype": "float32",
        "trainable": True,
        "save_id": str(n),
    }
    held = [sx.records.Record(path=name, values=x.ravel(), **shared) for name, x in tree(n).items()]
    sx.records.write(f"{path}/0.safetensors", held)


def restored(path):
    return one_of(*sx.restore(path, tree(0)).values(), opened(path))


WRITERS = {
    "orbax": Writer(lambda path, n: sx.save(path, tree(n), overwrite=True), restored),
    "export": Writer(functools.partial(export, shard_bytes=lambda n: 100), opened, as_transformers),
    # One file over several, and several over one.
    "resharded export": Writer(
        functools.partial(export, shard_bytes=lambda n: 100 if n % 2 else 1000), opened, as_transformers
    ),
    "adapter": Writer(lambda path, n: sx.models.save_adapter(adapted(n), path), adapter_in, as_peft),
    "records": Writer(records, opened),
    "record file": Writer(record_file, opened),
}


def leftovers(folder):
    return [str(path) for path in Path(folder).rglob("*") if path.name.startswith(".") or path.is_symlink()]
