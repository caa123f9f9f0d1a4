"""`shardax diff`."""

import math

import click

import shardax as sx
from shardax.cli import options
from shardax.display.figure import table


@click.command("diff")
@click.argument("first")
@click.argument("second")
@click.option(
    "--tolerance", type=click.FloatRange(0), help="Allow this absolute difference, and any dtype or format."
)
@options.as_json
def command(first: str, second: str, tolerance: float | None, as_json: bool) -> None:
    """Compare two checkpoints by logical tensor. Exits with 1 if they differ.

    \b
    Example:
      shardax diff run/100 exported --tolerance 1e-6
    """
    from shardax.api.conversion import in_common_names
    from shardax.api.differences import differences

    a, b = sx.open(first), sx.open(second)
    if type(a) is not type(b):
        a, b = in_common_names(a), in_common_names(b)
    found, total = differences(a, b, tolerance, options.shows_progress()), len({*a, *b})
    if as_json:
        # JSON has no infinity.
        rows = [vars(d) | ({"largest": "inf"} if d.largest == math.inf else {}) for d in found]
        options.print_json({"entries": total, "differences": rows})
    elif found:
        lines = [
            (
                d.key,
                d.first or "absent",
                d.second or "absent",
                "" if d.largest is None else f"{d.largest:.3g}",
            )
            for d in found
        ]
        click.echo(
            table(
                f"{len(found):,} of {total:,} entries differ", ("key", "first", "second", "by at most"), lines
            ).text
        )
    else:
        click.echo(f"All {total:,} entries agree.")
    click.get_current_context().exit(int(bool(found)))
