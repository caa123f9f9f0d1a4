"""`shardax quality`."""

import dataclasses
from pathlib import Path

import click

import shardax as sx
from shardax.cli import options


@click.command("quality")
@click.argument("dense")
@click.argument("packed")
@click.argument("text", type=click.Path(exists=True, dir_okay=False))
@click.option(
    "--picture", metavar="FILE", type=click.Path(dir_okay=False), help="Also draw the report, as SVG."
)
@options.config
@options.dtype
@options.as_json
def command(
    dense: str,
    packed: str,
    text: str,
    picture: str | None,
    config: str | None,
    dtype: str | None,
    as_json: bool,
) -> None:
    """Score the quantized language model PACKED against DENSE on TEXT, and show which layers cost most.

    \b
    Example:
      shardax quality HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf held-out.txt --picture smol.svg
    """
    if picture is not None and Path(picture).suffix.lower() != ".svg":
        raise click.UsageError(f"--picture is written as SVG, but {picture} does not end in .svg.")
    if picture is not None and not Path(picture).parent.is_dir():
        raise click.UsageError(f"--picture is to be in {Path(picture).parent}, which is no folder.")
    chosen = options.model_options(config, None, dtype, None)
    chosen.pop("quantize", None)
    progress = options.shows_progress()
    original = sx.load_pretrained(dense, progress=progress, **chosen)
    chosen["dtype"] = original.dtype
    quantized = sx.load_pretrained(packed, progress=progress, **chosen)
    report = sx.quality(original, quantized, text, progress=progress)
    if picture is not None:
        Path(picture).write_text(sx.show(report).html, encoding="utf-8")
    if as_json:
        options.print_json(dataclasses.asdict(report))
    else:
        click.echo(sx.show(report).text)
