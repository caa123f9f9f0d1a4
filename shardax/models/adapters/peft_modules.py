"""Which of our layers make up each module that PEFT can adapt."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardax.models.decoder import Decoder
from shardax.models.families.shared_rules import Fused, fused_experts
from shardax.nn.lora import adaptable_layers, kernel_shape

Adapter = tuple[np.ndarray, np.ndarray, float]
"""`a` `[..., in, rank]`, `b` `[..., rank, out]`, and the scale of their product."""

_WITHIN_LAYER = re.compile(r"(layers\.\d+\.)(.+)")


@dataclasses.dataclass(frozen=True)
class PeftModule:
    """A linear module of PyTorch, or if `parameter` a bare weight, whose outputs are those of `layers`."""

    layers: dict[str, Any]
    groups: int = 1
    parameter: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """`[in, out]`, after the axes of a stack of layers or experts."""
        shapes = [kernel_shape(layer) for layer in self.layers.values()]
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))

    def columns(self) -> dict[str, np.ndarray]:
        """Each layer's outputs among the module's."""
        shares = [layer.out_features // self.groups for layer in self.layers.values()]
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


def peft_modules(model: Any, root: str | None = None) -> dict[str, PeftModule]:
    """The modules by their names in transformers, or for a model that is no decoder by their own paths.

    `root` is what comes before `layers.`, if not the family's.
    """
    layers = dict(adaptable_layers(model))
    if not isinstance(model, Decoder) or model.origin is None:
        stacked = {path for path, layer in layers.items() if len(kernel_shape(layer)) > 2}
        return {
            f"{path}.weight" if path in stacked else path: PeftModule(
                {path: layer}, parameter=path in stacked
            )
            for path, layer in layers.items()
        }
    family = model.origin.family
    root = family.root if root is None else root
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
            modules[root + path if match else path] = PeftModule({path: layer})
            continue
        fused = fused_with[own]
        parts = {owner + part: layers[owner + part] for part in fused.parts}
        modules[root + owner + fused.name] = PeftModule(parts, fused.groups, fused.parameter)
    return modules
