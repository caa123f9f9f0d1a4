"""A damaged container gives values or one of our own errors, and never another exception.

SHARDAX_FUZZ_ROUNDS sets how many mutants of each file are tried.
"""

import contextlib
import os
import random
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from flax import serialization

import shardax as sx
from shardax.io.transfer.read_path import read_box
from shardax.models.families.gguf_models import as_transformers
from tests.files import numbered

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROUNDS = int(os.environ.get("SHARDAX_FUZZ_ROUNDS", "25"))
EXTREMES = (
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\0" * 7 + b"\x40",
    b"\xff" * 8,
)
TREE = {"a": numbered(3, 4), "b": np.asfortranarray(numbered(2, 3, dtype=np.int16))}
WRITERS = {
    "plain.npz": lambda path: np.savez(path, **TREE),
    "deflated.npz": lambda path: np.savez_compressed(path, **TREE),
    "tree.msgpack": lambda path: path.write_bytes(serialization.to_bytes({"x": (TREE, 1.5, "text")})),
}
# The source, the file in it to damage, and how many of that file's first bytes describe the others.
TARGETS = [
    *((name, "", None) for name in WRITERS),
    ("containers/nested.ckpt", "", None),
    ("containers/nested.ckpt", ":data.pkl", None),
    ("containers/module.pt", ":data.pkl", None),
    ("containers/legacy.pth", "", None),
    ("containers/two_axes", ".metadata", None),
    ("containers/two_axes", "__0_0.distcp", None),
    ("containers/fsdp2_safetensors", "shard-00002-model-00001-of-00001.safetensors", None),
    ("containers/zero2", "global_step2/mp_rank_00_model_states.pt:data.pkl", None),
    ("containers/zero3", "global_step2/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt:data.pkl", None),
    ("gguf/blocks.gguf", "", 700),
    ("gguf/llama.gguf", "", 1700),
]


def mutated(data, within, rng):
    at, kind = rng.randrange(within or len(data)), rng.randrange(8)
    if kind == 0:
        return data[:at]
    if kind == 1:
        return data[:at] + data[at + rng.randint(1, 8) :]
    if kind == 2:
        new = data[(start := rng.randrange(within or len(data))) : start + rng.randint(1, 16)]
    else:
        new = rng.choice(EXTREMES) if kind < 5 else bytes([data[at] ^ 1 << rng.randrange(8)])
    return data[:at] + new + data[at + len(new) :]


def mutants(file, member, within, rng):
    """Rewrites the file again and again. A `member` gets a new checksum, so that its parser sees the damage."""
    if not member:
        data = file.read_bytes()
        for _ in range(ROUNDS):
            yield file.write_bytes(mutated(data, within, rng))
        return
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(ROUNDS):
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, mutated(data, None, rng) if name.endswith(member) else data)
        yield None


def read_all(source):
    checkpoint = sx.open(source)
    for view in checkpoint.values():
        for part in view.parts.values() if view.format else [view]:
            if part.size < 1 << 20:  # strides of zero can make any size
                read_box(part)
    if source.name == "llama.gguf" and hasattr(checkpoint, "metadata"):
        sx.models.describe(as_transformers(checkpoint))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target", "within"), TARGETS)
def test_a_mutant_is_read_or_refused(tmp_path, name, target, within):
    source, (inside, _, member) = tmp_path / Path(name).name, target.partition(":")
    if name in WRITERS:
        WRITERS[name](source)
    else:
        (shutil.copytree if inside else shutil.copy)(FIXTURES / name, source)
    read_all(source)
    read = 0
    for _ in mutants(source / inside, member, within, random.Random(f"{name} {target}")):
        with warnings.catch_warnings(), contextlib.suppress(sx.ShardaxError):
            warnings.simplefilter("ignore")
            read_all(source)
            read += 1
    assert read < ROUNDS
