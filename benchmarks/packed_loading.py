"""Packed checkpoints: bytes on the device and load time against the file."""

import gc
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from loading import MODEL as GRANITE
from loading import plain_read

import shardax as sx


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


if __name__ == "__main__":
    load_costs()
