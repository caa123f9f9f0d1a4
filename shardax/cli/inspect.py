"""`shardax inspect`."""

import click

import shardax as sx
from shardax.cli import options


@click.command("inspect")
@click.argument("source")
@click.option("--all", "unfolded", is_flag=True, help="List every entry instead of folding repeated layers.")
@options.revision
@options.variant
@options.as_json
def command(source: str, unfolded: bool, revision: str | None, variant: str | None, as_json: bool) -> None:
    """List a checkpoint's tensors from its headers.

    \b
    Example:
      shardax inspect HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from shardax.display.checkpoint_tables import checkpoint_table

    checkpoint = sx.open(source, revision, variant=variant)
    if not as_json:
        click.echo(checkpoint_table(checkpoint, fold=not unfolded).text)
        return
    entries = {
        key: {
            "shape": view.shape,
            "dtype": view.dtype,
            "format": view.format,
            "tensors": [
                {"key": t.key, "file": t.file, "byte_range": t.byte_range, "bytes": t.nbytes}
                for t in view.tensors
            ],
        }
        for key, view in checkpoint.items()
    }
    options.print_json({"name": checkpoint.name, "config": checkpoint.config, "entries": entries})
