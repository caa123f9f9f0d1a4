"""DeepSpeed ZeRO: each rank's `torch.save` file holds its share of the flattened float32 weights and moments.

Stages 1 and 2 cut each group of parameters, joined, into equal shares. Stage 3 cuts each parameter.
"""

import bisect
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardax.dtypes import is_float
from shardax.errors import CheckpointError
from shardax.geometry.box import Shape
from shardax.io.files.folder import Folder, is_inside
from shardax.io.formats.header_stream import count_of, damage_named, shape_of, size_of
from shardax.io.formats.pytorch import rank_files
from shardax.io.formats.pytorch.saved_objects import (
    SavedTensor,
    dense_tensor_of,
    entries_of,
    size_in,
    tensor_of,
)
from shardax.io.formats.pytorch.torch_file import TorchFile
from shardax.io.formats.safetensors.header import read_header
from shardax.io.formats.safetensors.reader import loose_files
from shardax.io.formats.weight_names import holds_weights
from shardax.io.views.checkpoint import Entries, Extras, Scalar
from shardax.io.views.joined import concatenate
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import Tensor, View
from shardax.limits import MAX_DEVICES

_KIND = "a DeepSpeed checkpoint"
_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_MODEL_FILE = "mp_rank_00_model_states.pt"
_RANKS_MODEL_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_STEP_FILES = ("_model_states.pt", "_optim_states.pt")
_MODEL_PARALLEL = re.compile(r".*mp_rank_(?!00)\d+_.*\.pt|(layer|expp_rank)_\d+.*_states\.pt")
_OF_THE_SHARES = ("buffer_names.", "param_shapes.", "frozen_param_", "shared_params.")
_STAGE_2_WEIGHTS = "single_partition_of_fp32_groups"
_STAGE_3_WEIGHTS = "fp32_flat_groups"


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the folder is one step's, or has the file `latest`, which names one."""
    names = [] if only else folder.names()
    return any(name == "latest" or name.endswith(_STEP_FILES) for name in names) and not _holds_tensors(
        folder
    )


def _holds_tensors(folder: Folder) -> bool:
    """Under stage 3 a trainer may leave a safetensors file of empty tensors beside the step that has them."""
    files = loose_files(folder)
    if len(files) != 1:
        return holds_weights(folder)
    views = read_header(folder.file(files[0]), folder.meter)[0]
    return bool(views) and all(view.size for view in views.values())


def read(folder: Folder, only: str | None) -> dict[str, View]:
    """The model's tensors as `zero_to_fp32.py` gives them, and the optimizer's as `optimizer.state.<name>.<kind>`."""
    step = _step_in(folder)
    where = posixpath.join(folder.name, step).rstrip("/")
    names = folder.listed(step)[0]

    def opened(names: Sequence[str]) -> list[TorchFile]:
        return rank_files.opened(folder, [posixpath.join(step, name) for name in names])

    if split := sorted(filter(_MODEL_PARALLEL.fullmatch, names)):
        raise CheckpointError(
            f"{where} has {split[0]}, so its model was split by tensor, pipeline or expert parallelism, which "
            "its files do not describe. Merge it with the trainer's own converter, or open each file with sx.open "
            "and join their tensors with rules."
        )
    shares = {int(match[1]): match[0] for match in map(_OPTIMIZER_FILE.fullmatch, names) if match}
    first_model = _MODEL_FILE if _MODEL_FILE in names else _RANKS_MODEL_FILE.format(0)
    _require(where, [0] * (first_model not in names), "model")
    (model,) = opened([first_model])
    with damage_named(where, _KIND):
        if not shares and first_model == _MODEL_FILE and not model.root.get("param_shapes"):
            return model.views()  # it ran without ZeRO
        world = count_of(model.root["dp_world_size"], "the number of ranks")
        ranks = opened([shares[rank] for rank in sorted(shares)])
        if ranks:  # with sequence parallelism there are more shares than data-parallel ranks
            counts = ranks[0].root["optimizer_state_dict"]["partition_count"]
            world = max(shape_of(counts[:32] if type(counts) is list else [counts], "the number of ranks"))
        if not 0 < world <= MAX_DEVICES or max(shares, default=0) >= world:
            raise ValueError(f"it is of {world} ranks, but has {len(shares)} optimizer files")
        _require(where, [rank for rank in range(world) if rank not in shares], "optimizer")
        models = [model]
        if first_model != _MODEL_FILE and entries_of(model.root.get("frozen_param_shapes")):
            others = [_RANKS_MODEL_FILE.format(rank) for rank in range(1, world)]
            _require(where, [rank for rank, name in enumerate(others, 1) if name not in names], "model")
            models += opened(others)
        views = _tensors(models, ranks, folder)
    return Entries(views, Extras(read_scalars=lambda: _progress(model)))


def _progress(model: TorchFile) -> dict[str, Scalar]:
    """Returns the step counts, the schedule and the user's own values, without what describes the shares."""
    return {key: value for key, value in model.scalars().items() if not key.startswith(_OF_THE_SHARES)}


def _step_in(folder: Folder) -> str:
    if not folder.has("latest"):
        return ""
    step = folder.read("latest").decode("utf-8-sig", errors="replace").strip()
    if not is_inside(step) or len(step) > 255 or not folder.listed(step)[0]:
        raise CheckpointError(
            f"{folder.name}/latest names {step[:80]!r}, which is no folder there. Open one of {folder.listed()[1]}."
        )
    return step


def _require(where: str, missing: Sequence[int], kind: str) -> None:
    if missing:
        raise CheckpointError(
            f"{where} lacks the {kind} files of the ranks {list(missing[:40])}. Copy them from the hosts that "
            "wrote them."
        )


class _Vector:
    """Flat tensors of one or more files, end to end."""

    def __init__(self, pieces: Sequence[tuple[TorchFile, Any]]) -> None:
        self._pieces = [(file, dense_tensor_of(node)) for file, node in pieces]
        if not all(t.is_row_major and t.dtype == self._pieces[0][1].dtype for _, t in self._pieces):
            raise ValueError("the shares of its ranks are not contiguous, or differ in dtype")
        self._edges = list(itertools.accumulate((tensor.span for _, tensor in self._pieces), initial=0))
        self.size, self.dtype = self._edges[-1], self._pieces[0][1].dtype

    def cut(self, key: str, start: int, count: int) -> Iterator[View]:
        if count > 0 and start + count > self.size:
            raise ValueError(f"its shares hold {self.size} values, and {key!r} ends at {start + count}")
        index = bisect.bisect_right(self._edges, start) - 1
        while count > 0:
            if taken := min(count, self._edges[index + 1] - start):
                file, tensor = self._pieces[index]
                yield file.stretch(key, tensor, start - self._edges[index], (taken,))
            start = start + taken
            count = count - taken
            index = index + 1


def _tensors(models: Sequence[TorchFile], ranks: Sequence[TorchFile], folder: Folder) -> dict[str, View]:
    model = models[0]
    states = [rank.root["optimizer_state_dict"] for rank in ranks]
    if model.root.get("ds_autoep_layers") or model.root.get("autoep_layers"):
        raise ValueError("its experts were split by AutoEP, which shardax does not read")
    module = entries_of(model.root["module"])
    views = dict[str, View]()
    for name in model.root["buffer_names"]:
        if type(name) is str and name in module:  # else it is not persistent
            view = model.view(name, dense_tensor_of(module[name]))
            views[name] = view.astype(np.float32) if is_float(view.dtype) else view
    for name, shape in _shapes(model.root.get("frozen_param_shapes")).items():
        pieces = [(file, entries_of(file.root["frozen_param_fragments"])[name]) for file in models]
        if len(models) == 1 and dense_tensor_of(pieces[0][1]).shape == shape:
            views[name] = model.view(name, dense_tensor_of(pieces[0][1]))
        else:
            vector = _Vector(pieces)
            views[name] = _whole(name, shape, list(vector.cut(name, 0, size_of(shape, name))), vector.dtype)

    groups = list(map(_shapes, model.root["param_shapes"]))
    by_parameter = _STAGE_3_WEIGHTS in states[0]
    gaps = states[0].get("param_alignment_paddings") or [[0] * len(group) for group in groups]

    def parameters(shares: Sequence[Sequence[Any]], pattern: str) -> dict[str, View]:
        """From each rank's flat tensors."""
        if by_parameter:
            vectors = [
                _Vector([(rank, node) for node in own]) for rank, own in zip(ranks, shares, strict=True)
            ]
            return _from_each_rank(vectors, {n: s for group in groups for n, s in group.items()}, pattern)
        found: dict[str, View] = {}
        for group, after, *pieces in zip(groups, gaps, *shares, strict=True):
            found |= _from_all_ranks(
                _Vector(list(zip(ranks, pieces, strict=True))), group, after, len(ranks), pattern
            )
        return found

    weights = [state[_STAGE_3_WEIGHTS if by_parameter else _STAGE_2_WEIGHTS] for state in states]
    views |= parameters(weights, "{}")
    trained = [name for group in groups for name in group]
    for alias, name in entries_of(model.root.get("shared_params")).items():
        if type(alias) is type(name) is str and name in views:
            views[alias] = views[name]

    moments = [_moments(state, len(weights[0])) for state in states]
    for kind, first in moments[0][0].items() if all(moments) else ():
        pattern = f"optimizer.state.{{}}.{kind}"
        nodes = [[own.get(kind) for own in rank] for rank in moments]
        if kind == "step":
            step = tensor_of(first)
            for key in map(pattern.format, trained) if type(first) is int or step else ():
                views[key] = (
                    ranks[0].view(key, dense_tensor_of(first))
                    if step
                    else ArrayTensor(key, np.int32(first), folder.meter)
                )
        elif type(kind) is str and kind.isidentifier() and _are_like(nodes, weights):
            views |= parameters(nodes, pattern)
    return views


def _from_each_rank(vectors: Sequence[_Vector], shapes: dict[str, Shape], pattern: str) -> dict[str, View]:
    views = {}
    start = 0
    for name, shape in shapes.items():
        key = pattern.format(name)
        size = size_of(shape, name)
        share = -(-size // len(vectors))
        pieces = [p for r, v in enumerate(vectors) for p in v.cut(key, start, min(share, size - r * share))]
        views[key] = _whole(key, shape, pieces, vectors[0].dtype)
        start = start + share
    if sizes := {vector.size for vector in vectors} - {start}:
        raise ValueError(f"its parameters make shares of {start} values, but a rank holds {sizes.pop()}")
    return views


def _from_all_ranks(
    vector: _Vector, shapes: dict[str, Shape], gaps: Sequence[Any], world: int, pattern: str
) -> dict[str, View]:
    views = {}
    start = 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        key = pattern.format(name)
        size = size_of(shape, name)
        views[key] = _whole(key, shape, list(vector.cut(key, start, size)), vector.dtype)
        start += size + count_of(gap, "a padding")
    if -(-start // (2 * world)) != -(-vector.size // (2 * world)):  # a group is padded to a multiple of that
        raise ValueError(f"a group of its parameters has {start} values, but its ranks hold {vector.size}")
    return views


def _whole(key: str, shape: Shape, pieces: Sequence[View], dtype: np.dtype) -> View:
    return concatenate(pieces, 0).reshape(shape) if pieces else Tensor(key, shape, dtype)


def _moments(state: dict[str, Any], count: int) -> list[dict[Any, Any]]:
    """Returns the inner optimizer's state for each of a rank's flat tensors, or nothing if it is not in the file."""
    inner = state.get("base_optimizer_state") or state.get("optimizer_state_dict") or {}
    found = entries_of(inner if type(inner) is list else entries_of(inner).get("state"))
    return [entries_of(found[index]) for index in range(count)] if found.keys() == set(range(count)) else []


def _are_like(moments: Sequence[Sequence[Any]], weights: Sequence[Sequence[Any]]) -> bool:
    """Returns whether there is a value for each weight. An optimizer that offloads to NVMe saves empty tensors here."""
    pairs = zip(itertools.chain(*moments), itertools.chain(*weights), strict=True)
    return all(
        isinstance(found := tensor_of(moment), SavedTensor) and found.span >= dense_tensor_of(weight).span
        for moment, weight in pairs
    )


def _shapes(node: Any) -> dict[str, Shape]:
    return {str(name): size_in(size, f"the shape of {name!r}") for name, size in entries_of(node).items()}
