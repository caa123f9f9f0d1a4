"""A step's memory against that of its GPU, and its time in parts."""

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping

from shardax.display.figure import Figure, escaped
from shardax.display.svg import GREY, Canvas, colour
from shardax.sizing.report import Fit, in_gib
from shardax.sizing.step_time import StepTime, in_time
from shardax.text import printable

_BAR_WIDTH = 670
_LINE_LENGTH = 110
_LINE_HEIGHT = 17
_LEGEND_COLUMNS = 3
_TIME_TOP = 118
_SETTINGS = "The settings of this step, for your model, Optax tx and loss_fn:"


def fit_chart(report: Fit) -> Figure:
    """Draws a bar for the memory and one for the time, above the report's sentences."""
    verdict = "Fits" if report.fits else "Does not fit"
    title = (
        f"{verdict} {report.gpus}: {in_gib(report.bytes_per_device)} of the "
        f"{in_gib(report.usable_bytes)} that each GPU can use"
    )
    memory = {
        "state": report.state_bytes,
        "gradients": report.gradient_bytes,
        "temporaries": report.temporary_bytes,
    }
    time = report.time
    parts = {name: seconds for name, seconds in time.parts.items() if seconds}
    speed = _speed(time)
    lines = list(_sentences(report))

    canvas = Canvas(title)
    scale = _BAR_WIDTH / max(report.bytes_per_device, report.usable_bytes)
    _draw_bar(canvas, 26, memory, scale, in_gib, first_colour=0)
    used = report.bytes_per_device * scale
    limit = report.usable_bytes * scale
    if report.fits:
        canvas.outline(used, 48, limit - used, 26)
    canvas.rect(limit, 44, 2, 36, GREY)
    canvas.text(limit, 93, f"limit {in_gib(report.usable_bytes)}", anchor="end" if limit > 100 else "start")

    canvas.text(0, _TIME_TOP, speed, bold=True)
    time_scale = _BAR_WIDTH / (time.seconds or 1)
    bottom = _draw_bar(canvas, _TIME_TOP + 12, parts, time_scale, in_time, first_colour=len(memory))
    for line in lines:
        for piece in textwrap.wrap(line, _LINE_LENGTH, subsequent_indent="  "):
            bottom += _LINE_HEIGHT
            canvas.text(0, bottom + 6, piece.replace("  ", "\xa0\xa0"))

    sizes = [f"  {name:<22}{in_gib(nbytes):>12}" for name, nbytes in memory.items()]
    times = [f"  {name:<22}{in_time(part):>12}{part / time.seconds:>6.0%}" for name, part in parts.items()]
    text = "\n".join(map(printable, [title, *sizes, speed, *times, *lines]))
    figure = canvas.figure(bottom + 14, text)
    if not report.settings or not report.fits:
        return figure
    return _with_settings(figure, report.settings)


def _with_settings(figure: Figure, settings: str) -> Figure:
    """Puts the code below the picture, since it could not be copied out of one with its lines."""
    code = settings.split("\n")
    block = "\n".join(map(escaped, code))
    text = "\n".join([figure.text, _SETTINGS, "", *map(printable, code)])
    return Figure(text, f"<div>{figure.html}<div>{_SETTINGS}</div><pre>{block}</pre></div>")


def _draw_bar(
    canvas: Canvas,
    top: float,
    parts: Mapping[str, float],
    scale: float,
    label_of: Callable[[float], str],
    first_colour: int,
) -> float:
    """Draws a legend and under it the parts end to end. Returns where they end."""
    legend_rows = math.ceil(len(parts) / _LEGEND_COLUMNS)
    bar_top = top + 4 + 18 * legend_rows
    left = 0.0
    for index, (name, size) in enumerate(parts.items()):
        fill = colour(first_colour + index)
        label = f"{name} {label_of(size)}"
        row, column = divmod(index, _LEGEND_COLUMNS)
        canvas.rect(220 * column, top + 18 * row, 12, 12, fill)
        canvas.text(220 * column + 17, top + 18 * row + 10, label)
        canvas.rect(left, bar_top, size * scale, 26, fill, label_of(size), label)
        left += size * scale
    return bar_top + 26


def _speed(time: StepTime) -> str:
    if time.uncounted_loops:
        return f"Estimated, not run: {in_time(time.seconds)} a step if each loop of unknown length runs once"
    figures = [f"{in_time(time.seconds)} a step"]
    if time.tokens_a_second is not None:
        figures.append(f"{time.tokens_a_second / time.gpus:,.0f} tokens a second for each GPU")
    counted = "" if time.tokens and time.flops_per_token else " in all its products"
    figures.append(f"{time.share_of_peak:.1%} of peak{counted}")
    return f"Estimated, not run: {', '.join(figures)}"


def _sentences(report: Fit) -> Iterator[str]:
    if report.host_bytes:
        yield f"Host memory for each GPU: {in_gib(report.host_bytes)}"
    yield f"Each GPU sends {in_gib(sum(report.bytes_sent.values()))} in a step."
    for kind, nbytes in report.bytes_sent.items():
        if nbytes >= 1 << 17:
            overlapped = report.bytes_overlapped[kind] / nbytes
            yield f"- {kind}: {in_gib(nbytes)}, {overlapped:.0%} of it beside matrix products"
    attempts = [str(attempt) for attempt in report.attempts]
    if report.untried:
        attempts.append(f"The time limit left {report.untried} more untried.")
    lists = {
        "Compiled in the search for the fastest job:": attempts,
        "What would fit:": report.remedies,
        "A real run differs:": report.notes,
    }
    for heading, items in lists.items():
        if items:
            yield heading
            yield from (f"- {item}" for item in items)
