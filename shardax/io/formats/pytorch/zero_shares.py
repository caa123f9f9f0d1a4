"""Whole tensors from the ranks' shares of a DeepSpeed ZeRO checkpoint.

Stages 1 and 2 join each group of parameters and cut that into equal shares. Stage 3 cuts each parameter.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from shardax.aliases import Parsed
from shardax.dtypes import is_float
from shardax.geometry.box import Shape
from shardax.io.files.file import Meter
from shardax.io.formats.header_stream import count_of, size_of
from shardax.io.formats.pytorch.saved_objects import (
    SavedTensor,
    dense_tensor_of,
    entries_of,
    size_in,
    tensor_of,
)
from shardax.io.formats.pytorch.torch_file import TorchFile
from shardax.io.views.joined import concatenate
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import Tensor, View

Shares = Sequence[Sequence[Parsed]]
"""For each rank, its pickled flat tensors: the weights, or one kind of moment."""

_STAGE_2_WEIGHTS = "single_partition_of_fp32_groups"
_STAGE_3_WEIGHTS = "fp32_flat_groups"


def whole_tensors(models: Sequence[TorchFile], ranks: Sequence[TorchFile], meter: Meter) -> dict[str, View]:
    """Returns the model's and the optimizer's tensors, from the model files and each rank's optimizer file."""
    model = models[0]
    if model.root.get("ds_autoep_layers") or model.root.get("autoep_layers"):
        raise ValueError("its experts were split by AutoEP, which shardax does not read")
    views = _buffers(model) | _frozen_parameters(models)
    partition = _Partition(model, ranks)
    views |= partition.tensors(partition.weights, "{}")
    for alias, name in entries_of(model.root.get("shared_params")).items():
        if type(alias) is str and type(name) is str and name in views:
            views[alias] = views[name]
    return views | _optimizer_state(partition, meter)


class _Vector:
    """Flat tensors of one or more files, end to end."""

    def __init__(self, pieces: Sequence[tuple[TorchFile, Parsed]]) -> None:
        self._pieces = [(file, dense_tensor_of(node)) for file, node in pieces]
        tensors = [tensor for _, tensor in self._pieces]
        self.dtype = tensors[0].dtype
        if not all(tensor.is_row_major and tensor.dtype == self.dtype for tensor in tensors):
            raise ValueError("the shares of its ranks are not contiguous, or differ in dtype")
        self._edges = list(itertools.accumulate((tensor.span for tensor in tensors), initial=0))
        self.size = self._edges[-1]

    def cut(self, key: str, start: int, count: int) -> Iterator[View]:
        """Yields the `count` values from `start` on, as a view for each file that they lie in."""
        if count > 0 and start + count > self.size:
            raise ValueError(f"its shares hold {self.size} values, and {key!r} ends at {start + count}")
        index = bisect.bisect_right(self._edges, start) - 1
        while count > 0:
            taken = min(count, self._edges[index + 1] - start)
            if taken:
                file, tensor = self._pieces[index]
                yield file.contiguous(key, tensor, start - self._edges[index], (taken,))
            start += taken
            count -= taken
            index += 1


class _Partition:
    """How the trained parameters are shared out among the ranks.

    Attributes:
        states: Each rank's optimizer state.
        groups: The shape of each parameter by its name, for each group of the optimizer.
    """

    def __init__(self, model: TorchFile, ranks: Sequence[TorchFile]) -> None:
        self.ranks = ranks
        self.states = [rank.root["optimizer_state_dict"] for rank in ranks]
        self.groups = list(map(_shapes, model.root["param_shapes"]))
        self._is_stage_3 = _STAGE_3_WEIGHTS in self.states[0]
        field = _STAGE_3_WEIGHTS if self._is_stage_3 else _STAGE_2_WEIGHTS
        self.weights: Shares = [state[field] for state in self.states]

    def tensors(self, shares: Shares, pattern: str) -> dict[str, View]:
        """Returns a tensor for each parameter, under the key that `pattern` makes of its name."""
        if self._is_stage_3:
            return self._from_stage_3(shares, pattern)
        paddings = self.states[0].get("param_alignment_paddings")
        if not paddings:
            paddings = [[0] * len(group) for group in self.groups]
        views: dict[str, View] = {}
        for shapes, group_paddings, *nodes in zip(self.groups, paddings, *shares, strict=True):
            vector = _Vector(list(zip(self.ranks, nodes, strict=True)))
            views |= self._from_group(vector, shapes, group_paddings, pattern)
        return views

    def _from_stage_3(self, shares: Shares, pattern: str) -> dict[str, View]:
        """Takes an equal piece of each parameter from every rank."""
        vectors = []
        for file, nodes in zip(self.ranks, shares, strict=True):
            vectors.append(_Vector([(file, node) for node in nodes]))
        shapes = {name: shape for group in self.groups for name, shape in group.items()}
        views = {}
        start = 0
        for name, shape in shapes.items():
            key = pattern.format(name)
            size = size_of(shape, name)
            share = -(-size // len(vectors))
            pieces: list[View] = []
            for rank, vector in enumerate(vectors):
                pieces += vector.cut(key, start, min(share, size - rank * share))
            views[key] = _whole(key, shape, pieces, vectors[0].dtype)
            start += share
        for vector in vectors:
            if vector.size != start:
                raise ValueError(
                    f"its parameters make shares of {start} values, but a rank holds {vector.size}"
                )
        return views

    def _from_group(
        self, vector: _Vector, shapes: dict[str, Shape], paddings: Sequence[Parsed], pattern: str
    ) -> dict[str, View]:
        """Cuts the parameters of one group from all ranks' shares, end to end. A padding follows each."""
        views = {}
        start = 0
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            key = pattern.format(name)
            size = size_of(shape, name)
            views[key] = _whole(key, shape, list(vector.cut(key, start, size)), vector.dtype)
            start += size + count_of(padding, "a padding")
        multiple = 2 * len(self.ranks)  # to which a group is padded
        if -(-start // multiple) != -(-vector.size // multiple):
            raise ValueError(
                f"a group of its parameters has {start} values, but its ranks hold {vector.size}"
            )
        return views


def _buffers(model: TorchFile) -> dict[str, View]:
    """Returns the persistent buffers, with floats as float32."""
    module = entries_of(model.root["module"])
    views = {}
    for name in model.root["buffer_names"]:
        if type(name) is str and name in module:
            view = model.view(name, dense_tensor_of(module[name]))
            views[name] = view.astype(np.float32) if is_float(view.dtype) else view
    return views


def _frozen_parameters(models: Sequence[TorchFile]) -> dict[str, View]:
    """Returns the parameters that no optimizer holds. Under stage 3 each rank's model file has a piece."""
    views = {}
    for name, shape in _shapes(models[0].root.get("frozen_param_shapes")).items():
        pieces = [(file, entries_of(file.root["frozen_param_fragments"])[name]) for file in models]
        first = dense_tensor_of(pieces[0][1])
        if len(models) == 1 and first.shape == shape:
            views[name] = models[0].view(name, first)
        else:
            vector = _Vector(pieces)
            views[name] = _whole(name, shape, list(vector.cut(name, 0, size_of(shape, name))), vector.dtype)
    return views


def _optimizer_state(partition: _Partition, meter: Meter) -> dict[str, View]:
    """Returns each parameter's moments and step count, as `optimizer.state.<name>.<kind>`."""
    moments = [_moments(state, len(partition.weights[0])) for state in partition.states]
    if not all(moments):
        return {}
    views: dict[str, View] = {}
    for kind, first_node in moments[0][0].items():
        pattern = f"optimizer.state.{{}}.{kind}"
        if kind == "step":
            views |= _step_counts(partition, first_node, pattern, meter)
        elif type(kind) is str and kind.isidentifier():
            shares = [[of_tensor.get(kind) for of_tensor in of_rank] for of_rank in moments]
            if _covers_weights(shares, partition.weights):
                views |= partition.tensors(shares, pattern)
    return views


def _step_counts(partition: _Partition, step: Parsed, pattern: str, meter: Meter) -> dict[str, View]:
    """Gives every parameter the one `step`, which is an integer or a tensor."""
    keys = [pattern.format(name) for group in partition.groups for name in group]
    if type(step) is int:
        return {key: ArrayTensor(key, np.int32(step), meter) for key in keys}
    if tensor_of(step):
        return {key: partition.ranks[0].view(key, dense_tensor_of(step)) for key in keys}
    return {}


def _moments(state: dict[str, Parsed], count: int) -> list[dict[Parsed, Parsed]]:
    """Returns the inner optimizer's state for each of a rank's flat tensors, or nothing if it is not in the file."""
    inner = state.get("base_optimizer_state") or state.get("optimizer_state_dict") or {}
    if type(inner) is not list:
        inner = entries_of(inner).get("state")
    by_index = entries_of(inner)
    if by_index.keys() != set(range(count)):
        return []
    return [entries_of(by_index[index]) for index in range(count)]


def _covers_weights(moments: Shares, weights: Shares) -> bool:
    """Returns whether there is a value for each weight. An optimizer that offloads to NVMe saves empty tensors."""
    for moment, weight in zip(itertools.chain(*moments), itertools.chain(*weights), strict=True):
        tensor = tensor_of(moment)
        if not isinstance(tensor, SavedTensor) or tensor.span < dense_tensor_of(weight).span:
            return False
    return True


def _whole(key: str, shape: Shape, pieces: Sequence[View], dtype: np.dtype) -> View:
    return concatenate(pieces, 0).reshape(shape) if pieces else Tensor(key, shape, dtype)


def _shapes(node: Parsed) -> dict[str, Shape]:
    return {str(name): size_in(size, f"the shape of {name!r}") for name, size in entries_of(node).items()}
