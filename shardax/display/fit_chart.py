"""A step's memory against that of its GPU."""

import textwrap

from shardax.display.figure import Figure
from shardax.display.svg import GREY, Canvas, colour
from shardax.sizing.report import Fit, in_gib
from shardax.text import printable

_BAR_WIDTH, _LINE_LENGTH = 670, 110


def fit_chart(report: Fit) -> Figure:
    verdict = "Fits" if report.fits else "Does not fit"
    title = (
        f"{verdict} {report.gpus}: {in_gib(report.bytes_per_device)} of the "
        f"{in_gib(report.usable_bytes)} that each GPU can use"
    )
    parts = {
        "state": report.state_bytes,
        "gradients": report.gradient_bytes,
        "temporaries": report.temporary_bytes,
    }
    lines = [f"Host memory for each GPU: {in_gib(report.host_bytes)}"] if report.host_bytes else []
    lines += [f"Each GPU sends {in_gib(sum(report.bytes_sent.values()))} in a step."]
    lines += [
        f"- {kind}: {in_gib(nbytes)}, {report.bytes_overlapped[kind] / nbytes:.0%} of it beside matrix products"
        for kind, nbytes in report.bytes_sent.items()
        if nbytes >= 1 << 17
    ]
    for heading, items in {"What would fit:": report.remedies, "A real run differs:": report.notes}.items():
        lines += [heading] * bool(items) + [f"- {item}" for item in items]

    canvas, x = Canvas(title), 0.0
    scale = _BAR_WIDTH / max(report.bytes_per_device, report.usable_bytes)
    for index, (name, nbytes) in enumerate(parts.items()):
        canvas.rect(170 * index, 26, 12, 12, colour(index))
        canvas.text(17 + 170 * index, 36, f"{name} {in_gib(nbytes)}")
        canvas.rect(x, 48, nbytes * scale, 26, colour(index), in_gib(nbytes), f"{name}: {nbytes:,} bytes")
        x += nbytes * scale
    limit = report.usable_bytes * scale
    if report.fits:
        canvas.outline(x, 48, limit - x, 26)
    canvas.rect(limit, 44, 2, 36, GREY)
    canvas.text(limit, 93, f"limit {in_gib(report.usable_bytes)}", anchor="end" if limit > 100 else "start")
    wrapped = [
        piece for line in lines for piece in textwrap.wrap(line, _LINE_LENGTH, subsequent_indent="\xa0\xa0")
    ]
    for row, line in enumerate(wrapped):
        canvas.text(0, 114 + 17 * row, line)
    sizes = [f"  {name:<12}{in_gib(nbytes):>12}" for name, nbytes in parts.items()]
    return canvas.figure(108 + 17 * len(wrapped), "\n".join(map(printable, [title, *sizes, *lines])))
