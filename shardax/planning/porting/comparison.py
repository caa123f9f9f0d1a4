"""Comparing each module's output with the one that PyTorch recorded."""

import contextvars
import dataclasses
import functools
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen

from shardax.errors import ConfigError, MissingSourceError
from shardax.io.transfer.read_path import read_box
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.tree_moves import for_computing
from shardax.layouts.trees import dotted
from shardax.planning.entries import Entry
from shardax.planning.porting.layer_types import nnx_modules, within_collection
from shardax.planning.porting.transformers_names import loaded_name
from shardax.shown import Shown
from shardax.text import suggestion

_RECORD: contextvars.ContextVar[Callable[[str, Any], Any]] = contextvars.ContextVar("record")


@dataclasses.dataclass(frozen=True)
class Compared:
    """One module's output.

    Attributes:
        path: The module here.
        name: The module in PyTorch.
        error: The norm of the difference over that of PyTorch's output. Infinite if their sizes differ.
    """

    path: str
    name: str
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Shown):
    """What `Plan.compare` found.

    Attributes:
        modules: Those that both sides recorded, in the order in which they finished.
        tolerance: The relative error above which one differs.
    """

    modules: tuple[Compared, ...]
    tolerance: float

    @property
    def first(self) -> Compared | None:
        """The first module that differs, or None."""
        return next((module for module in self.modules if module.error > self.tolerance), None)

    def __repr__(self) -> str:
        return str(self._figure().text)


def compare(
    entries: Sequence[Entry],
    source: Checkpoint,
    tree: Any,
    run: Callable[[Any], Any],
    recorded: Checkpoint,
    tolerance: float,
) -> Comparison:
    """See `Plan.compare`."""
    if (
        not callable(run)
        or isinstance(tolerance, bool)
        or not (isinstance(tolerance, int | float) and tolerance >= 0)
    ):
        raise ConfigError(
            "`run` is a function such as `lambda model: model(inputs)`, and `tolerance` a number of at least 0, "
            f"but they are a {type(run).__name__} and {tolerance!r}."
        )
    names = _torch_names(entries)
    layers = _layers(entries)

    def find(name: str) -> str | None:
        return next((n for n in (name, loaded_name(name, source.config)) if n in recorded), None)

    finished, outputs = _outputs(tree, run, {path for path in names if any(map(find, names[path]))})
    rows = []
    for path in finished:
        if len(outputs[path]) < len(names[path]):  # a stack that is called at once, as experts are
            continue
        for call, (name, ours) in enumerate(zip(map(find, names[path]), outputs[path], strict=False)):
            error = None if name is None else _error(ours, read_box(recorded[name]))
            # A block may end at another point than PyTorch's does, but a layer may not.
            if name is not None and (error is not None or path in layers):
                shown = f"{path}[{call}]" if len(names[path]) > 1 else path
                rows.append((call, Compared(shown, name, np.inf if error is None else error)))
    if not rows:
        example = next((own[0] for own in names.values()), "")
        raise MissingSourceError(
            f"{recorded.name} has the output of no module that `run` called, such as {example!r}."
            f"{suggestion(example, recorded)} `run` must call the model that it is given."
        )
    return Comparison(_in_running_order(rows), tolerance)


def _in_running_order(rows: list[tuple[int, Compared]]) -> tuple[Compared, ...]:
    """A scan traces each module once, so its layers are put one after the other."""
    ordered: list[Compared] = []
    scanned: list[tuple[int, Compared]] = []
    for call, row in rows:
        if row.path.endswith("]"):
            scanned.append((call, row))
            continue
        ordered += [*(row for _, row in sorted(scanned, key=lambda pair: pair[0])), row]
        scanned.clear()
    return (*ordered, *(row for _, row in sorted(scanned, key=lambda pair: pair[0])))


def _owners(entry: Entry) -> Iterator[str]:
    for path in (entry.path, *entry.aliases):
        yield (within_collection(path) if entry.leaf.variable is None else path).rpartition(".")[0]


def _layers(entries: Sequence[Entry]) -> set[str]:
    weights = (entry for entry in entries if entry.path.endswith(("kernel", "embedding", "scale")))
    return {owner for entry in weights for owner in _owners(entry)}


def _torch_names(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """For each module, the one in PyTorch that has exactly its tensors; for a scanned layer, one for each step."""
    keys: dict[str, set[str]] = {}
    stacks: dict[str, list[str]] = {}
    users: dict[str, set[str]] = {}
    for entry in entries:
        if not entry.keys or entry.aliases:
            continue
        (owner,) = _owners(entry)
        for key in entry.keys:
            users.setdefault(key, set()).add(owner)
        if any(step.startswith("stack") for step in entry.steps):
            is_joined = any(step.startswith("concat") for step in entry.steps)
            stacks.setdefault(owner, [] if is_joined else [key.rpartition(".")[0] for key in entry.keys])
        steps = owner.split(".")
        for count in range(1, len(steps) + 1) if owner else ():
            keys.setdefault(".".join(steps[:count]), set()).update(entry.keys)
    counts: dict[str, int] = {}
    for steps in (key.split(".") for key in users):
        for count in range(len(steps)):
            counts[".".join(steps[:count])] = counts.get(".".join(steps[:count]), 0) + 1

    def are_all_of(path: str, names: list[str]) -> bool:
        is_alone = all(f"{user}.".startswith(f"{path}.") for key in keys[path] for user in users[key])
        return is_alone and all(names) and sum(counts.get(name, 0) for name in names) == len(keys[path])

    found: dict[str, str] = {}
    for path in sorted(keys, key=len):  # so that the innermost of several wrappers is left
        homes = [key.replace(".", "/").rpartition("/")[0] for key in keys[path]]
        name = posixpath.commonpath(homes).replace("/", ".")
        if path not in stacks and are_all_of(path, [name]):
            found[name] = path
    scanned = {
        path: names for path, names in stacks.items() if names and (not path or are_all_of(path, names))
    }
    return {path: [name] for name, path in found.items()} | scanned


def _outputs(
    tree: Any, run: Callable[[Any], Any], wanted: set[str]
) -> tuple[list[str], dict[str, list[Any]]]:
    """Returns the `wanted` modules in the order in which they finish, and what each call of them returned."""
    outputs: dict[str, list[Any]] = {}

    def record(path: str, result: Any) -> Any:
        arrays = [leaf for leaf in jax.tree.leaves(result) if hasattr(leaf, "shape")]
        if path not in wanted or not arrays:
            return result
        output = arrays[0]
        calls = outputs.setdefault(path, [])

        def keep(value: Any) -> Any:
            calls.append(np.array(value))
            return value

        if not isinstance(output, jax.core.Tracer):
            keep(output)
            return result
        # Linen's scan refuses a callback with effects, so the value passes through a pure one.
        like = jax.ShapeDtypeStruct(output.shape, output.dtype)
        kept = jax.pure_callback(keep, like, output, vmap_method="expand_dims")
        return jax.tree.map(lambda leaf: kept if leaf is output else leaf, result)

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        result = call(*args, **kwargs)
        is_call = context.method_name == "__call__" and context.module.scope is not None
        return record(dotted(context.module.path), result) if is_call else result

    tree = for_computing(tree)  # a copy, whose classes may be changed
    for keys, module in list(nnx_modules(tree)):
        if dotted(keys) in wanted and callable(module) and not hasattr(module, "recorded_as"):
            module.recorded_as = dotted(keys)
            object.__setattr__(module, "__class__", _recording(type(module)))  # type: ignore[arg-type]
    token = _RECORD.set(record)
    try:
        with linen.intercept_methods(intercept), _jit_key()(object()):
            jax.block_until_ready(run(tree))
    finally:
        _RECORD.reset(token)
    return list(outputs), outputs


@functools.cache
def _jit_key() -> Any:
    """Returns a context that `jit` tells apart.

    A function traced before would record nothing, or into an earlier run.
    """
    return jax.make_user_context()


@functools.cache
def _recording(kind: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _RECORD.get()(self.recorded_as, kind.__call__(self, *args, **kwargs))

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _error(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """Returns the least over the ways in which PyTorch may have ordered the axes. None if none fits."""
    ours = ours.astype(np.float64)
    theirs = theirs.astype(np.float64)
    orders = [theirs]
    if theirs.ndim > 2:
        orders += [np.moveaxis(theirs, 1, -1), theirs.swapaxes(0, 1)]  # channels first, and time first

    def error(ours: np.ndarray, theirs: np.ndarray) -> float:
        counted = ~(np.isinf(theirs) & (ours == theirs))  # masked alike
        with np.errstate(invalid="ignore"):
            return float(
                np.linalg.norm(ours[counted] - theirs[counted])
                / max(float(np.linalg.norm(theirs[counted])), 1e-30)
            )

    errors = [error(ours.ravel(), order.ravel()) for order in orders if order.size == ours.size]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).min()) if errors else None
