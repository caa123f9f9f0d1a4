"""`shardax fit`."""

import os
from typing import Any

import click

import shardax as sx
from shardax.cli import options
from shardax.limits import MAX_TOKENS
from shardax.quant.formats import Format

_COUNT = click.IntRange(1, MAX_TOKENS)


@click.command("fit")
@click.argument("source")
@click.option(
    "--gpus",
    required=True,
    help="Such as 8xH100. The kinds are L4, RTX4090, A100, A100-40GB, H100, H200, B200.",
)
@click.option("--tokens", type=_COUNT, required=True, help="In each row.")
@click.option(
    "--rows",
    type=_COUNT,
    default=1,
    show_default=True,
    help="For each GPU, or each group that shares its rows.",
)
@click.option("--packed", is_flag=True, help="The rows hold several sequences each.")
@click.option(
    "--split-rows", type=_COUNT, default=1, metavar="GPUS", help="Split each row over this many GPUs."
)
@click.option("--fp8", is_flag=True, help="The large products are in FP8.")
@click.option(
    "--optimizer",
    type=click.Choice(["adamw", "lion", "sgd", "adafactor", "muon"], case_sensitive=False),
    default="adamw",
    show_default=True,
)
@click.option(
    "--lora", type=click.IntRange(1, 1 << 16), metavar="RANK", help="Train adapters of this rank only."
)
@click.option(
    "--lora-targets",
    metavar="GLOB",
    multiple=True,
    default=["*_proj"],
    show_default=True,
    help="The layers that get adapters. It may be repeated.",
)
@options.quantize
@options.dtype
@options.config
@click.option(
    "--recompute",
    type=click.Choice(["offload", "full", "attention", "projections", "selective", "none"]),
    default="full",
    show_default=True,
    help="What the backward pass computes again.",
)
@click.option("--microbatches", type=_COUNT, default=1, help="Run each GPU's rows in this many parts.")
@click.option("--offload", type=click.Choice(["optimizer", "weights"]), help="Keep this in host memory.")
@click.option(
    "--overlap", is_flag=True, help="Compile with the XLA flags that overlap gathers with computing."
)
@click.option(
    "--search/--no-search",
    default=True,
    help="If it does not fit, compile up to three leaner jobs, or don't.",
)
@click.option(
    "--fastest", is_flag=True, help="Search recomputation, microbatches and mesh for the fastest job."
)
@click.option(
    "--time-limit",
    type=click.FloatRange(0),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="For --fastest.",
)
@options.revision
@options.as_json
def command(
    source: str,
    gpus: str,
    config: str | None,
    dtype: str | None,
    quantize: Format | None,
    as_json: bool,
    **job: Any,
) -> None:
    """Compile a training step for GPUs that are not here, and show its memory and estimated time.

    SOURCE may also be a config.json. No weight is read. The default layout is flat shards over all GPUs.

    \b
    Example:
      shardax fit config.json --gpus 8xH100 --rows 2 --tokens 8192 --fastest
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # the report says what XLA would log
    import jax

    from shardax.sizing.gpus import parse_gpus

    jax.config.update("jax_platforms", "cpu")  # so that a GPU that is here stays free
    gpu_count, _ = parse_gpus(gpus)
    chosen = options.model_options(config, gpu_count, dtype, quantize)
    report = sx.sizing.fit(source, gpus, **chosen, **job, progress=options.shows_progress())
    if as_json:
        options.print_json(report.as_dict())
    else:
        click.echo(sx.show(report).text)
