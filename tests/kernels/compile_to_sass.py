"""Compiles for one GPU architecture without a device, and prints a JSON line for each program.

    python -m tests.kernels.compile_to_sass 90 JOB DUMP_FOLDER

ptxas cannot serve two architectures in one process, so the tests run this once for each.
"""

import collections
import dataclasses
import functools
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
from shardax.kernels.experts.dense_experts import ExpertsCase
from shardax.kernels.joint_matmul import matmul_together
from shardax.kernels.mosaic import launcher, pallas_launch
from shardax.kernels.problems import Device, Problem
from shardax.kernels.trust.samples import (
    exact_product,
    exact_values,
    random_packed,
    relative_error,
    tolerance,
)
from shardax.kernels.tuning.checks import PRODUCT_CASES
from shardax.kernels.tuning.sweep import candidates
from shardax.models.generate import compiled_steps
from shardax.models.generate.sampler import Sampler
from shardax.models.layers.cache import CacheSpace
from tests.kernels.budgets import FORMATS, ROWS, STEP_BATCHES, STEP_CONFIGS
from tests.kernels.mosaic_products import mosaic_products

SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
INPUTS, OUTPUTS, CORES = 8192, 28672, 132
# These share the pipe for integer logic, which takes half as many threads a clock as are issued.
INTEGER_PIPE = re.compile(r"LOP3|SHF|PRMT|F?SEL|IADD3?|LEA|ISETP|PLOP3|MOV|\w*MNMX2?|VIADD|F2FP|SGXT")
NOT_LAUNCHED = {"parameter", "bitcast", "get-tuple-element", "tuple", "constant", "opt-barrier"}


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


class AbsentGpu:
    def __init__(self, architecture, dump):
        os.environ.update(MOSAIC_GPU_DUMP_TO=str(dump), MOSAIC_GPU_DUMP_PTXAS="1")
        self.architecture, self.dump, self.devices = architecture, dump, absent_gpus(architecture)

    def compile(self, function, operands, mesh=None, **options):
        """The executable, and by suffix the files that Mosaic wrote for its kernels."""
        if mesh is None:
            mesh = jax.sharding.Mesh(self.devices[:1], ("tp",))
            operands = placed(operands, mesh)
        with jax.default_device(self.devices[0]), jax.set_mesh(mesh):
            compiled = jax.jit(function, **options).lower(*operands).compile()
        files = collections.defaultdict(list)
        for path in self.dump.iterdir():
            files[path.suffix].append(path.read_text(errors="replace"))
            path.unlink()
        return compiled, files

    def report(self, name, function, *operands, choice=None, mesh=None, **options):
        """With `choice`, its inner loop is measured too."""
        compiled, files = self.compile(function, operands, mesh, **options)
        text, log = compiled.as_text(), "".join(files[".ptxas"])
        found = {
            "name": name,
            "launches": launches(text),
            "collectives": re.findall(r" (all-gather|all-reduce|all-to-all)(?:-start)?\(", text),
            "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
            "spills": list(map(int, re.findall(r"(\d+) bytes spill", log))),
            "warnings": re.findall(r"C75\d\d.*", log),
        }
        if choice and choice.tiles:
            (sass,) = (sass for sass in files[".sass_ctrl"] if "MMA" in sass)
            loop = inner_loop(sass)
            weights = choice.tiles.inputs // (1 if choice.kernel == "hopper" else choice.tiles.splits)
            opcodes = [re.match(r"(?:@\S+ )?(\w+)", line)[1] for line in loop]
            found |= {
                "kernel": choice.kernel,
                "instructions": len(loop) / weights,
                "integer": sum(bool(INTEGER_PIPE.fullmatch(opcode)) for opcode in opcodes) / weights,
                "opcodes": sorted(set(opcodes)),
                "products_left_running": [int(n, 16) for n in re.findall(r"gsb0, (0x\w+)", "\n".join(loop))],
                "registers": max(map(int, re.findall(r"Used (\d+) reg", log))),
                "hands_over_registers": "USETMAXREG" in sass,
            }
        print(json.dumps(found), flush=True)


def launches(text):
    """What each instruction of the program's entry launches."""
    found = []
    for line in text[text.index("\nENTRY") :].splitlines():
        opcode = re.match(r"\s+(?:ROOT )?\S+ = (?:\(.*?\)|\S+) ([\w-]+)\(", line)
        if opcode and opcode[1] not in NOT_LAUNCHED:
            found.append("kernel" if 'custom_call_target="mosaic_gpu' in line else opcode[1])
    return found


def inner_loop(sass):
    """The instructions of the shortest loop that holds the most tensor-core products."""
    lines, labels, loops = [], {}, []
    for label, line in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.*)", sass, re.MULTILINE):
        labels[label] = len(lines)
        lines += [line] if line else []
        if (branch := re.search(r"BRA.*(\.L_x_\d+)", line)) and branch[1] in labels:
            loops.append(lines[labels[branch[1]] :])
    loops = [loop for loop in loops if not any("EXIT" in line for line in loop)]
    return max(loops, key=lambda loop: (sum(bool(re.search(r"HG?MMA", line)) for line in loop), -len(loop)))


def placed(tree, mesh, *spec):
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def abstract(shape, format, scale_dtype=jnp.bfloat16):
    column = random_packed((shape[-2], 1), format, scale_dtype)
    return jax.tree.map(
        lambda part: jax.ShapeDtypeStruct((*shape[:-2], len(part), shape[-1]), part.dtype), column
    )


def rows_of(rows, inputs=INPUTS, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct((rows, inputs), dtype)


def formats(gpu):
    """What the table gives each format at full size."""
    for name, (format, dtype, scale_dtype) in FORMATS.items():
        w = abstract((INPUTS, OUTPUTS), format, scale_dtype)
        for rows in ROWS[gpu.architecture]:
            x = rows_of(rows, dtype=dtype)
            with jax.default_device(gpu.devices[0]):
                choice = sx.kernels.explain(x, w)
            gpu.report(f"{name}, {rows} rows", sx.matmul, x, w, choice=choice)


def uses(gpu):
    """Experts, odd shapes, the tuner's tiles, a mesh, and the paths without a kernel."""
    w, sizes = abstract((INPUTS, OUTPUTS), sx.Affine()), jax.ShapeDtypeStruct((32,), np.int32)
    for rows in (4, 4096):
        experts = abstract((32, 2880, 2880), sx.MXFP4())
        gpu.report(f"experts, {rows} rows", sx.kernels.grouped_matmul, rows_of(rows, 2880), experts, sizes)
    gpu.report("odd outputs", sx.matmul, rows_of(1, 1024), abstract((1024, 49155), sx.Affine()))
    gpu.report("float32", sx.matmul, rows_of(16, dtype=jnp.float32), w)
    three = [abstract((4096, outputs), sx.Affine()) for outputs in (4096, 1024, 1024)]
    gpu.report("together", matmul_together, rows_of(1, 4096), three)
    for rows in (16, 64):
        problem = Problem(
            rows,
            INPUTS,
            OUTPUTS,
            np.dtype(jnp.bfloat16),
            Device("gpu", gpu.architecture, CORES),
            w.format,
            64,
        )
        for choice in filter(lambda choice: choice.tiles, candidates(problem)):
            product = functools.partial(sx.matmul, implementation=choice)
            gpu.report(f"candidate {choice.tiles}", product, rows_of(rows), w, choice=choice)
    in_xla = functools.partial(sx.matmul, implementation="xla")
    for rows in (4, 256):
        gpu.report(f"xla, {rows} rows", in_xla, rows_of(rows), abstract((INPUTS, OUTPUTS), sx.Affine(6, 64)))
    gpu.report("xla, gradient", lambda x, w: in_xla(x, w.T), rows_of(256, OUTPUTS), w)
    two = jax.sharding.Mesh(gpu.devices, ("tp",))
    w, x = placed(abstract((4096, 1024), sx.Affine()), two, "tp"), placed(rows_of(16, 4096), two, None, "tp")
    gpu.report("split inputs", sx.matmul, x, w.with_parts(w.parts(), w.words.sharding), mesh=two)


def dense_experts(gpu):
    """The order of the products, waits, barriers and loads in each of the Hopper kernels for dense experts."""
    case = ExpertsCase("bfloat16", 640, 256)
    _, files = gpu.compile(functools.partial(case.by_kernel, interpret=False), case.operands())
    steps = r"wgmma\.commit_group|wgmma\.wait_group\S* \d|bar\.sync|cp\.async\.bulk\.tensor\.\dd\.shared"
    for index, text in enumerate(files[".ptx"]):
        print(json.dumps({"name": index, "steps": re.findall(steps, text)}), flush=True)


def steps(gpu):
    """The whole decode step of 4-bit models of one and of two layers, with room for 8,192 tokens a sequence."""
    for name, config in STEP_CONFIGS.items():
        for layers in (1, 2):
            model = sx.models.abstract(config | {"num_hidden_layers": layers}, quantize=sx.Affine())
            leaves, structure = jax.tree.flatten(model)
            step = compiled_steps._compiled_step(
                structure, ((None, None),) * layers, None, None, ()
            ).__wrapped__
            for batch in STEP_BATCHES:
                pages = compiled_steps.abstract_state(
                    model.layers[0], CacheSpace(model.cache, model.dtype, np.ones(batch, int), 8192)
                )
                rows, index = (jax.ShapeDtypeStruct(shape, np.int32) for shape in [(batch,), ()])
                operands = leaves, [pages] * layers, rows, rows, Sampler(), index
                gpu.report(f"{name}, {layers} layers, {batch} rows", step, *operands, donate_argnums=1)


def emitted(gpu):
    """Emulates the whole module that goes to ptxas, for every check, and for Mosaic's own products."""

    def compiled_first(choice, kernel, operands, results):
        arrays = jax.tree.leaves(operands)
        if kernel not in modules:  # Mosaic would not write it out again
            _, files = gpu.compile(lambda *arrays: pallas_launch.on_gpu(kernel, arrays, results), arrays)
            (modules[kernel],) = files[".ptx"]
        return run(choice, dataclasses.replace(kernel, text=modules[kernel]), operands, results)

    modules = {}
    run, launcher._run = launcher._run, compiled_first
    for case in PRODUCT_CASES:
        if case.tiles and (case.kernel == "hopper") == (gpu.architecture == 90):
            operands = case.operands()
            (y,) = case.by_kernel(*jax.device_put(operands), interpret=True)
            x, (w,), sizes = operands
            error = relative_error(y, exact_product(x, exact_values(w), sizes))
            print(
                json.dumps({"name": str(case), "error": error, "allowed": tolerance(case.dtype)}), flush=True
            )
    for name, error in mosaic_products(gpu) if gpu.architecture == 90 else ():
        print(json.dumps({"name": name, "error": error, "allowed": tolerance(np.float32)}), flush=True)


if __name__ == "__main__":
    job = {job.__name__: job for job in (formats, uses, dense_experts, steps, emitted)}[sys.argv[2]]
    job(AbsentGpu(int(sys.argv[1]), Path(sys.argv[3])))
