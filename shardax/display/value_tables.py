"""The tables of statistics and of differences."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from shardax.display.explorer import MOST_DETAILS, Column, Detail, explorer
from shardax.display.figure import Figure, table
from shardax.display.name_groups import folded_names, sort_key, without_indices
from shardax.inspection.differences import Difference, Differences
from shardax.inspection.stats import Stats, TensorStats

Item = TypeVar("Item")

_NAMES_LISTED = 3


def stats_table(stats: Stats, fold: bool = True) -> Figure:
    """Returns a row for each kind of tensor, with the worst of its layers."""
    tensors = list(stats.values())
    title = f"{stats.name}: {len(tensors):,} tensors, {sum(tensor.count for tensor in tensors):,} values"
    notes = [verdict(stats)]
    header = ("name", "count", "NaNs", "infinities", "zeros", "largest RMS", "min", "max", "largest in")
    groups = _grouped(tensors, lambda tensor: without_indices(tensor.name) if fold else tensor.name)
    rows = sorted(map(_stats_row, groups), key=lambda row: sort_key(row[0]))
    static = table(title, header, rows, notes, whole=not fold)

    columns = [
        Column("shape", [str(list(tensor.shape)) for tensor in tensors]),
        Column("dtype", [tensor.dtype for tensor in tensors]),
        Column("NaNs", [tensor.nans for tensor in tensors], "count", "sum", alarm=True),
        Column("infinities", [tensor.infinities for tensor in tensors], "count", "sum", alarm=True),
        Column("max abs", [tensor.max_abs for tensor in tensors], "number", "max", picture="ratio"),
        Column("RMS", [tensor.rms for tensor in tensors], "number", "max", picture="ratio"),
        Column(
            "zeros",
            [tensor.zeros / max(tensor.count, 1) for tensor in tensors],
            "share",
            "mean",
            picture="scale",
        ),
        Column("min", [tensor.min for tensor in tensors], "number", "min"),
        Column("max", [tensor.max for tensor in tensors], "number", "max"),
    ]
    # Those with faults or outliers unfold first.
    by_interest = sorted(
        range(len(tensors)), key=lambda row: (tensors[row].is_finite, -_peak_to_rms(tensors[row]))
    )
    details = {
        row: Detail(tensors[row].histogram, tensors[row].channels) for row in by_interest[:MOST_DETAILS]
    }
    return explorer(static, list(stats), columns, title=title, notes=notes, details=details)


def verdict(stats: Stats) -> str:
    """Returns a sentence that names the tensors with a NaN or an infinity, or says that there are none."""
    faulty = sorted(stats.not_finite, key=sort_key)
    caveat = " Only a sample was read." if stats.is_sampled else ""
    if not faulty:
        return f"No NaN or infinity was found.{caveat}"
    others = f" and {len(faulty) - _NAMES_LISTED:,} more" if len(faulty) > _NAMES_LISTED else ""
    return f"NaNs or infinities are in {', '.join(faulty[:_NAMES_LISTED])}{others}.{caveat}"


def differences_table(differences: Differences, fold: bool = True) -> Figure:
    """Returns a row for each kind of tensor that differs, with the largest errors of its layers."""
    total = len(differences.compared)
    notes = []
    if differences.is_renamed:
        notes.append("The two have different names for their entries, which were paired as one model's.")
    if differences.left_out:
        notes.append(f"Left out what is beside the model, such as {differences.left_out[0]}.")
    if not differences:
        return table(f"All {total:,} entries agree.", (), [], notes)
    title = f"{len(differences):,} of {total:,} entries differ"
    found = sorted(differences.values(), key=lambda difference: sort_key(difference.key))

    def kind_of(difference: Difference) -> tuple[object, ...]:
        name = without_indices(difference.key) if fold else difference.key
        return name, difference.first, difference.second

    groups = _grouped(found, kind_of)
    header = ("key", "count", "first", "second", "by at most", "relative", "worst")
    static = table(title, header, list(map(_difference_row, groups)), notes, whole=not fold)

    # The entries that agree have rows too, so that the picture shows what did not change.
    entries = [
        differences[key] if key in differences else Difference(key, "", "", 0.0, 0.0, 0.0)
        for key in differences.compared
    ]
    not_finite = [1 if entry.largest == math.inf else None for entry in entries]
    columns = [
        Column("relative", [entry.relative for entry in entries], "number", "max", picture="scale"),
        Column("by at most", [entry.largest for entry in entries], "number", "max", picture="scale"),
        Column("changed", [entry.changed for entry in entries], "share", "mean", picture="scale"),
        Column("not finite", not_finite, "count", "sum", alarm=True),
        Column("first", [_if_different(entry.first, entry.second) for entry in entries]),
        Column("second", [_if_different(entry.second, entry.first) for entry in entries]),
    ]
    changed = [row for row, entry in enumerate(entries) if entry.channels][:MOST_DETAILS]
    details = {row: Detail({}, entries[row].channels) for row in changed}
    return explorer(static, differences.compared, columns, title=title, notes=notes, details=details)


def _if_different(described: str | None, other: str | None) -> str:
    if described == other:
        return ""
    return described or "absent"


def _grouped(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    groups: dict[object, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _peak_to_rms(tensor: TensorStats) -> float:
    return tensor.max_abs / tensor.rms if tensor.rms > 0 else 0.0


def _stats_row(group: Sequence[TensorStats]) -> tuple[str, ...]:
    (name,) = folded_names(tensor.name for tensor in group)
    count = len(group)
    measured = [tensor for tensor in group if not math.isnan(tensor.rms)] or group
    zeros = sum(tensor.zeros for tensor in group) / max(sum(tensor.count for tensor in group), 1)
    return (
        name,
        str(count) if count > 1 else "",
        f"{sum(tensor.nans for tensor in group):,}",
        f"{sum(tensor.infinities for tensor in group):,}",
        f"{100 * zeros:.3g}%",
        f"{max(tensor.rms for tensor in measured):.3g}",
        f"{min(tensor.min for tensor in measured):.3g}",
        f"{max(tensor.max for tensor in measured):.3g}",
        _indices(max(measured, key=lambda tensor: tensor.max_abs).name, name),
    )


def _indices(name: str, folded_name: str) -> str:
    """Returns the indices of `name` that its group's name folds."""
    patterns = folded_name.replace("...", "").split(".")
    return ", ".join(
        step for step, pattern in zip(name.split("."), patterns, strict=False) if step != pattern
    )


def _difference_row(group: Sequence[Difference]) -> tuple[object, ...]:
    (name,) = folded_names(difference.key for difference in group)
    count = len(group)
    sides = (count if count > 1 else "", group[0].first or "absent", group[0].second or "absent")
    if group[0].largest is None:
        return name, *sides, "", "", ""
    largest = max(difference.largest or 0 for difference in group)
    worst = max(group, key=lambda difference: difference.relative or 0)
    return name, *sides, f"{largest:.3g}", f"{worst.relative:.3g}", worst.key if count > 1 else ""
