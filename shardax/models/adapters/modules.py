"""Finding which of a model's layers make up each module that PEFT can adapt.

One module may be several layers, as a fused projection is. To find out, a layer's rule is applied to tensors whose
values are their own positions.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import numpy as np

from shardax.errors import ExportError, RuleError
from shardax.geometry.box import Box, Shape
from shardax.io.views.view import Tensor
from shardax.layouts.features import kernel_shape
from shardax.layouts.trees import dotted
from shardax.models.adapters.low_rank import Adapter, padded, stack_of, summed
from shardax.models.adapters.torch_names import TorchNames, WeightSource
from shardax.nn.sites import Site
from shardax.planning.rule_table import evaluate
from shardax.planning.rules import Rule, with_inner_rules

WITHIN_ATTENTION = ".base_layer.out_proj"
"""PEFT adapts `torch.nn.MultiheadAttention` as one module, and keeps its second adapter under this."""

_TENSOR_STRIDE = (
    1 << 44
)  # a position is the number of its tensor times this, plus its row-major index in that tensor
_INDEX_STEPS = ("transpose", "reshape", "split", "__getitem__")


@dataclasses.dataclass(frozen=True)
class Adaptable:
    """A module or a bare weight that PEFT can adapt, which is called a target.

    Attributes:
        shape: `[in, out]`, after the axes of a stack of layers or experts.
        parameter: Whether it is a bare weight, and no module.
        embedding: Whether its inputs are tokens.
        stored: Its name in the checkpoint, which may differ from that in a loaded model.
        transposed: Whether its weight has its inputs before its outputs.
    """

    shape: Shape
    parameter: bool = False
    embedding: bool = False
    stored: str | None = None
    transposed: bool = False


@dataclasses.dataclass(frozen=True)
class _Link:
    """Says that `columns` of the layer at `path` are `outputs` of the target `name`, and its rows are `inputs`."""

    name: str
    path: str
    index: tuple[int, ...]  # of one matrix in a stack of layers, unless the target is that whole stack
    columns: np.ndarray
    outputs: np.ndarray
    inputs: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Run:
    """A `_Link` without its names, which all layers share. It leads to the rule's key of this `number`."""

    number: int
    transposed: bool
    index: tuple[int, ...]
    columns: np.ndarray
    outputs: np.ndarray
    inputs: np.ndarray


class _Positions(Tensor):
    """A tensor whose values say where they are."""

    __slots__ = ("number",)

    def __init__(self, key: str, shape: Shape, number: int) -> None:
        super().__init__(key, shape, np.int64)
        self.number = number

    def read_box(self, box: Box) -> np.ndarray:
        return self.number * _TENSOR_STRIDE + np.ravel_multi_index(tuple(np.ogrid[box.slices]), self.shape)


class Modules:
    """Holds a model's `targets` by their names in PyTorch, and converts between their adapters and its layers'."""

    def __init__(self, sites: Mapping[str, Site], names: TorchNames) -> None:
        self.targets: dict[str, Adaptable] = {}
        self._sites = sites
        self._names = names
        self._runs: dict[Hashable, list[_Run]] = {}
        self._links = [link for path, site in sites.items() for link in self._links_of(path, site)]

    def layers(self) -> dict[str, list[str]]:
        """Returns the paths of each target's layers."""
        paths: dict[str, list[str]] = {}
        for link in self._links:
            paths.setdefault(link.name, []).append(link.path)
        return paths

    def outgoing(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        """Turns adapters by layer into adapters by target."""
        if lost := sorted(adapters.keys() - {link.path for link in self._links}):
            raise ExportError(
                f"{lost[0]} has an adapter, but its rule does not load it from the `weight` of a module that PEFT "
                "adapts. Give it a rule such as sx.key('name.weight').T, or merge the adapter."
            )
        pieces: dict[str, list[Adapter]] = {}
        for link in self._links:
            if link.path in adapters:
                pieces.setdefault(link.name, []).append(self._widened(adapters[link.path], link))
        joined = {name: summed(parts) for name, parts in pieces.items()}
        for name in self.targets:
            if name.endswith(WITHIN_ATTENTION):
                joined |= self._matching_pair(joined, (name.removesuffix(WITHIN_ATTENTION), name))
        return joined

    def _widened(self, adapter: Adapter, link: _Link) -> Adapter:
        """Returns a layer's adapter as one of the whole target, with zeros for the outputs of other layers."""
        *leading, inputs, outputs = self.targets[link.name].shape
        a = np.zeros((*leading, inputs, adapter.rank), adapter.a.dtype)
        a[..., link.inputs, :] = adapter.a[link.index]
        b = np.zeros((*leading, adapter.rank, outputs), adapter.b.dtype)
        b[..., link.outputs] = adapter.b[link.index][..., link.columns]
        return Adapter(a, b, adapter.scale)

    def _matching_pair(self, adapters: Mapping[str, Adapter], names: tuple[str, str]) -> dict[str, Adapter]:
        """Returns both adapters of a `MultiheadAttention` at one rank and scale, if it has either."""
        present = [adapters[name] for name in names if name in adapters]
        if not present:
            return {}
        rank = max(adapter.rank for adapter in present)
        first = present[0]
        return {
            name: padded(adapters.get(name), self.targets[name].shape, rank, first.scale, first.a.dtype)
            for name in names
        }

    def incoming(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        """Turns adapters by target into adapters by layer. It separates what `outgoing` joined."""
        pieces: dict[str, dict[tuple[int, ...], list[Adapter]]] = {}
        for link in self._links:
            if link.name not in adapters:
                continue
            piece = self._narrowed(adapters[link.name], link)
            if piece is not None:
                pieces.setdefault(link.path, {}).setdefault(link.index, []).append(piece)
        by_layer = {}
        for path, by_index in pieces.items():
            matrices = {index: summed(parts) for index, parts in by_index.items()}
            by_layer[path] = stack_of(self._sites[path].shape, matrices)
        return by_layer

    def _narrowed(self, adapter: Adapter, link: _Link) -> Adapter | None:
        """Returns the part of a target's adapter that acts on one layer, or None if no part does."""
        b = np.zeros((*adapter.b.shape[:-1], self._sites[link.path].shape[-1]), adapter.b.dtype)
        b[..., link.columns] = adapter.b[..., link.outputs]
        # The ranks that serve only the other layers of a fused module are left to those.
        ranks = np.ones(adapter.rank, bool)
        if len(link.outputs) < adapter.b.shape[-1] and adapter.b.any():
            ranks = b.any(axis=(*range(b.ndim - 2), -1))
        if not ranks.any():
            return None
        return Adapter(adapter.a[..., link.inputs, :][..., ranks], b[..., ranks, :], adapter.scale)

    def outgoing_magnitudes(
        self, names: Collection[str], of_layer: Callable[[Site], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Returns DoRA's magnitudes of the targets `names`, from those that `of_layer` gives for their layers."""
        magnitudes = {name: np.zeros(self.targets[name].shape[-1], np.float32) for name in names}
        for link in self._links:
            if link.name in names:
                layer_magnitudes = of_layer(self._sites[link.path])
                magnitudes[link.name][link.outputs] = layer_magnitudes[link.index][link.columns]
        return magnitudes

    def incoming_magnitudes(
        self, magnitudes: Mapping[str, np.ndarray], of_layer: Callable[[Site], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Turns magnitudes by target into those by layer. `of_layer` gives them where only a part is adapted."""
        partly_adapted = {link.path for link in self._links if link.name not in magnitudes}
        found: dict[str, np.ndarray] = {}
        for link in self._links:
            if link.name not in magnitudes:
                continue
            site = self._sites[link.path]
            if link.path not in found:
                shape = (*site.shape[:-2], site.shape[-1])
                start = of_layer(site) if link.path in partly_adapted else np.zeros(shape)
                found[link.path] = np.array(start, np.float32)
            found[link.path][link.index][..., link.columns] = magnitudes[link.name][link.outputs]
        return found

    def _links_of(self, path: str, site: Site) -> Iterator[_Link]:
        """Yields the links of one layer, and adds their targets to `targets`."""
        source = self._names.sources.get(dotted(site.keys))
        if source is None or any(self._name(key) is None for key in source.keys):
            return
        shapes = [self._names.shapes[key] for key in source.keys]
        is_one_stack = self._names.config is None and shapes[0][:-2] == site.shape[:-2]
        if not is_one_stack and any(len(shape) != 2 for shape in shapes):
            return
        # Every layer of a model has the same rules and shapes, so they are followed once.
        kind = (id(source.rule), re.sub(r"\d+", "", "".join(source.keys)), tuple(shapes), site.shape)
        if kind not in self._runs:
            self._runs[kind] = list(_runs_of(source, shapes, site, is_one_stack))
        for run in self._runs[kind]:
            key = source.keys[run.number]
            name = str(self._name(key))
            *leading, rows, columns = shapes[run.number]
            self.targets[name] = Adaptable(
                (*leading, rows, columns) if run.transposed else (*leading, columns, rows),
                parameter=key in self._names.bare,
                embedding=site.kind == "embedding",
                stored=key if key in self._names.bare else key.removesuffix(".weight"),
                transposed=run.transposed,
            )
            yield _Link(name, path, run.index, run.columns, run.outputs, run.inputs)

    def _name(self, key: str) -> str | None:
        """Returns the name of the target whose weight has this key, or None if PEFT cannot adapt it."""
        if key in self._names.bare:
            return key
        module, _, suffix = key.rpartition(".")
        attention, _, last = module.rpartition(".")
        if last == "out_proj" and f"{attention}.q_proj_weight" in self._names.shapes:
            return None
        if last == "out_proj" and f"{attention}.in_proj_weight" in self._names.shapes:
            return self._names.loaded(attention) + WITHIN_ATTENTION
        return self._names.loaded(module) if suffix in ("weight", "in_proj_weight") else None


def _runs_of(source: WeightSource, shapes: Sequence[Shape], site: Site, is_one_stack: bool) -> Iterator[_Run]:
    """Follows the rule of a site, whose stored tensors have `shapes`, if it only moves their elements."""
    stored = {key: _Positions(key, shapes[number], number) for number, key in enumerate(source.keys)}
    try:
        kernel = kernel_shape(site.weight.value)
        outcome = evaluate(_index_steps(source.rule), source.indices, stored.get, kernel)
        positions = outcome.views[0].reshape(site.shape)
    except (RuleError, IndexError):
        return
    first = (0,) * (len(site.shape) - 2)
    for index in [()] if is_one_stack else np.ndindex(*site.shape[:-2]):
        matrix = positions[first if is_one_stack else index]
        first_column = np.asarray(matrix[:, 0])
        shape = shapes[first_column[0] // _TENSOR_STRIDE]
        coordinates = np.unravel_index(first_column % _TENSOR_STRIDE, shape)
        # The outputs run along the stored axis that a step along the inputs leaves alone.
        transposed = bool(np.ptp(coordinates[-2]))
        input_axis, output_axis = (-2, -1) if transposed else (-1, -2)
        has_one_output = not np.ptp(coordinates[output_axis]) and not np.ptp(first_column // _TENSOR_STRIDE)
        if not has_one_output or len(first_column) != shape[input_axis]:
            return  # its inputs are not those of one module
        first_row = np.asarray(matrix[0])
        for number in np.unique(first_row // _TENSOR_STRIDE):
            columns = np.flatnonzero(first_row // _TENSOR_STRIDE == number)
            outputs = np.unravel_index(first_row[columns] % _TENSOR_STRIDE, shapes[number])[output_axis]
            yield _Run(number, transposed, index, columns, outputs, coordinates[input_axis])


def _index_steps(rule: Rule) -> Rule:
    """Returns `rule` with only the steps that move elements, and none that change their values."""
    steps = tuple(step for step in rule.steps if step[0] in _INDEX_STEPS)
    return with_inner_rules(dataclasses.replace(rule, steps=steps), _index_steps)
