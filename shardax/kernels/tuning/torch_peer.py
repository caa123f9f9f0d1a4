"""Times PyTorch's 4-bit product. It is run as a script, by a Python that has PyTorch and needs no JAX.

python torch_peer.py DEVICE ROWS INPUTS OUTPUTS COPIES    prints the seconds for one product
"""

import statistics
import sys
import time
from collections.abc import Callable

_GROUP_SIZE = 64


def int4_product(device: str, rows: int, inputs: int, outputs: int, copies: int) -> Callable[[], None]:
    """Returns a function that multiplies by each of `copies` weights, and returns when that is done."""
    import torch

    aten = torch.ops.aten
    x = torch.randn(rows, inputs, dtype=torch.bfloat16, device=device)
    if device == "cpu":
        multiply = aten._weight_int4pack_mm_for_cpu
        codes = torch.randint(16, (outputs, inputs), dtype=torch.int32)
        words = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    else:
        multiply = aten._weight_int4pack_mm
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
        words = aten._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(inputs // _GROUP_SIZE, outputs, 2, dtype=torch.bfloat16, device=device)
    weights = [(words.clone(), _GROUP_SIZE, scales.clone()) for _ in range(copies)]

    def run() -> None:
        for weight in weights:
            multiply(x, *weight)
        if device != "cpu":
            torch.cuda.synchronize()

    return run


if __name__ == "__main__":
    rows, inputs, outputs, copies = map(int, sys.argv[2:])
    run = int4_product(sys.argv[1], rows, inputs, outputs, copies)
    times = []
    for _ in range(9):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    print(statistics.median(times) / copies)
