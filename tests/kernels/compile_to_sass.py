"""Compiles the GPU kernels for one architecture without a device, and prints a JSON line for each.

    python compile_to_sass.py 90 DUMP_FOLDER

ptxas cannot serve two architectures in one process, so the tests run this once for each.
"""

import json
import os
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import shardax as sx
from shardax.kernels.mosaic.limits import fitted, obstacle
from shardax.kernels.problems import Choice, Device, Problem
from shardax.kernels.tuning.checks import CASES
from shardax.kernels.tuning.sweep import candidates
from shardax.quant.formats import Integer
from shardax.quant.quantizer import abstract_packed

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
FORMATS = (sx.Affine(), sx.Affine(8, 32), Integer(4, 128, symmetric=False), sx.Int8(), sx.MXFP4())
INPUTS, OUTPUTS, CORES = 8192, 28672, 132


def absent_gpus(architecture):
    extension = "feature_extension: ACCELERATED_FEATURES" if architecture >= 90 else ""
    config = f"""
    gpu_device_info {{
      threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
      shared_memory_per_block: 49152 shared_memory_per_block_optin: {SHARED_BYTES[architecture]}
      shared_memory_per_core: {SHARED_BYTES[architecture] + 1024}
      registers_per_core_limit: 65536 registers_per_block_limit: 65536 core_count: {CORES} fpus_per_core: 128
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
      device_memory_size: 84942979072
      cuda_compute_capability {{ major: {architecture // 10} minor: {architecture % 10} {extension} }}
    }}
    platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "absent"
    """
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x2").devices


def products(architecture):
    """Yields a name, a function and its operands: the checks, the table's choices and the sweep's."""
    for case in CASES:
        if case.tiles and (case.kernel == "decode" or architecture == 90):
            yield str(case), case.product(case.choice()), case.operands()
    hopper = architecture == 90
    for format in FORMATS:
        for dtype in (jnp.bfloat16, jnp.float16):
            w = abstract_packed((INPUTS, OUTPUTS), jnp.bfloat16, format)
            for rows in (1, 16, 64, 1024) if hopper else (1, 16) if dtype == jnp.bfloat16 else ():
                x = jax.ShapeDtypeStruct((rows, INPUTS), dtype)
                yield f"{format} {x.dtype} {rows} rows", sx.matmul, (x, w)
    experts, sizes = abstract_packed((32, 2880, 2880), jnp.bfloat16, sx.MXFP4()), np.zeros(32, np.int32)
    for rows in (4, 256, 4096) if hopper else (4, 256):
        x = jax.ShapeDtypeStruct((rows, 2880), jnp.bfloat16)
        yield f"experts, {rows} rows", sx.kernels.grouped_matmul, (x, experts, sizes)
    for rows in (4, 1024) if hopper else ():
        problem = Problem(
            rows, INPUTS, OUTPUTS, np.dtype(jnp.bfloat16), Device("gpu", 90, CORES), sx.Affine(), 64
        )
        operands = (
            jax.ShapeDtypeStruct((rows, INPUTS), jnp.bfloat16),
            abstract_packed((INPUTS, OUTPUTS), jnp.bfloat16, sx.Affine()),
        )
        for entry in candidates(problem):
            if entry.tiles and not obstacle(entry.kernel, problem):
                choice = Choice(
                    "pallas", entry.kernel, fitted(entry.kernel, entry.tiles, entry.blocks_a_core, problem)
                )
                yield (
                    f"candidate {choice.tiles}",
                    lambda x, w, c=choice: sx.matmul(x, w, implementation=c),
                    operands,
                )


def report(name, function, operands, mesh, dump):
    with jax.set_mesh(mesh):
        text = jax.jit(function).lower(*operands).compile().as_text()
    log, sass = ("".join(path.read_text() for path in dump.glob(glob)) for glob in ("*.ptxas", "*.sass*"))
    for path in dump.iterdir():
        path.unlink()
    found = {
        "name": name,
        "launches": text.count('custom_call_target="mosaic_gpu'),
        "gathers": len(re.findall(r"all-gather(?:-start)?\(", text)),
        "registers": [int(count) for count in re.findall(r"Used (\d+) registers", log)],
        "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        "serialized": "serialized" in log,
        "instructions": sorted(set(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][A-Z0-9]+)", sass))),
    }
    print(json.dumps(found), flush=True)


def placed(tree, mesh, *spec):
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def main(architecture, dump):
    os.environ.update(MOSAIC_GPU_DUMP_TO=str(dump), MOSAIC_GPU_DUMP_PTXAS="1")
    devices = absent_gpus(architecture)
    one, two = (jax.sharding.Mesh(devices[:count], ("tp",)) for count in (1, 2))
    with jax.default_device(devices[0]):
        for name, function, operands in products(architecture):
            report(name, function, placed(operands, one), one, dump)
        w = placed(abstract_packed((4096, 1024), jnp.bfloat16, sx.Affine()), two, "tp")
        x = placed(jax.ShapeDtypeStruct((16, 4096), jnp.bfloat16), two, None, "tp")
        report("split inputs", sx.matmul, (x, w.with_parts(w.parts(), w.words.sharding)), two, dump)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
