"""Packed products on the CPU, beside dense ones, PyTorch's int4 and MLX.

The contenders of each table take turns, so that a busy machine slows them alike, and each figure is a
median. PyTorch and MLX run in the Python that SHARDAX_PEERS_PYTHON names, if it is set.
"""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from machine import cpu_kind

import shardax as sx
from shardax.kernels.trust.samples import random_packed
from shardax.quant.formats import FP8, MXFP8, NF4, NVFP4, Integer

WIDTH, ROUNDS, TURN_SECONDS = 4096, 7, 0.04
SMOL_LAYER = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
OTHER_FORMATS = [sx.Int8(), sx.MXFP4(), *(sx.Affine(bits, 64) for bits in (2, 3, 5, 6, 8))]
OTHER_FORMATS += [Integer(4, 128, symmetric=False), NVFP4(), MXFP8(), FP8(128), NF4()]


def packed(shape, format=None):
    return jax.device_put(random_packed(shape, format or sx.Affine(4, 64)))


def inputs(rows, width, dtype):
    return jnp.asarray(np.random.default_rng(0).standard_normal((rows, width)).astype(dtype))


def contender(function, *operands):
    """A function that runs for one turn and returns its times."""
    compiled = jax.jit(function).lower(*operands).compile()

    def turn():
        times = []
        while sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            compiled(*operands).block_until_ready()
            times.append(time.perf_counter() - start)
        return times

    turn()
    return turn


def peer_turn(process, library, rows):
    print(library, rows, WIDTH, TURN_SECONDS, file=process.stdin, flush=True)
    times = json.loads(process.stdout.readline())
    time.sleep(TURN_SECONDS)  # its threads spin for a while after their work
    return times


def race(contenders):
    """Median milliseconds by name."""
    times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, turn in contenders.items():
            times[name] += turn()
    return {name: 1e3 * statistics.median(found) for name, found in times.items()}


def four_bits(peers):
    w = packed((WIDTH, WIDTH))
    dense = sx.dequantize(w, jnp.float32)
    print(f"4-bit affine, groups of 64, {WIDTH}×{WIDTH}: time, and how many times faster shardax is")
    for rows in (1, 16, 256):
        x = inputs(rows, WIDTH, np.float32)
        contenders = {
            "shardax, bfloat16 x": contender(sx.matmul, x.astype(jnp.bfloat16), w),
            "shardax, float32 x": contender(sx.matmul, x, w),
            "dequantize, then dot": contender(lambda x, w: x @ sx.dequantize(w, jnp.float32), x, w),
            "dense float32": contender(jnp.matmul, x, dense),
        }
        if peers:
            contenders["PyTorch int4"] = functools.partial(peer_turn, peers, "torch", rows)
        if peers and rows <= 16:
            contenders["MLX"] = functools.partial(peer_turn, peers, "mlx", rows)
        times = race(contenders)
        for name, found in times.items():
            print(f"  {rows:3} rows  {name:22}{found:8.2f} ms {found / times['shardax, bfloat16 x']:7.2f}×")


def other_formats():
    x = inputs(1, WIDTH, jnp.bfloat16)
    dense = jnp.ones((WIDTH, WIDTH), jnp.float32)
    contenders = {
        "dense float32": contender(jnp.matmul, x.astype(jnp.float32), dense),
        "dense bfloat16": contender(sx.matmul, x, dense.astype(jnp.bfloat16)),
    }
    contenders |= {
        str(format): contender(sx.matmul, x, packed(dense.shape, format)) for format in OTHER_FORMATS
    }
    times = race(contenders)
    print("One row: time, and how many times faster than dense float32")
    for name, found in times.items():
        print(f"  {name:50}{found:8.2f} ms {times['dense float32'] / found:7.2f}×")


def smol_products(x, layers, head):
    def normed(x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))

    for query, key, value, output, gate, up, down in layers:
        h = normed(x)
        x += sx.matmul(sx.matmul(h, query) * jnp.tile(sx.matmul(h, key) + sx.matmul(h, value), 3), output)
        h = normed(x)
        x += sx.matmul(jax.nn.silu(sx.matmul(h, gate)) * sx.matmul(h, up), down)
    return sx.matmul(normed(x), head)


def whole_model():
    weights = [[packed(shape) for shape in SMOL_LAYER] for _ in range(30)], packed((576, 49152))
    contenders, compiling = {}, {}
    for name, dtype in (
        ("4-bit", jnp.bfloat16),
        ("dense bfloat16", jnp.bfloat16),
        ("dense float32", jnp.float32),
    ):
        dense = functools.partial(sx.dequantize, dtype=dtype)
        operands = (
            weights
            if name == "4-bit"
            else jax.tree.map(dense, weights, is_leaf=lambda w: hasattr(w, "words"))
        )
        start = time.perf_counter()
        contenders[name] = contender(smol_products, inputs(1, 576, dtype), *jax.block_until_ready(operands))
        compiling[name] = time.perf_counter() - start
    times = race(contenders)
    print("SmolLM2's 211 products in one jit, one row: time, how many times faster 4-bit is, compile time")
    for name, found in times.items():
        print(f"  {name:22}{found:8.2f} ms {found / times['4-bit']:7.2f}× {compiling[name]:6.1f} s")


def experts():
    contenders = {}
    for present, chosen in (16, 8), (128, 8), (128, 32):
        sizes = jnp.asarray((np.arange(present) % (present // chosen) == 0).astype(np.int32))
        x, w = inputs(chosen, 1024, jnp.bfloat16), packed((present, 1024, 512))
        for kind, weight in ("4-bit", w), ("dense bfloat16", sx.dequantize(w)):
            contenders[f"{kind}, {chosen} of {present}"] = contender(
                sx.kernels.grouped_matmul, x, weight, sizes
            )
    print("Experts of 1024×512, one row for each that is chosen")
    for name, found in sorted(race(contenders).items()):
        print(f"  {name:30}{found:8.2f} ms")


def main():
    jax.config.update("jax_platforms", "cpu")
    print(f"jax {jax.__version__}, {cpu_kind()}")
    with contextlib.ExitStack() as stack:
        peers = None
        if python := os.environ.get("SHARDAX_PEERS_PYTHON"):
            command = [python, "-P", Path(__file__).with_name("matmul_peer.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            peers = stack.enter_context(subprocess.Popen(command, **pipes))
        else:
            print("SHARDAX_PEERS_PYTHON is not set, so PyTorch and MLX are left out.")
        four_bits(peers)
    other_formats()
    whole_model()
    experts()


if __name__ == "__main__":
    main()
