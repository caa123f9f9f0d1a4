"""`shardax diff`."""

import math
from typing import Any

import click

import shardax as sx
from shardax.cli import options
from shardax.display.figure import table
from shardax.display.name_groups import folded, sort_key, without_indices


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
    from shardax.api.conversion import in_common_names
    from shardax.api.differences import differences

    a, b = sx.open(first), sx.open(second)
    if type(a) is not type(b):
        a, b = in_common_names(a), in_common_names(b)
    found, total = differences(a, b, tolerance, options.shows_progress()), len({*a, *b})
    found.sort(key=lambda d: sort_key(d.key))
    if as_json:
        # JSON has no infinity.
        rows = [
            {name: "inf" if value == math.inf else value for name, value in vars(d).items()} for d in found
        ]
        options.print_json({"entries": total, "differences": rows})
    elif found:
        groups: dict[Any, list[Any]] = {}
        for d in found:
            groups.setdefault((d.key if every else without_indices(d.key), d.first, d.second), []).append(d)
        header = ("key", "count", "first", "second", "by at most", "relative", "worst")
        title = f"{len(found):,} of {total:,} entries differ"
        click.echo(table(title, header, list(map(_row, groups.values())), whole=every).text)
    else:
        click.echo(f"All {total:,} entries agree.")
    click.get_current_context().exit(int(bool(found)))


def _row(group: list[Any]) -> tuple[object, ...]:
    """The layers of one tensor, with the largest of their errors."""
    ((name, count, _),) = folded((d.key, None) for d in group)
    sides = (count if count > 1 else "", group[0].first or "absent", group[0].second or "absent")
    if group[0].largest is None:
        return name, *sides, "", "", ""
    worst = max(group, key=lambda d: d.relative)
    return (
        name,
        *sides,
        f"{max(d.largest for d in group):.3g}",
        f"{worst.relative:.3g}",
        worst.key * (count > 1),
    )
