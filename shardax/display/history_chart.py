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

_ORANGE = "#f0973a"
_FAINT_BLUE = "#4c9be888"
_STEPS_LISTED = 6
_MAX_PANELS = 6
_MAX_LINES = 200
_PLOT_WIDTH = WIDTH // 2 - 110
_PLOT_HEIGHT = 130
_PANEL_HEIGHT = _PLOT_HEIGHT + 56


def history_chart(history: History) -> Figure:
    """Returns a chart for each stack of layers, above a table of each tensor's norm at some steps."""
    steps = list(history)
    names = list(dict.fromkeys(name for stats in history.values() for name in stats))
    title = f"{history.name}: {len(steps):,} steps, from {steps[0]:,} to {steps[-1]:,}"
    first_fault = history.first_not_finite
    if first_fault is None:
        note = verdict(history[steps[-1]])
    else:
        note = f"Step {first_fault:,} is the first: {verdict(history[first_fault])}"
    stacks = _stacks(history, names)
    listed = [round(at) for at in np.linspace(0, len(steps) - 1, min(len(steps), _STEPS_LISTED))]
    listed_steps = [steps[at] for at in listed]

    layer_rows = []
    for lines in stacks.values():
        for layer, norms in lines.items():
            layer_rows.append((layer, *(f"{norms[at]:.4g}" for at in listed)))
    static = table(title, ("norm at step", *(f"{step:,}" for step in listed_steps)), layer_rows, [note])

    first_faults = [_first_fault(history, name) for name in names]
    columns = [Column("not finite from step", first_faults, "count", "min", alarm=True, calm=None)]
    for step in listed_steps:
        stats = history[step]
        cells = [stats[name].norm if name in stats else None for name in names]
        columns.append(Column(f"norm at {step:,}", cells, "number", "norm"))
    rows = explorer(static, names, columns, title=title, notes=[note])
    return Figure(rows.text, _chart(stacks, steps, first_fault).html + rows.html)


def _first_fault(history: History, name: str) -> int | None:
    """Returns the first step at which the tensor holds a NaN or an infinity."""
    for step, stats in history.items():
        if name in stats and not stats[name].is_finite:
            return step
    return None


def _stacks(history: History, names: Iterable[str]) -> dict[str, Lines]:
    """Returns the lines of each stack of layers, such as the model's and a moment's, and under "" those of the rest."""
    stacks: dict[str, Lines] = {}
    layers = _layers_of(names)
    for name in sorted(layers, key=lambda name: sort_key(layers[name][1])):
        stack, layer = layers[name]
        norms = stacks.setdefault(stack, {}).setdefault(layer, [0.0] * len(history))
        for at, stats in enumerate(history.values()):
            if name not in stats or not stats[name].is_finite:
                norms[at] = math.nan
            elif stats[name].count:
                norms[at] = math.hypot(norms[at], stats[name].norm)
    order = sorted(
        stacks, key=lambda stack: (not stack, stack.count("."))
    )  # the shallowest first, and "" last
    return {stack: stacks[stack] for stack in order}


def _layers_of(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Returns each name's stack and layer. The layer's index is the first in which names of one kind differ."""
    kinds: dict[tuple[str, ...], list[list[str]]] = {}
    for name in names:
        kinds.setdefault(without_indices(name), []).append(name.split("."))
    layers = {}
    for members in kinds.values():
        varying = [at for at, components in enumerate(zip(*members, strict=True)) if len(set(components)) > 1]
        for components in members:
            name = ".".join(components)
            if varying:
                index = varying[0]
                layers[name] = ".".join([*components[:index], "*"]), ".".join(components[: index + 1])
            else:
                layers[name] = "", name
    return layers


def _chart(stacks: Mapping[str, Lines], steps: list[int], first_fault: int | None) -> Figure:
    canvas = Canvas("Each layer's norm by step. The one that moved most is orange.")
    shown = list(stacks.items())[:_MAX_PANELS]
    for number, (stack, lines) in enumerate(shown):
        left = 62 + number % 2 * (WIDTH // 2)
        top = 50 + number // 2 * _PANEL_HEIGHT
        canvas.text(left - 62, top - 12, (stack or "outside the layers")[-48:])
        _panel(canvas, left, top, lines, steps, first_fault)
    return canvas.figure(26 + _PANEL_HEIGHT * math.ceil(len(shown) / 2), "")


def _log_points(steps: list[int], norms: list[float]) -> list[tuple[int, float]]:
    """Returns each step with the logarithm of its norm, where that is finite."""
    return [(step, math.log(norm)) for step, norm in zip(steps, norms, strict=True) if 0 < norm < math.inf]


def _panel(
    canvas: Canvas, left: float, top: float, lines: Lines, steps: list[int], first_fault: int | None
) -> None:
    """Draws the lines on a logarithmic axis."""
    logs = {layer: _log_points(steps, norms) for layer, norms in lines.items()}
    moved = {layer: np.ptp([log for _, log in points]) for layer, points in logs.items() if points}
    drawn = sorted(moved, key=moved.__getitem__)[-_MAX_LINES:]
    heights = [log for layer in drawn for _, log in logs[layer]] or [0.0]
    low = min(heights)
    high = max(heights)
    bottom = top + _PLOT_HEIGHT

    def x_of(step: int) -> float:
        return left + _PLOT_WIDTH * (step - steps[0]) / max(steps[-1] - steps[0], 1)

    def y_of(log: float) -> float:
        return bottom - _PLOT_HEIGHT * (log - low) / (high - low or 1)

    canvas.line([(left, top), (left, bottom), (left + _PLOT_WIDTH, bottom)], GREY)
    canvas.text(left - 5, top + 8, f"{math.exp(high):.3g}", anchor="end")
    canvas.text(left - 5, bottom, f"{math.exp(low):.3g}", anchor="end")
    canvas.text(left, bottom + 15, f"{steps[0]:,}")
    canvas.text(left + _PLOT_WIDTH, bottom + 15, f"{steps[-1]:,}", anchor="end")
    for layer in drawn:
        points = [(x_of(step), y_of(log)) for step, log in logs[layer]]
        if layer == drawn[-1] and moved[layer] > 0:
            canvas.line(points, _ORANGE, width=2, tip=layer)
            x, y = points[-1]
            _, _, label = layer.rpartition(".")
            canvas.text(x + 4, y + 4, label[:7], fill=_ORANGE, bold=True)
        else:
            canvas.line(points, _FAINT_BLUE, tip=layer)
    if first_fault is not None:
        canvas.line(
            [(x_of(first_fault), top), (x_of(first_fault), bottom)],
            ALARM,
            tip=f"Not finite at {first_fault:,}",
        )
        canvas.text(
            x_of(first_fault), bottom + 28, f"not finite at {first_fault:,}", anchor="middle", fill=ALARM
        )
