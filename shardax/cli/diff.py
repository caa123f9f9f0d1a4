"""`shardax diff`."""

import math

import click

import shardax as sx
from shardax.cli import options
from shardax.display.name_groups import sort_key


@click.command("diff")
@click.argument("first")
@click.argument("second")
@click.option(
    "--tolerance", type=click.FloatRange(0), help="Allow this absolute difference, and any dtype or format."
)
@click.option("--all", "every", is_flag=True, help="List each entry, and do not fold layers.")
@options.as_json
def command(first: str, second: str, tolerance: float | None, every: bool, as_json: bool) -> None:
    """Compare two checkpoints by logical tensor. Exits with 1 if they differ.

    \b
    Example:
      shardax diff run/100 exported --tolerance 1e-6
    """
    if tolerance is not None and math.isnan(tolerance):
        raise click.UsageError("--tolerance must be a number of at least 0, but is nan.")
    from shardax.display.value_tables import differences_table

    found = sx.diff(first, second, tolerance=tolerance, progress=options.shows_progress())
    if as_json:
        fields = ("key", "first", "second", "largest", "relative", "changed", "channels")
        rows = [{name: getattr(found[key], name) for name in fields} for key in sorted(found, key=sort_key)]
        options.print_json({"entries": len(found.compared), "renamed": found.is_renamed, "differences": rows})
    else:
        click.echo(differences_table(found, fold=not every).text)
    differ = bool(found) or found.is_renamed
    click.get_current_context().exit(1 if differ else 0)
