"""Which of our layers make up each module that PEFT can adapt."""

import abc
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardax.models.decoder import Decoder
from shardax.models.families.shared_rules import Fused, fused_experts
from shardax.nn.sites import Site
from shardax.planning.porting.layer_types import within_collection

Adapter = tuple[np.ndarray, np.ndarray, float]
"""`a` `[..., in, rank]`, `b` `[..., rank, out]`, and the scale of their product."""

_WITHIN_LAYER = re.compile(r"(layers\.\d+\.)(.+)")


@dataclasses.dataclass(frozen=True)
class Target:
    """Something that PEFT can adapt.

    Attributes:
        shape: `[in, out]`, after the axes of a stack of layers or experts.
        parameter: Whether it is a bare weight, and no module.
        embedding: Whether its inputs are tokens.
        stored: Its name in the checkpoint, if that may be another than in a loaded model.
        transposed: Whether a bare weight has its inputs before its outputs.
    """

    shape: tuple[int, ...]
    parameter: bool = False
    embedding: bool = False
    stored: str | None = None
    transposed: bool = False


class Modules(abc.ABC):
    """A model's `targets` by their names in PyTorch, and the way between their adapters and its layers'."""

    targets: dict[str, Target]

    def find(self, name: str) -> str | None:
        """The target with this name, in a loaded model or in its checkpoint."""
        return (
            name
            if name in self.targets
            else next((n for n, t in self.targets.items() if t.stored == name), None)
        )

    @abc.abstractmethod
    def outgoing(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        """From adapters by layer to adapters by target."""

    @abc.abstractmethod
    def incoming(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        """The other way."""


class OwnModules(Modules):
    """Those of a built-in decoder, where `root` comes before `layers.`. Any other model's are its own layers."""

    def __init__(self, model: Any, sites: Mapping[str, Site], root: str | None) -> None:
        self._modules = _of_other_model(sites) if root is None else _of_decoder(model, sites, root)
        self.targets = {
            name: Target(
                module.shape,
                module.parameter,
                any(s.kind == "embedding" for s in module.layers.values()),
                transposed=module.transposed,
            )
            for name, module in self._modules.items()
        }

    def outgoing(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        modules = self._modules.items()
        return {
            name: module.joined(adapters)
            for name, module in modules
            if module.layers.keys() & adapters.keys()
        }

    def incoming(self, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
        parted = (self._modules[name].parted(adapter) for name, adapter in adapters.items())
        return {path: adapter for own in parted for path, adapter in own.items()}


def padded(
    adapter: Adapter | None, shape: tuple[int, ...], rank: int, scale: float, dtype: np.dtype
) -> Adapter:
    """The same correction, or none, at a higher rank and another scale."""
    a, b = np.zeros((shape[0], rank), dtype), np.zeros((rank, shape[1]), dtype)
    if adapter is not None:
        own = adapter[0].shape[-1]
        a[:, :own], b[:own] = (
            adapter[0],
            adapter[1] * (1 if math.isclose(adapter[2], scale) else adapter[2] / scale),
        )
    return a, b, scale


def stack_of(shape: tuple[int, ...], matrices: Mapping[tuple[int, ...], Adapter]) -> Adapter:
    """The adapter of a stack of layers or experts, from those that some of its `matrices` have."""
    *leading, inputs, outputs = shape
    rank, (first, _, scale) = max(a.shape[-1] for a, _, _ in matrices.values()), next(iter(matrices.values()))
    each = [
        padded(matrices.get(i), (inputs, outputs), rank, scale, first.dtype) for i in np.ndindex(*leading)
    ]
    a, b = (np.stack([adapter[side] for adapter in each]) for side in (0, 1))
    return a.reshape(*leading, inputs, rank), b.reshape(*leading, rank, outputs), scale


@dataclasses.dataclass(frozen=True)
class PeftModule:
    """A linear module of PyTorch, or if `parameter` a bare weight, whose outputs are those of `layers`."""

    layers: dict[str, Site]
    groups: int = 1
    parameter: bool = False
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """`[in, out]`, after the axes of a stack of layers or experts."""
        shapes = [layer.shape for layer in self.layers.values()]
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))

    def columns(self) -> dict[str, np.ndarray]:
        """Each layer's outputs among the module's."""
        shares = [layer.shape[-1] // self.groups for layer in self.layers.values()]
        runs = np.arange(self.shape[-1]).reshape(self.groups, -1)
        pieces = np.split(runs, np.cumsum(shares)[:-1], axis=1)
        return {path: piece.ravel() for path, piece in zip(self.layers, pieces, strict=True)}

    def joined(self, adapters: Mapping[str, Adapter]) -> Adapter:
        """One adapter that does what those of its layers do. Its rank is the sum of theirs."""
        outputs = self.shape[-1]
        present = [(adapters[path], columns) for path, columns in self.columns().items() if path in adapters]
        common = present[0][0][2]
        blocks = []
        for (_, b, scale), columns in present:
            blocks.append(np.zeros((*b.shape[:-1], outputs), b.dtype))
            blocks[-1][..., columns] = b if scale == common else b * (scale / common)
        return (
            np.concatenate([a for (a, _, _), _ in present], axis=-1),
            np.concatenate(blocks, axis=-2),
            common,
        )

    def parted(self, adapter: Adapter) -> dict[str, Adapter]:
        """The adapter of each layer. One that `joined` made falls back into those that it was made of."""
        a, b, scale = adapter
        slices = {path: b[..., columns] for path, columns in self.columns().items()}
        used = {
            path: np.moveaxis(part, -2, 0).reshape(b.shape[-2], -1).any(axis=1)
            for path, part in slices.items()
        }
        if len(slices) == 1 or (np.sum(list(used.values()), axis=0) != 1).any():
            return {path: (a, part, scale) for path, part in slices.items()}
        return {
            path: (a[..., ranks], slices[path][..., ranks, :], scale)
            for path, ranks in used.items()
            if ranks.any()
        }


def _of_other_model(layers: Mapping[str, Site]) -> dict[str, PeftModule]:
    modules = {}
    for path, site in layers.items():
        name = path if site.layer is not None else within_collection(path)
        stacked = len(site.shape) > 2
        modules[f"{name}.weight" if stacked else name] = PeftModule({path: site}, parameter=stacked)
    return modules


def _of_decoder(model: Decoder, layers: Mapping[str, Site], root: str) -> dict[str, PeftModule]:
    family = model.origin.family
    weights = (
        *fused_experts(f"{family.router.rpartition('.')[0]}.experts"),
        Fused(f"{family.router}.weight", ("mlp.gate",), (1,), parameter=True),
    )
    fused_with = {
        part: fused for fused in (*weights, *family.fused(model.architecture)) for part in fused.parts
    }
    modules = {}
    # Last to first by name, which puts gate_up_proj before down_proj, as PEFT meets them.
    for path, layer in sorted(layers.items(), reverse=True):
        match = _WITHIN_LAYER.fullmatch(path)
        owner, own = match.groups() if match else ("", path)
        if own not in fused_with:
            modules[root + path if match or path == "embed_tokens" else path] = PeftModule({path: layer})
            continue
        fused = fused_with[own]
        parts = {owner + part: layers[owner + part] for part in fused.parts}
        modules[root + owner + fused.name] = PeftModule(
            parts, fused.groups, fused.parameter, fused.transposed
        )
    return modules
