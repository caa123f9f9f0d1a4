"""`shardax inspect`."""

import click

import shardax as sx
from shardax.cli import options


@click.command("inspect")
@click.argument("source")
@click.option("--all", "unfolded", is_flag=True, help="List every entry instead of folding repeated layers.")
@click.option("--stats", is_flag=True, help="Read the values, and give their NaNs, zeros, RMS and extremes.")
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Read only about N values of each tensor."
)
@click.option("--fail-on-nan", is_flag=True, help="Exit with 1 if any value is NaN or infinite.")
@options.revision
@options.variant
@options.as_json
def command(
    source: str,
    unfolded: bool,
    stats: bool,
    sample: int | None,
    fail_on_nan: bool,
    revision: str | None,
    variant: str | None,
    as_json: bool,
) -> None:
    """List a checkpoint's tensors from its headers, or the statistics of their values.

    \b
    Examples:
      shardax inspect HuggingFaceTB/SmolLM2-135M-Instruct
      shardax inspect run/1200 --stats --fail-on-nan
    """
    if sample is not None and fail_on_nan:
        raise click.UsageError("A sample can miss a NaN, so --fail-on-nan takes no --sample.")
    checkpoint = sx.open(source, revision, variant=variant)
    if stats or fail_on_nan or sample is not None:
        is_finite = _print_stats(checkpoint, sample, unfolded, as_json)
        click.get_current_context().exit(1 if fail_on_nan and not is_finite else 0)
    _print_entries(checkpoint, unfolded, as_json)


def _print_stats(checkpoint: "sx.Checkpoint", sample: int | None, unfolded: bool, as_json: bool) -> bool:
    """Prints the statistics, and returns whether all values are finite."""
    from shardax.display.value_tables import stats_table

    stats = sx.stats(checkpoint, sample=sample, progress=options.shows_progress())
    if as_json:
        options.print_json(
            {"name": stats.name, "entries": {key: vars(tensor) for key, tensor in stats.items()}}
        )
    else:
        click.echo(stats_table(stats, fold=not unfolded).text)
    return not stats.not_finite


def _print_entries(checkpoint: "sx.Checkpoint", unfolded: bool, as_json: bool) -> None:
    from shardax.display.checkpoint_tables import checkpoint_table

    if not as_json:
        click.echo(checkpoint_table(checkpoint, fold=not unfolded).text)
        return
    entries = {}
    for key, view in checkpoint.items():
        tensors = [
            {"key": tensor.key, "file": tensor.file, "byte_range": tensor.byte_range, "bytes": tensor.nbytes}
            for tensor in view.tensors
        ]
        entries[key] = {"shape": view.shape, "dtype": view.dtype, "format": view.format, "tensors": tensors}
    options.print_json({"name": checkpoint.name, "config": checkpoint.config, "entries": entries})
