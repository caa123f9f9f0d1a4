"""Timing one product under every candidate kernel and tiling, and beside its peers."""

import dataclasses
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardax.kernels.matmul import matmul
from shardax.kernels.mosaic.limits import codes_of, fitted, obstacle
from shardax.kernels.problems import Choice, Problem, Tiles
from shardax.kernels.table import TableRow
from shardax.kernels.tuning.samples import random_packed, relative_error, tolerance
from shardax.quant.dense_values import dequantize
from shardax.quant.formats import Format
from shardax.quant.packed import PackedArray

_ROTATED_BYTES = 1 << 29  # several times any GPU's cache
_MOST_COPIES = 32
_DECODE = ((64, 512, 4), (64, 512, 8), (128, 512, 4), (64, 256, 8), (128, 256, 6), (128, 128, 12))
_HOPPER_FEW = ((128, 5, 2), (128, 4, 4), (128, 8, 1), (64, 6, 3), (64, 4, 6), (256, 4, 2))
_HOPPER_MANY = ((128, 256, 3), (256, 128, 2), (128, 128, 4), (64, 256, 4), (64, 128, 3))


@dataclasses.dataclass(frozen=True)
class Trial:
    """A table entry, and its time for one product; or None, and what went wrong."""

    entry: TableRow
    choice: Choice
    seconds: float | None
    failure: str = ""


def candidates(problem: Problem) -> list[TableRow]:
    """The entries worth trying for `problem`, with XLA last."""
    found = []
    if problem.rows <= (4 if problem.device.architecture == 90 else 16):
        found += [TableRow("decode", Tiles(4, step, width), blocks) for step, width, blocks in _DECODE]
    if problem.rows <= 64:
        found += [
            TableRow("hopper", Tiles(64, 128, width, stages), blocks) for width, stages, blocks in _HOPPER_FEW
        ]
    else:
        found += [TableRow("hopper", Tiles(rows, 128, width, stages)) for rows, width, stages in _HOPPER_MANY]
    limits: dict[str, Any] = {"architecture": problem.device.architecture, "codes": codes_of(problem.format)}
    return [dataclasses.replace(entry, **limits) for entry in (*found, TableRow("xla"))]


class Sweep:
    """One problem's operands on the device, with enough copies of the weight to defeat the cache.

    With `dry`, the kernels run in the interpreter, and only the first candidate of each is tried.
    """

    def __init__(self, problem: Problem, *, dry: bool = False) -> None:
        self.problem, self.dry = problem, dry
        self.x = jax.random.normal(jax.random.key(0), (problem.rows, problem.inputs), problem.dtype)
        self.w = _weight(problem.inputs, problem.outputs, problem.format)
        self.weights = self._rotation(self.w)
        self.expected = np.asarray(matmul(self.x.astype(jnp.float32), self.w, implementation="reference"))

    def trials(self) -> Iterator[Trial]:
        """Checks and times each distinct candidate that can run here."""
        seen: set[Any] = set()
        for entry in candidates(self.problem):
            choice = Choice("xla", "fused" if self.problem.rows <= 4 else "blocked")
            if entry.tiles is not None:
                if obstacle(entry.kernel, self.problem, interpret=self.dry):
                    continue
                tiles = fitted(entry.kernel, entry.tiles, entry.blocks_a_core, self.problem)
                choice = Choice("interpret" if self.dry else "pallas", entry.kernel, tiles)
            if (key := choice.kernel if self.dry else choice) not in seen:
                seen.add(key)
                yield self._trial(entry, choice)

    def dense_seconds(self) -> float:
        """The time of the same product with a dense weight."""
        return self._timed(jnp.matmul, self._rotation(dequantize(self.w, self.x.dtype)))[0]

    def torch_seconds(self) -> float | str:
        """The time of PyTorch's 4-bit product, or why there is none."""
        python = os.environ.get("SHARDAX_PEERS_PYTHON") or (
            importlib.util.find_spec("torch") and sys.executable
        )
        if not python:
            return "not installed"
        sizes = (self.problem.rows, self.problem.inputs, self.problem.outputs, len(self.weights))
        script = str(Path(__file__).with_name("torch_peer.py"))
        command = [python, "-P", script, "cpu" if self.dry else "cuda", *map(str, sizes)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        return done.stderr.strip().rpartition("\n")[2] if done.returncode else float(done.stdout.split()[-1])

    def _trial(self, entry: TableRow, choice: Choice) -> Trial:
        try:
            seconds, y = self._timed(functools.partial(matmul, implementation=choice), self.weights)
        except Exception as error:  # one bad tiling must not end the sweep
            return Trial(entry, choice, None, f"{type(error).__name__}: {error}")
        found = relative_error(y, self.expected)
        wrong = found > tolerance(self.x.dtype)
        return Trial(entry, choice, None, f"wrong by {found:.1e}") if wrong else Trial(entry, choice, seconds)

    def _rotation(self, w: Any) -> list[Any]:
        copies = 1 if self.dry else min(_MOST_COPIES, max(4, _ROTATED_BYTES // w.nbytes))
        return [jax.tree.map(jnp.copy, w) for _ in range(copies)]

    def _timed(self, product: Callable[..., jax.Array], weights: Sequence[Any]) -> tuple[float, jax.Array]:
        run = jax.jit(lambda x, weights: [product(x, w) for w in weights])
        y = run(self.x, weights)[-1]
        return seconds_of(lambda: run(self.x, weights), dry=self.dry) / len(weights), y


def seconds_of(run: Callable[[], Any], *, dry: bool) -> float:
    """The median time of `run`, queued several deep so that the device never waits for Python."""
    depth, times = 1 if dry else 8, []
    for _ in range(1 if dry else 5):
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(depth)])
        times.append((time.perf_counter() - start) / depth)
    return statistics.median(times)


def copy_bandwidth(*, dry: bool) -> float:
    """Bytes a second that the device reads and writes in a plain pass over an array."""
    array, flip = jnp.zeros(1 << (10 if dry else 27), jnp.uint32), jax.jit(jnp.invert)
    flip(array).block_until_ready()
    return 2 * array.nbytes / seconds_of(lambda: flip(array), dry=dry)


@functools.lru_cache(maxsize=1)
def _weight(inputs: int, outputs: int, format: Format) -> PackedArray:
    return jax.device_put(random_packed((inputs, outputs), format))
