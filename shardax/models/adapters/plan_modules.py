"""Which modules of PyTorch a ported model's layers are, as its plan's rules say."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from shardax.errors import ExportError, RuleError
from shardax.io.files.file import Meter
from shardax.io.views.packed_view import broadcast
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import View
from shardax.layouts.features import kernel_shape
from shardax.layouts.trees import dotted
from shardax.models.adapters.peft_modules import Adapter, Modules, Target, padded, stack_of
from shardax.models.adapters.whole_weights import Sources
from shardax.nn.sites import Site
from shardax.planning.porting.transformers_names import loaded_name
from shardax.planning.rule_table import evaluate
from shardax.planning.rules import Rule, with_inner_rules

WITHIN_ATTENTION = ".base_layer.out_proj"
"""PEFT adapts `torch.nn.MultiheadAttention` as one module, and keeps its second adapter under this."""

_KEY = 1 << 32  # a probe's value is the number of its key times this, plus an index
_INDEX_STEPS = ("transpose", "reshape", "split", "__getitem__")


@dataclasses.dataclass(frozen=True)
class _Link:
    """The `columns` of one matrix of a layer are the `outputs` of a module, over its `inputs` in that order."""

    name: str
    path: str
    index: tuple[int, ...]  # in a stack of layers
    columns: np.ndarray
    outputs: np.ndarray
    inputs: np.ndarray


class PlanModules(Modules):
    """Rules are followed by sending each stored element's row and column through them."""

    def __init__(self, sites: Mapping[str, Site], sources: Sources) -> None:
        self.targets: dict[str, Target] = {}
        self._sites, self._sources = sites, sources
        self._links = [link for path, site in sites.items() for link in self._links_of(path, site)]

    def outgoing(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        if lost := sorted(adapters.keys() - {link.path for link in self._links}):
            raise ExportError(
                f"{lost[0]} has an adapter, but the plan does not load it from the `weight` of a module that PEFT "
                "adapts. Give it a rule such as sx.key('name.weight').T, or merge the adapter."
            )
        pieces: dict[str, list[Adapter]] = {}
        for link in (link for link in self._links if link.path in adapters):
            (a, b, scale), (inputs, outputs) = adapters[link.path], self.targets[link.name].shape
            wide_a, wide_b = (
                np.zeros((inputs, a.shape[-1]), a.dtype),
                np.zeros((a.shape[-1], outputs), b.dtype),
            )
            wide_a[link.inputs], wide_b[:, link.outputs] = a[link.index], b[link.index][:, link.columns]
            pieces.setdefault(link.name, []).append((wide_a, wide_b, scale))
        joined = {name: _summed(own) for name, own in pieces.items()}
        for name in (name for name in self.targets if name.endswith(WITHIN_ATTENTION)):
            pair = (name.removesuffix(WITHIN_ATTENTION), name)
            if present := [joined[one] for one in pair if one in joined]:
                rank, (a, _, scale) = max(a.shape[-1] for a, _, _ in present), present[0]
                for one in pair:
                    joined[one] = padded(joined.get(one), self.targets[one].shape, rank, scale, a.dtype)
        return joined

    def incoming(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        pieces: dict[str, dict[tuple[int, ...], list[Adapter]]] = {}
        for link in (link for link in self._links if link.name in adapters):
            a, b, scale = adapters[link.name]
            own = np.zeros((len(b), self._sites[link.path].shape[-1]), b.dtype)
            own[:, link.columns] = b[:, link.outputs]
            # The ranks that serve only the other layers of a fused module are left to those.
            is_part = len(link.outputs) < b.shape[-1] and b.any()
            ranks = own.any(axis=1) if is_part else np.ones(len(b), bool)
            if ranks.any():
                piece = (a[link.inputs][:, ranks], own[ranks], scale)
                pieces.setdefault(link.path, {}).setdefault(link.index, []).append(piece)
        return {
            path: stack_of(self._sites[path].shape, {i: _summed(p) for i, p in own.items()})
            for path, own in pieces.items()
        }

    def _links_of(self, path: str, site: Site) -> Iterator[_Link]:
        if (source := self._sources.rules.get(dotted(site.keys))) is None:
            return
        rule, indices, keys = source
        shapes = [self._sources.shapes[key] for key in keys]
        names = [self._name(key) for key in keys]
        if None in names or any(len(shape) != 2 for shape in shapes):
            return

        def probe(axis: int, key: str) -> View | None:
            if key not in keys:
                return None
            shape = shapes[keys.index(key)]
            values = np.expand_dims(keys.index(key) * _KEY + np.arange(shape[axis], dtype=np.int64), 1 - axis)
            return broadcast(ArrayTensor(key, values, Meter()), 1 - axis, shape[1 - axis])

        try:
            wanted = kernel_shape(site.weight.value)
            probes = [
                evaluate(_index_steps(rule), indices, functools.partial(probe, axis), wanted).views[0]
                for axis in (0, 1)
            ]
            probes = [view.reshape(site.shape) for view in probes]
        except (RuleError, IndexError):
            return
        for index in np.ndindex(*site.shape[:-2]):
            down = [np.asarray(view[(*index, slice(None), 0)]) for view in probes]
            axis = next((axis for axis in (0, 1) if (down[axis] == down[axis][0]).all()), None)
            if axis is None or len(down[0]) != shapes[down[0][0] // _KEY][1 - axis]:
                return  # its inputs are not those of one module
            across = np.asarray(probes[axis][(*index, 0)])
            for number in np.unique(across // _KEY):
                columns, name = np.flatnonzero(across // _KEY == number), str(names[number])
                shape = (shapes[number][1 - axis], shapes[number][axis])
                stored = keys[number].removesuffix(".weight")
                self.targets[name] = Target(shape, embedding=site.kind == "embedding", stored=stored)
                yield _Link(name, path, index, columns, across[columns] % _KEY, down[1 - axis] % _KEY)

    def _name(self, key: str) -> str | None:
        module, _, suffix = key.rpartition(".")
        attention, _, own = module.rpartition(".")
        if own == "out_proj" and f"{attention}.q_proj_weight" in self._sources.shapes:
            return None
        if own == "out_proj" and f"{attention}.in_proj_weight" in self._sources.shapes:
            return loaded_name(attention, self._sources.config) + WITHIN_ATTENTION
        return loaded_name(module, self._sources.config) if suffix in ("weight", "in_proj_weight") else None


def _index_steps(rule: Rule) -> Rule:
    steps = tuple(step for step in rule.steps if step[0] in _INDEX_STEPS)
    return with_inner_rules(dataclasses.replace(rule, steps=steps), _index_steps)


def _summed(pieces: list[Adapter]) -> Adapter:
    """One adapter that does what all do."""
    (first, _, common), a = pieces[0], [a for a, _, _ in pieces]
    b = [b if scale == common else b * (scale / common) for _, b, scale in pieces]
    if all(np.array_equal(first, other) for other in a):
        return first, sum(b[1:], b[0]), common
    return np.concatenate(a, axis=-1), np.concatenate(b, axis=-2), common
