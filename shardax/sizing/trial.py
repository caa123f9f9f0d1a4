"""Trains a model of 1.1B parameters for a few steps on this machine's GPUs, with random weights and tokens.

It prints tokens a second, the share of peak FLOPs, and real beside predicted time and memory. It needs no network.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shardax.errors import ShardaxError
from shardax.layouts.kinds import Flat
from shardax.models.builders import create
from shardax.parallel.recompute import POLICIES
from shardax.sizing.decoder_fit import fit
from shardax.sizing.gpus import USABLE_SHARE, Gpu, kind_of
from shardax.sizing.jobs import Job
from shardax.sizing.model_flops import flops_per_token
from shardax.sizing.report import OLD_POOL_VARIABLE, POOL_VARIABLE, in_gib
from shardax.sizing.step_fit import overlap_options, report_of
from shardax.sizing.step_time import in_time
from shardax.sizing.xla_log import without_memory_complaints

_SETTINGS = ("tokens", "rows", "packed", "recompute", "overlap", "fp8")
_SEQUENCES_PER_PACKED_ROW = 4
MODEL = {
    "model_type": "llama",
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
}
_TINY = MODEL | {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 1 if the loss does not fall, 2 if it could not start."""
    parser = argparse.ArgumentParser(prog="python -m shardax.sizing.trial", description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="in each row")
    parser.add_argument("--rows", type=int, default=2, help="for each GPU")
    parser.add_argument("--steps", type=int, default=8, help="how many to time, after one that warms up")
    parser.add_argument("--packed", action="store_true", help="put four sequences in each row")
    parser.add_argument("--recompute", choices=list(POLICIES), default="full")
    parser.add_argument("--overlap", action="store_true", help="with the flags that overlap collectives")
    parser.add_argument("--fp8", action="store_true", help="multiply in FP8")
    parser.add_argument("--dry", action="store_true", help="rehearse without a GPU, on a tiny model")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}.")
    if jax.default_backend() != "gpu" and not options.dry:
        parser.error('JAX finds no GPU. Install ".[cuda]", or rehearse with --dry.')
    try:
        return _trial(options)
    except ShardaxError as error:
        parser.error(str(error))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        parser.error(
            f"The GPUs have too little free memory for {options.rows} rows of {options.tokens:,} tokens. Lower "
            f"--rows or --tokens, or stop what else uses them. XLA says: {str(error)[:200]}"
        )


def _trial(options: argparse.Namespace) -> int:
    """Trains, prints the figures, and returns the exit status."""
    devices = jax.local_devices()
    config = _TINY if options.dry else MODEL
    gpu = kind_of(devices[0].device_kind)
    on_gpu = devices[0].platform == "gpu"
    settings = {name: getattr(options, name) for name in _SETTINGS}
    kind = gpu.name if gpu else "H100"  # a job must name a known kind, though the step runs on any device
    job = Job(gpus=f"{len(devices)}x{kind}", **settings)
    mesh = jax.sharding.Mesh(np.array(devices), ("fsdp",))
    with jax.set_mesh(mesh):
        model = create(config, mesh=mesh, layouts=Flat("fsdp"))
        state = job.placed(job.with_optimizer(model), mesh)
        model = state["model"]
        optimizer = state["optimizer"]
        batch = _random_batch(job.abstract_batch(model, mesh), model.architecture.vocab)
        print(f"{len(devices)} x {devices[0].device_kind}; {job.rows} rows of {job.tokens:,} tokens on each")
        print(f"Attention: {model.explain_attention(packed=job.packed, dtype=jnp.bfloat16)}", flush=True)
        lowered = job.step(batch["tokens"]).lower(model, optimizer, batch)
        compiler_options = overlap_options() if job.overlap and on_gpu else {}
        with without_memory_complaints():
            step = lowered.compile(compiler_options)
        losses = []
        seconds = []
        for _ in range(1 + options.steps):
            start = time.perf_counter()
            model, optimizer, loss = jax.block_until_ready(step(model, optimizer, batch))
            seconds.append(time.perf_counter() - start)
            losses.append(float(loss))

    real_seconds = statistics.median(seconds[1:])
    speed = job.rows * job.tokens / real_seconds
    print(f"Loss: {losses[0]:.3f} to {losses[-1]:.3f} in {options.steps} steps")
    print(f"Speed: {speed * len(devices):,.0f} tokens a second, {speed:,.0f} for each device")
    sequence_length = job.tokens // _SEQUENCES_PER_PACKED_ROW if job.packed else job.tokens
    print(f"Work: {_work(speed * flops_per_token(model, sequence_length), gpu)}")
    print(f"Memory, real: {_peak_memory(devices)}")
    compiled = report_of(step, (model, optimizer, batch), job.gpus)
    print(f"Memory, by the compiler for this device: {in_gib(compiled.bytes_per_device)}", flush=True)
    print(f"Time of a step, real: {in_time(real_seconds)}", flush=True)
    if gpu is not None:
        predicted = fit(config, job.gpus, search=False, **settings)
        error = predicted.time.seconds / real_seconds - 1
        print(f"Time of a step, predicted by `shardax fit`: {in_time(predicted.time.seconds)} ({error:+.0%})")
        print(f"Memory, predicted by `shardax fit` for {job.gpus}: {in_gib(predicted.bytes_per_device)}")
    return 0 if losses[-1] < losses[0] else 1


def _work(flops: float, gpu: Gpu | None) -> str:
    """Describes one device's FLOPs a second, and their share of its peak."""
    achieved = f"{flops / 1e12:.3g} TFLOP/s for each device"
    if gpu is None:
        return f"{achieved}; the peak is not known"
    return f"{achieved}; {flops / gpu.teraflops / 1e12:.1%} of {gpu.teraflops}"


def _peak_memory(devices: Sequence[jax.Device]) -> str:
    """Describes the most memory that any of the devices has used."""
    peaks = []
    for device in devices:
        stats = device.memory_stats() or {}
        peaks.append(stats.get("peak_bytes_in_use", 0))
    if not all(peaks):
        return "this device does not tell"
    return in_gib(max(peaks))


def _random_batch(like: dict[str, jax.ShapeDtypeStruct], vocab: int) -> dict[str, jax.Array]:
    rows, length = like["tokens"].shape
    ids = np.random.default_rng(0).integers(0, vocab, (rows, length + 1), np.int32)
    segments_of_row = np.arange(length, dtype=np.int32) * _SEQUENCES_PER_PACKED_ROW // length
    segments = np.tile(segments_of_row, (rows, 1))
    values = {"tokens": ids[:, :-1], "targets": ids[:, 1:], "segment_ids": segments}
    return {name: jax.device_put(values[name], shape.sharding) for name, shape in like.items()}


if __name__ == "__main__":
    if not os.environ.get(OLD_POOL_VARIABLE):
        os.environ.setdefault(POOL_VARIABLE, str(USABLE_SHARE))
    sys.exit(main())
