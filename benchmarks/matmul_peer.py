"""The PyTorch and MLX side of matmul.py, which runs it with the peers' Python.

For each line `LIBRARY ROWS WIDTH SECONDS` that it reads, it prints the times of 4-bit products as JSON.
"""

import functools
import json
import runpy
import sys
import time
from pathlib import Path

import mlx.core as mx

TORCH = runpy.run_path(str(Path(__file__).parents[1] / "shardax" / "kernels" / "tuning" / "torch_peer.py"))


@functools.cache
def product(library, rows, width):
    if library == "torch":
        return TORCH["int4_product"]("cpu", rows, width, width, 1)
    x = mx.random.normal((rows, width)).astype(mx.bfloat16)
    words = mx.random.randint(0, 2**31 - 1, (width, width // 8)).astype(mx.uint32)
    scales = mx.random.normal((width, width // 64)).astype(mx.bfloat16)
    mx.eval(x, words, scales)
    return lambda: mx.eval(mx.quantized_matmul(x, words, scales, scales, group_size=64, bits=4))


for line in sys.stdin:
    library, rows, width, seconds = line.split()
    run, times = product(library, int(rows), int(width)), []
    while sum(times) < float(seconds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    print(json.dumps(times), flush=True)
