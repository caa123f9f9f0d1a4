"""The tables of checkpoints and views. They need no JAX."""

import functools

from shardax.display.explorer import Column, explorer
from shardax.display.figure import Figure, in_units, table
from shardax.display.name_groups import folded
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.view import Tensor, View


def stored_bytes(view: View) -> int:
    """Returns the bytes of the stored tensors behind a view."""
    return sum(tensor.nbytes for tensor in view.tensors)


def checkpoint_table(checkpoint: Checkpoint, fold: bool = True) -> Figure:
    """Returns the table of a checkpoint's entries. With `fold`, those that differ only in an index share a row."""
    views = list(checkpoint.values())
    sizes = list(map(stored_bytes, views))
    entries = [
        (key, (view.shape, view.dtype, view.format, nbytes))
        for key, view, nbytes in zip(checkpoint, views, sizes, strict=True)
    ]
    groups = folded(entries) if fold else [(key, 1, facts) for key, facts in entries]
    rows = [
        (name, count if count > 1 else "", list(shape), dtype, format or "", in_units(count * nbytes))
        for name, count, (shape, dtype, format, nbytes) in groups
    ]
    title = _title(checkpoint)
    static = table(title, ("key", "count", "shape", "dtype", "format", "stored"), rows, whole=not fold)
    as_text = functools.cache(_as_text)  # 100,000 entries have few different shapes and dtypes
    columns = [
        Column("shape", [as_text(view.shape) for view in views]),
        Column("dtype", [as_text(view.dtype) for view in views]),
        Column("format", [as_text(view.format) for view in views]),
        Column("stored", sizes, "bytes", "sum"),
    ]
    return explorer(static, list(checkpoint), columns, title=title)


def _title(checkpoint: Checkpoint) -> str:
    views = set(checkpoint.values())  # tied entries are one view
    tensors = {tensor for view in views for tensor in view.tensors}
    values = sum(view.size for view in views)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    title = f"{checkpoint.name}: {len(checkpoint):,} entries, {values:,} values, {in_units(nbytes)}"
    family = (checkpoint.config or {}).get("model_type")
    return f"{title}, {family}" if family else title


def _as_text(fact: object) -> str:
    if fact is None:
        return ""
    return str(list(fact) if isinstance(fact, tuple) else fact)


def view_table(view: View) -> Figure:
    """Returns the table of the stored tensors behind a view, with their files and byte ranges if they are few."""
    tensors = view.tensors
    if len(tensors) > 8:
        groups = folded((tensor.key, (tensor.shape, tensor.dtype)) for tensor in tensors)
        rows: list[tuple[object, ...]] = [
            (name, count, list(shape), dtype, "", "") for name, count, (shape, dtype) in groups
        ]
    else:
        rows = [(tensor.key, "", list(tensor.shape), tensor.dtype, *_place(tensor)) for tensor in tensors]
    title = f"View {view.dtype}{list(view.shape)}"
    if view.format:
        title += f", {view.format}"
    notes = ["A step rounds the stored values."] if view.lossy else []
    notes.append("sx.display.heat_map and sx.stats show its values.")
    return table(title, ("stored tensor", "count", "shape", "dtype", "file", "bytes"), rows, notes)


def _place(tensor: Tensor) -> tuple[str, str]:
    """Returns the name of the tensor's file and its byte range there, as far as it has them."""
    _, _, file = (tensor.file or "").rpartition("/")
    span = tensor.byte_range
    return file, f"{span[0]}..{span[1]}" if span else ""
