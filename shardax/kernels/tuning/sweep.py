"""The tilings that are worth trying, and timing a product with one of them or with a peer."""

import dataclasses
import functools
import importlib.util
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import BackendError
from shardax.kernels.dispatch import choose
from shardax.kernels.matmul import matmul
from shardax.kernels.mosaic.launcher import launch
from shardax.kernels.mosaic.limits import codes_of, fit_tiles, kernel_obstacle
from shardax.kernels.problems import Choice, Problem, Tiles
from shardax.kernels.table import TableRow
from shardax.kernels.trust.samples import random_packed, relative_error, tolerance
from shardax.quant.dense_values import dequantize
from shardax.quant.formats import Format
from shardax.quant.local_weight import local_weight
from shardax.quant.packed import PackedArray

_ROTATED_BYTES = 1 << 29  # several times any GPU's cache
_MOST_COPIES = 32


class _Sweep(NamedTuple):
    """The row counts to try a kernel for, and its largest tiles, each with the blocks for a core."""

    least_rows: int
    most_rows: float
    tilings: list[tuple[Tiles, int]]


_SWEEPS = {
    "decode": _Sweep(
        least_rows=1,
        most_rows=16,
        tilings=[
            (Tiles(16, 256, 128, 4, 2), 2),
            (Tiles(16, 128, 128, 6, 1), 3),
            (Tiles(16, 256, 64, 4, 2), 4),
            (Tiles(16, 128, 256, 8, 1), 1),
            (Tiles(16, 128, 128, 6, 2), 2),
        ],
    ),
    "prefill": _Sweep(
        least_rows=17,
        most_rows=1024,
        tilings=[
            (Tiles(64, 256, 256, 4), 1),
            (Tiles(64, 128, 256, 4), 1),
            (Tiles(64, 128, 128, 2), 2),
            (Tiles(32, 256, 128, 3, 2), 2),
        ],
    ),
    "hopper": _Sweep(
        least_rows=16,
        most_rows=math.inf,
        tilings=[
            (Tiles(128, 128, 256, 6), 1),
            (Tiles(128, 64, 256, 8), 1),
            (Tiles(128, 128, 128, 4), 2),
        ],
    ),
}


def candidates(problem: Problem, *, dry: bool = False) -> dict[Choice, TableRow]:
    """Returns the distinct choices worth trying for `problem`, with XLA last, and the entry that gives each."""
    architecture = problem.device.architecture
    codes = codes_of(problem.format)
    implementation = "interpret" if dry else "pallas"
    entries: dict[Choice, TableRow] = {}
    for kernel, sweep in _SWEEPS.items():
        if not sweep.least_rows <= problem.rows <= sweep.most_rows or kernel_obstacle(
            kernel, problem, interpret=dry
        ):
            continue
        tilings = sweep.tilings[:1] if dry else sweep.tilings
        for tiles, blocks in tilings:
            choice = Choice(implementation, kernel, fit_tiles(kernel, tiles, blocks, problem))
            entries.setdefault(choice, TableRow(kernel, tiles, blocks, architecture, codes))
    # XLA's loop over experts is not timed, so it must not win their products too.
    entries[choose(problem, "xla")] = TableRow("xla", architecture=architecture, codes=codes, grouped=False)
    return entries


def choice_seconds(problem: Problem, choice: Choice, dry: bool) -> float:
    """Returns the time of the product by `choice`. Raises `BackendError` if its result is wrong."""
    x, w = _operands(problem)
    expected = np.asarray(matmul(x.astype(jnp.float32), w, implementation="reference"))

    def product(x: jax.Array, w: PackedArray) -> jax.Array:
        if choice.tiles is None:
            return matmul(x, w, implementation=choice)
        # `matmul` would check the kernel in a process of its own, and this is one already.
        return launch(choice, x, [local_weight(w)], None, dtype=x.dtype)[0]

    seconds, y = _timed(product, x, w, dry)
    error = relative_error(y, expected)
    if error > tolerance(x.dtype):
        raise BackendError(f"the result is wrong by {error:.1e}")
    return seconds


@dataclasses.dataclass(frozen=True)
class Baselines:
    """The time to copy as many bytes as the weight has, and that of the product with a dense weight."""

    copy: float
    dense: float


def baseline_seconds(problem: Problem, dry: bool) -> Baselines:
    """Returns what a product's time is compared with."""
    x, w = _operands(problem)
    copy = w.nbytes / copy_bandwidth(dry)
    dense, _ = _timed(jnp.matmul, x, dequantize(w, x.dtype), dry)
    return Baselines(copy, dense)


def torch_seconds(problem: Problem, dry: bool) -> float | str:
    """Returns the time of PyTorch's 4-bit product, or why there is none."""
    python = os.environ.get("SHARDAX_PEERS_PYTHON")
    if not python and importlib.util.find_spec("torch"):
        python = sys.executable
    if not python:
        return "not installed"
    copies = _copies(problem.inputs * problem.outputs // 2, dry)
    sizes = (problem.rows, problem.inputs, problem.outputs, copies)
    script = str(Path(__file__).with_name("torch_peer.py"))
    command = [python, "-P", script, "cpu" if dry else "cuda", *map(str, sizes)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2]
    return float(done.stdout.split()[-1])


@functools.cache
def copy_bandwidth(dry: bool) -> float:
    """Returns the bytes a second that the device reads and writes in a plain pass over an array."""
    array = jnp.zeros(1 << (10 if dry else 27), jnp.uint32)
    flip = jax.jit(jnp.invert)
    flip(array).block_until_ready()
    return 2 * array.nbytes / _median_seconds(lambda: flip(array), dry)


def _timed(
    product: Callable[..., jax.Array], x: jax.Array, w: PackedArray | jax.Array, dry: bool
) -> tuple[float, jax.Array]:
    """Returns the seconds of one product, and its result. It rotates enough copies of `w` to defeat the cache."""
    weights = [jax.tree.map(jnp.copy, w) for _ in range(_copies(w.nbytes, dry))]
    run = jax.jit(lambda x, weights: [product(x, w) for w in weights])
    y = run(x, weights)[-1]
    return _median_seconds(lambda: run(x, weights), dry) / len(weights), y


def _copies(weight_bytes: int, dry: bool) -> int:
    return 1 if dry else min(_MOST_COPIES, max(4, _ROTATED_BYTES // weight_bytes))


def _median_seconds(run: Callable[[], object], dry: bool) -> float:
    """Returns the median time of `run`, which is queued several deep so that the device never waits for Python."""
    depth = 1 if dry else 8
    times = []
    for _ in range(1 if dry else 5):
        start = time.perf_counter()
        jax.block_until_ready([run() for _ in range(depth)])
        times.append((time.perf_counter() - start) / depth)
    return statistics.median(times)


def _operands(problem: Problem) -> tuple[jax.Array, PackedArray]:
    x = jax.random.normal(jax.random.key(0), (problem.rows, problem.inputs), problem.dtype)
    return x, _weight(problem.inputs, problem.outputs, problem.format)


@functools.lru_cache(maxsize=1)
def _weight(inputs: int, outputs: int, format: Format) -> PackedArray:
    return jax.device_put(random_packed((inputs, outputs), format))
