"""`Plan`: which stored bytes go to which device, and back."""

import functools
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from shardax.aliases import Tree
from shardax.errors import MissingSourceError
from shardax.io.files.file import Meter
from shardax.io.formats.arrays import open_arrays
from shardax.io.formats.detect import open_source
from shardax.io.formats.safetensors.header import SHARD_BYTES
from shardax.io.transfer import loader
from shardax.io.transfer.progress import Progress
from shardax.io.views.checkpoint import Checkpoint
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import View
from shardax.layouts.tree_moves import place
from shardax.layouts.trees import Rebuild, flatten
from shardax.nn.stock_layers import bind_packed
from shardax.planning import costs, exporter
from shardax.planning.carried import check_all_read, follow_export, readable_views
from shardax.planning.entries import Entry
from shardax.planning.export_schemes import SchemeName
from shardax.planning.inverse import Inverse, invert
from shardax.planning.key_globs import matching_keys
from shardax.planning.local import LocalPlan
from shardax.planning.porting.comparison import Comparison, compare
from shardax.shown import Shown
from shardax.text import printable, suggestion


class LeftOut(NamedTuple):
    """The keys that no parameter takes, as in `Plan`. `unread` are unreadable arrays that the user has not ignored."""

    ignored: tuple[str, ...]
    skipped: tuple[str, ...]
    carried: tuple[str, ...]
    unread: tuple[str, ...]


class Plan(Shown, Mapping[str, Entry]):
    """An exact map from a checkpoint to a sharded tree, by parameter path. Make one with `sx.plan`.

    Attributes:
        checkpoint: The source.
        ignored: Its keys that `ignore` left out.
        skipped: The keys of PyTorch's counters, which no Flax layer has. An export copies them.
        carried: Those of `ignored` that an export copies too, such as the vision tower of a built-in model.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        rebuild: Rebuild,
        checkpoint: Checkpoint,
        left_out: LeftOut,
        make: Callable[[], Tree] | None,
        order: Callable[[str], int] | None,
    ) -> None:
        self.checkpoint = checkpoint
        self.ignored = left_out.ignored
        self.skipped = left_out.skipped
        self.carried = left_out.carried
        self._unread = left_out.unread
        self._entries = entries
        self._rebuild = rebuild
        self._make = make
        self._read_counters: dict[str, View] = {}
        self._ordered = entries if order is None else sorted(entries, key=lambda entry: order(entry.path))

    @property
    def device_bytes(self) -> tuple[int, ...]:
        """The bytes that each device will hold, in the order of `mesh.devices.flat`."""
        return tuple(self._device_costs[0].tolist())

    @property
    def padding_bytes(self) -> tuple[int, ...]:
        """How many of each device's bytes are padding."""
        return tuple(self._device_costs[1].tolist())

    def hosts(self, devices_per_host: int | None = None) -> list[costs.Host]:
        """Returns the bytes that each host needs and fetches. An abstract mesh needs `devices_per_host`."""
        return costs.host_bytes(self._entries, devices_per_host)

    def abstract(self) -> Tree:
        """Returns the tree that `load` returns, with a `ShapeDtypeStruct` for each array."""
        return bind_packed(self._rebuild([entry.target.abstract() for entry in self._entries]))

    def load(
        self, progress: Progress = None, *, budget: int | None = None, threads: int | None = None
    ) -> Tree:
        """Reads the tree. Each process reads only what its devices hold, and each byte once.

        Args:
            progress: True for a bar, or a function of `(bytes_done, message)`.
            budget: The host bytes that may be staged or in transit at once; 256 MiB by default. A
                parameter whose local shards are larger than half of it is loaded alone.
            threads: How many threads read; by default one for each core, from 2 to 16.
        """
        jobs: dict[Hashable, loader.LoadRequest] = {}
        for entry in self._ordered:
            if entry.views:
                jobs.setdefault(_identity(entry), entry._load_request())
        values = loader.load(list(jobs.values()), progress=progress, budget=budget, threads=threads)
        loaded = dict(zip(jobs, values, strict=True))
        self._counters()  # while the files are sure to be there
        initial = self._initial_values()
        leaves = [loaded[_identity(entry)] if entry.views else initial[entry.path] for entry in self._entries]
        tree = self._rebuild(leaves)
        return bind_packed(tree) if any(entry.format for entry in self._entries) else tree

    def local(self, rank: int, *, like: Tree = None, overlay: Tree = None) -> LocalPlan:
        """Returns the plan for one rank's own pieces, for `shard_map` code and serving runtimes.

        Args:
            rank: The device's position in `mesh.devices.flat`.
            like: A tree of the slots to fill, in their local shapes. They are checked against the layouts.
            overlay: A checkpoint or dict, by parameter path, of pieces that are this rank's already.
                Each is taken whole: no rule, quantizer or layout is applied to it again.
        """
        if overlay is not None and not isinstance(overlay, Checkpoint):
            overlay = open_arrays(overlay, None, None)
        return LocalPlan(self._entries, self._rebuild, rank, like, overlay)

    def export(
        self,
        tree: Tree,
        folder: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        kept: Literal["write", "omit"] | None = None,
        copy: str | Sequence[str] | None = None,
        scheme: SchemeName | None = None,
        files: Mapping[str, bytes | os.PathLike[str]] | None = None,
        shard_bytes: int = SHARD_BYTES,
        progress: Progress = None,
    ) -> None:
        """Writes `tree`, in any layout, as safetensors in the checkpoint's form, by inverting the rules.

        Nothing is gathered, and the result appears at once or not at all. Every process must call it.

        Args:
            tree: The parameters. Packed weights stay packed; to write them dense, pass `sx.dequantize(tree)`.
            folder: Local, or under s3:// or gs://. A model that it holds is replaced, and other files stay.
            dtype: The dtype of dense floating-point tensors. None never rounds: it takes the source's dtypes if they
                hold the tree's values exactly, and the tree's otherwise.
            kept: What to do with parameters that kept their initial value. "omit" leaves them out. "write"
                stores them under their paths, or under the key in `first_of(key(...), keep())`.
            copy: Globs of the `ignored` keys to copy from the source. By default they are the `carried` ones.
            scheme: How packed weights are stored: "compressed-tensors", which transformers and vLLM read, for
                integers and `FP8()`, or "mlx" for `Affine` and `MXFP4`. By default the source's, or else the format's.
            files: More files to publish with the weights, beside the source's config, tokenizer and code.
            shard_bytes: The size at which a new file is started.
            progress: As for `load`.
        """
        keys = self.carried if copy is None else matching_keys(self.ignored, copy, "copy", "the ignored keys")

        def inverted() -> Inverse:
            copied = readable_views(self.checkpoint, keys, "`copy=()`")
            return self._inverse(tree, copied, dtype, kept, scheme)

        exporter.write(inverted, folder, files, shard_bytes, progress)
        follow_export(self.checkpoint, keys, folder)

    def compare(
        self, tree: Tree, run: Callable[[Tree], object], recorded: Tree, *, tolerance: float = 1e-3
    ) -> Comparison:
        """Runs the model, and finds the first module whose output differs from the one that PyTorch recorded.

            found = plan.compare(model, lambda model: model(pixels), "outputs.safetensors")
            assert found.first is None, found

        Modules are paired by the tensors that they load. Channels may be first or last.

        Args:
            tree: The loaded NNX model or Linen variables, in any layout.
            run: Takes a copy of `tree`, and calls it on the inputs that PyTorch had.
            recorded: Anything that `sx.open` takes, with each module's output under the module's name.
            tolerance: The relative error, by norm, that counts as a difference.
        """
        return compare(self._entries, self.checkpoint, tree, run, open_source(recorded), tolerance)

    def __getitem__(self, path: str) -> Entry:
        if path not in self._by_path:
            raise MissingSourceError(
                f"The plan has no parameter {path!r}.{suggestion(path, self._by_path, 'paths')}"
            )
        return self._by_path[path]

    def __contains__(self, path: object) -> bool:
        return path in self._by_path

    def __iter__(self) -> Iterator[str]:
        return (entry.path for entry in self._ordered)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        held = self.device_bytes
        padding = self.padding_bytes
        lines = [
            f"Plan: {len(self)} parameters from {self.checkpoint.name}",
            f"  {len(held)} device(s), each with at most {max(held):,} bytes, {max(padding):,} of them padding",
        ]
        uncut = [entry.path for entry in self._entries if entry.uncut]
        notes = {
            "replicated along an axis that the mesh does not divide": uncut,
            "rounded on load": [entry.path for entry in self._entries if entry.lossy],
            "kept as initialised": [entry.path for entry in self._entries if entry.kept],
            "ignored": self.ignored,
            "skipped": self.skipped,
        }
        lines += [f"  {len(names)} {note}, such as {names[0]!r}" for note, names in notes.items() if names]
        return "\n".join(map(printable, lines))

    @functools.cached_property
    def _by_path(self) -> dict[str, Entry]:
        return {path: entry for entry in self._entries for path in (entry.path, *entry.aliases)}

    @functools.cached_property
    def _device_costs(self) -> tuple[np.ndarray, np.ndarray]:
        return costs.device_bytes(self._entries)

    def _inverse(
        self,
        tree: Tree,
        copied: Mapping[str, View],
        dtype: DTypeLike | None,
        kept: str | None,
        scheme: str | None,
    ) -> Inverse:
        """Describes the export of `tree`, with the `copied` entries beside it."""
        check_all_read(self.checkpoint, self._unread)
        carried = {**self._counters(), **copied}
        return invert(self._ordered, self.checkpoint, carried, tree, dtype, kept, scheme)

    def _counters(self) -> dict[str, View]:
        """Reads the `skipped` tensors, once."""
        for key in self.skipped:
            if key not in self._read_counters:
                self._read_counters[key] = ArrayTensor(key, np.asarray(self.checkpoint[key]), Meter())
        return self._read_counters

    def _initial_values(self) -> dict[str, Tree]:
        """Returns the values of the kept parameters in their layouts, by path."""
        kept = [entry for entry in self._entries if not entry.views]
        values = {entry.path: entry.leaf.value for entry in kept}
        if kept and self._make is not None:
            values = _initialised(self._make, set(values))
        return {entry.path: place(values[entry.path], entry.target) for entry in kept}


def _initialised(make: Callable[[], Tree], paths: set[str]) -> dict[str, Tree]:
    """Returns the leaves of `make()` at these `paths`. The compiler drops the initialisers of all others."""

    def chosen_leaves() -> dict[str, Tree]:
        leaves, _ = flatten(make())
        return {leaf.path: leaf.value for leaf in leaves if leaf.path in paths}

    return jax.jit(chosen_leaves)()


def _identity(entry: Entry) -> Hashable:
    """Returns a value that is equal for leaves of a plain pytree that are tied by having the same rule and layout."""
    if entry.leaf.variable is not None:
        return entry
    return entry.keys, repr([rule for rule, _ in entry.rules]), entry.target
