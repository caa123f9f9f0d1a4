"""Comparing each module's output with the one that PyTorch recorded."""

import collections
import dataclasses
import itertools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from shardax.aliases import Tree
from shardax.errors import ConfigError, MissingSourceError
from shardax.io.transfer.read_path import read_box
from shardax.io.views.checkpoint import Checkpoint
from shardax.planning.entries import Entry
from shardax.planning.porting.layer_types import ancestors, within_collection
from shardax.planning.porting.output_recording import recorded_outputs
from shardax.planning.porting.transformers_names import loaded_name
from shardax.shown import Shown
from shardax.text import suggestion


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
    tree: Tree,
    run: Callable[[Tree], object],
    recorded: Checkpoint,
    tolerance: float,
) -> Comparison:
    """Does the work of `Plan.compare`."""
    is_number = isinstance(tolerance, int | float) and not isinstance(tolerance, bool)
    if not callable(run) or not (is_number and tolerance >= 0):
        raise ConfigError(
            "`run` is a function such as `lambda model: model(inputs)`, and `tolerance` a number of at least 0, "
            f"but they are a {type(run).__name__} and {tolerance!r}."
        )
    names = _torch_names(entries)
    layers = _layers(entries)

    def recorded_name(name: str) -> str | None:
        for spelling in (name, loaded_name(name, source.config)):
            if spelling in recorded:
                return spelling
        return None

    wanted = {path for path in names if any(map(recorded_name, names[path]))}
    rows = []
    for path, outputs in recorded_outputs(tree, run, wanted).items():
        if len(outputs) < len(names[path]):  # a stack that is called at once, as experts are
            continue
        for call, stored_name in enumerate(names[path]):
            name = recorded_name(stored_name)
            if name is None:
                continue
            error = _least_error(outputs[call], read_box(recorded[name]))
            # A block may end at another point than PyTorch's does, but a layer may not.
            if error is None and path not in layers:
                continue
            shown = f"{path}[{call}]" if len(names[path]) > 1 else path
            rows.append((call, Compared(shown, name, np.inf if error is None else error)))
    if not rows:
        example = next((module_names[0] for module_names in names.values()), "")
        raise MissingSourceError(
            f"{recorded.name} has the output of no module that `run` called, such as {example!r}."
            f"{suggestion(example, recorded)} `run` must call the model that it is given."
        )
    return Comparison(_in_running_order(rows), tolerance)


def _in_running_order(rows: list[tuple[int, Compared]]) -> tuple[Compared, ...]:
    """Sorts each run of scanned modules by step, since a scan traces each module once for all its layers."""
    ordered: list[Compared] = []
    for is_scanned, group in itertools.groupby(rows, key=lambda pair: pair[1].path.endswith("]")):
        pairs = list(group)
        if is_scanned:
            pairs.sort(key=lambda pair: pair[0])
        ordered += [row for _, row in pairs]
    return tuple(ordered)


def _owners(entry: Entry) -> Iterator[str]:
    """Yields the path of each module that holds the parameter."""
    for path in (entry.path, *entry.aliases):
        if entry.leaf.variable is None:
            path = within_collection(path)
        yield path.rpartition(".")[0]


def _layers(entries: Sequence[Entry]) -> set[str]:
    weights = (entry for entry in entries if entry.path.endswith(("kernel", "embedding", "scale")))
    return {owner for entry in weights for owner in _owners(entry)}


def _torch_names(entries: Sequence[Entry]) -> dict[str, list[str]]:
    """Returns, for each module, the one in PyTorch that has exactly its tensors. A scanned one has a list of them."""
    keys: dict[str, set[str]] = {}  # all that each module loads, with its children
    stacks: dict[str, list[str]] = {}  # the module in PyTorch at each step of a scanned one
    users: dict[str, set[str]] = {}  # the modules that load each key themselves
    for entry in entries:
        if not entry.keys or entry.aliases:
            continue
        (owner,) = _owners(entry)
        for key in entry.keys:
            users.setdefault(key, set()).add(owner)
        if any(step.startswith("stack") for step in entry.steps):
            is_joined = any(step.startswith("concat") for step in entry.steps)
            stacks.setdefault(owner, [] if is_joined else [key.rpartition(".")[0] for key in entry.keys])
        if owner:
            for path in (*ancestors(owner)[1:], owner):
                keys.setdefault(path, set()).update(entry.keys)
    key_counts = collections.Counter(name for key in users for name in ancestors(key))

    def has_same_tensors(path: str, names: list[str]) -> bool:
        all_users = {user for key in keys[path] for user in users[key]}
        is_only_user = all(f"{user}.".startswith(f"{path}.") for user in all_users)
        return is_only_user and all(names) and sum(key_counts[name] for name in names) == len(keys[path])

    path_by_name: dict[str, str] = {}
    for path in sorted(keys, key=len):  # so that the innermost of several wrappers is left
        name = _common_module(keys[path])
        if path not in stacks and has_same_tensors(path, [name]):
            path_by_name[name] = path
    found = {path: [name] for name, path in path_by_name.items()}
    for path, names in stacks.items():
        if names and (not path or has_same_tensors(path, names)):
            found[path] = names
    return found


def _common_module(keys: Iterable[str]) -> str:
    """Returns the innermost module that holds all `keys`."""
    folders = [key.replace(".", "/").rpartition("/")[0] for key in keys]
    return posixpath.commonpath(folders).replace("/", ".")


def _least_error(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """Returns the least error over the ways in which PyTorch may have ordered the axes, or None if the sizes differ."""
    if ours.size != theirs.size:
        return None
    ours = ours.astype(np.float64)
    theirs = theirs.astype(np.float64)
    orders = [theirs]
    if theirs.ndim > 2:
        orders += [np.moveaxis(theirs, 1, -1), theirs.swapaxes(0, 1)]  # channels first, and time first
    errors = [_relative_error(ours.ravel(), order.ravel()) for order in orders]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).min())


def _relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    masked_alike = np.isinf(theirs) & (ours == theirs)
    ours = ours[~masked_alike]
    theirs = theirs[~masked_alike]
    with np.errstate(invalid="ignore"):
        reference = max(float(np.linalg.norm(theirs)), 1e-30)
        return float(np.linalg.norm(ours - theirs) / reference)
