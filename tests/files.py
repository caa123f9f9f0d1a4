"""Safetensors files made and read without shardax."""

import json
import math
from pathlib import Path

import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file


def numbered(*shape, dtype=np.float32, first=1):
    return np.arange(first, first + math.prod(shape)).reshape(shape).astype(dtype)


def saved(folder, tensors, name="model.safetensors", config=None):
    """Writes the tensors with the reference writer, and returns the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: np.asarray(value, order="C") for key, value in tensors.items()}, folder / name)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def raw_file(header, payload=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + payload


def stored(folder):
    """Each tensor's dtype, shape and bytes, by the reference reader."""
    files = sorted(Path(folder).glob("model*.safetensors"))
    return {key: tensor for file in files for key, tensor in deserialize(file.read_bytes())}
