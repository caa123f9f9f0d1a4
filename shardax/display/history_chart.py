"""A run through time: each layer's norm, and the first step with a NaN."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from shardax.display.explorer import Column, explorer
from shardax.display.figure import Figure, table
from shardax.display.name_groups import sort_key, without_indices
from shardax.display.svg import ALARM, GREY, WIDTH, Canvas
from shardax.display.value_tables import verdict
from shardax.inspection.history import History

Lines: TypeAlias = dict[str, list[float]]
"""Each layer's norm at each step. It is NaN where the layer is absent or not finite."""

_STEPS_LISTED = 6
_MOST_PANELS = 6
_MOST_LINES = 200
_PLOT_WIDTH = WIDTH // 2 - 110
_PLOT_HEIGHT = 130
_PANEL_HEIGHT = _PLOT_HEIGHT + 56


def history_chart(history: History) -> Figure:
    """Returns a chart for each stack of layers, above a table of each tensor's norm at some steps."""
    steps = list(history)
    names = list(dict.fromkeys(name for stats in history.values() for name in stats))
    title = f"{history.name}: {len(steps):,} steps, from {steps[0]:,} to {steps[-1]:,}"
    first_bad = history.first_not_finite
    note = (
        verdict(history[steps[-1]])
        if first_bad is None
        else f"Step {first_bad:,} is the first: {verdict(history[first_bad])}"
    )
    stacks = _stacks(history, names)
    listed = [round(at) for at in np.linspace(0, len(steps) - 1, min(len(steps), _STEPS_LISTED))]

    lines = [
        (layer, *(f"{norms[at]:.4g}" for at in listed))
        for own in stacks.values()
        for layer, norms in own.items()
    ]
    static = table(title, ("norm at step", *(f"{steps[at]:,}" for at in listed)), lines, [note])
    first_faults = [next((step for step in steps if _is_faulty(history, step, name)), None) for name in names]
    columns = [Column("not finite from step", first_faults, "count", "min", alarm=True, calm=None)]
    for step in (steps[at] for at in listed):
        norms = [history[step][name].norm if name in history[step] else None for name in names]
        columns.append(Column(f"norm at {step:,}", norms, "number", "norm"))
    rows = explorer(static, names, columns, title=title, notes=[note])
    return Figure(rows.text, _chart(stacks, steps, first_bad).html + rows.html)


def _is_faulty(history: History, step: int, name: str) -> bool:
    return name in history[step] and not history[step][name].is_finite


def _stacks(history: History, names: Iterable[str]) -> dict[str, Lines]:
    """Returns the lines of each stack of layers, such as the model's and a moment's, and under "" those of the rest."""
    stacks: dict[str, Lines] = {}
    for name, (stack, layer) in sorted(_layers_of(names).items(), key=lambda item: sort_key(item[1][1])):
        norms = stacks.setdefault(stack, {}).setdefault(layer, [0.0] * len(history))
        for at, stats in enumerate(history.values()):
            if name not in stats or not stats[name].is_finite:
                norms[at] = math.nan
            elif stats[name].count:
                norms[at] = math.hypot(norms[at], stats[name].norm)
    return dict(sorted(stacks.items(), key=lambda item: (not item[0], item[0].count("."))))


def _layers_of(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Returns each name's stack and layer. The layer's index is the first in which names of one kind differ."""
    kinds: dict[tuple[str, ...], list[list[str]]] = {}
    for name in names:
        kinds.setdefault(without_indices(name), []).append(name.split("."))
    layers = {}
    for members in kinds.values():
        index = next((at for at, steps in enumerate(zip(*members, strict=True)) if len(set(steps)) > 1), None)
        for steps in members:
            stack = "" if index is None else ".".join([*steps[:index], "*"])
            layers[".".join(steps)] = stack, ".".join(steps if index is None else steps[: index + 1])
    return layers


def _chart(stacks: Mapping[str, Lines], steps: list[int], first_bad: int | None) -> Figure:
    canvas = Canvas("Each layer's norm by step. The one that moved most is orange.")
    shown = list(stacks.items())[:_MOST_PANELS]
    for number, (stack, lines) in enumerate(shown):
        left = 62 + number % 2 * (WIDTH // 2)
        top = 50 + number // 2 * _PANEL_HEIGHT
        canvas.text(left - 62, top - 12, (stack or "outside the layers")[-48:])
        _panel(canvas, left, top, lines, steps, first_bad)
    return canvas.figure(26 + _PANEL_HEIGHT * math.ceil(len(shown) / 2), "")


def _panel(
    canvas: Canvas, left: float, top: float, lines: Lines, steps: list[int], first_bad: int | None
) -> None:
    """Draws the lines on a logarithmic axis."""
    logs = {
        layer: [
            (step, math.log(norm)) for step, norm in zip(steps, norms, strict=True) if 0 < norm < math.inf
        ]
        for layer, norms in lines.items()
    }
    moved = {layer: np.ptp([log for _, log in points]) for layer, points in logs.items() if points}
    drawn = sorted(moved, key=moved.__getitem__)[-_MOST_LINES:]
    heights = [log for layer in drawn for _, log in logs[layer]] or [0.0]
    low = min(heights)
    high = max(heights)
    bottom = top + _PLOT_HEIGHT

    def x_of(step: int) -> float:
        return left + _PLOT_WIDTH * (step - steps[0]) / max(steps[-1] - steps[0], 1)

    canvas.line([(left, top), (left, bottom), (left + _PLOT_WIDTH, bottom)], GREY)
    canvas.text(left - 5, top + 8, f"{math.exp(high):.3g}", anchor="end")
    canvas.text(left - 5, bottom, f"{math.exp(low):.3g}", anchor="end")
    canvas.text(left, bottom + 15, f"{steps[0]:,}")
    canvas.text(left + _PLOT_WIDTH, bottom + 15, f"{steps[-1]:,}", anchor="end")
    for layer in drawn:
        points = [
            (x_of(step), bottom - _PLOT_HEIGHT * (log - low) / (high - low or 1)) for step, log in logs[layer]
        ]
        stands_out = layer == drawn[-1] and moved[layer] > 0
        canvas.line(points, "#f0973a" if stands_out else "#4c9be888", width=2 if stands_out else 1, tip=layer)
        if stands_out:
            label = layer.rpartition(".")[2][:7]
            canvas.text(points[-1][0] + 4, points[-1][1] + 4, label, fill="#f0973a", bold=True)
    if first_bad is not None:
        canvas.line(
            [(x_of(first_bad), top), (x_of(first_bad), bottom)], ALARM, tip=f"Not finite at {first_bad:,}"
        )
        canvas.text(x_of(first_bad), bottom + 28, f"not finite at {first_bad:,}", anchor="middle", fill=ALARM)
