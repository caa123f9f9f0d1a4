"""What an adapter brings beside the text model's layers: its side files, and its part for a vision tower.

A loaded decoder keeps them, to write them with the adapter again, or with the model that it was merged into.
"""

import dataclasses
import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np

from shardax.dtypes import checked_cast
from shardax.errors import ExportError
from shardax.geometry.box import Box
from shardax.io.files.file import Meter
from shardax.io.formats.side_files import is_of_tokenizer
from shardax.io.transfer.read_path import read_box
from shardax.io.views.tensors import ArrayTensor
from shardax.io.views.view import Tensor, View
from shardax.planning.key_globs import matched_by
from shardax.planning.porting.transformers_names import loaded_name

_LOW_RANK = re.compile(r"(.*)\.lora_(A\.weight|B\.weight|embedding_A|embedding_B)")


@dataclasses.dataclass(frozen=True, repr=False)
class AdapterExtras:
    """A static part of the model, so two are equal only if they hold the same.

    Attributes:
        tensors: Under PEFT's keys, without its prefix.
        sizes: The rank and the scale of each module that those adapt.
        saved: The modules that they hold whole.
        files: The tokenizer and the other side files.
    """

    digest: str
    tensors: Mapping[str, np.ndarray] = dataclasses.field(compare=False)
    sizes: Mapping[str, tuple[int, float]] = dataclasses.field(compare=False)
    saved: tuple[str, ...] = dataclasses.field(compare=False)
    files: Mapping[str, bytes] = dataclasses.field(compare=False)

    @classmethod
    def of(
        cls,
        tensors: Mapping[str, np.ndarray],
        sizes: Mapping[str, tuple[int, float]],
        saved: tuple[str, ...],
        files: Mapping[str, bytes],
    ) -> Self:
        """Returns the extras with their digest."""
        digest = hashlib.sha256(repr((sizes, saved)).encode())
        for name, content in {**files, **{key: tensor.tobytes() for key, tensor in tensors.items()}}.items():
            digest.update(name.encode(errors="replace") + content)
        return cls(digest.hexdigest(), tensors, sizes, saved, files)

    def __repr__(self) -> str:
        return f"AdapterExtras({len(self.tensors)} tensors, {list(self.files)})"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def files_over(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns a base model's side `files`, with these in their place. A tokenizer is replaced as a whole."""
        has_tokenizer = any(map(is_of_tokenizer, self.files))
        kept = {
            name: content for name, content in files.items() if not (has_tokenizer and is_of_tokenizer(name))
        }
        return kept | dict(self.files)

    def merged_into(
        self, views: Mapping[str, View], config: Mapping[str, Any], ignore: Collection[str]
    ) -> dict[str, View]:
        """Returns those of the base model's `views` that these tensors change. The keys to `ignore` are passed over."""
        stored = {_loaded_key(key, config): key for key in views}
        changed: dict[str, View] = {}
        for key, tensor in self.tensors.items():
            module = module_of(key)
            loaded = key if module is None else f"{module}.weight"
            own = stored.get(loaded, loaded)
            if matched_by([own, loaded], ignore) or key.endswith(("B.weight", "embedding_B")):
                continue
            base = changed.get(own, views.get(own))
            if base is None or base.format is not None:
                raise ExportError(
                    f"The merged adapter changes {loaded!r}, which the source lacks or holds packed. Save the adapter "
                    "beside its base instead, or accept the loss with globs of such keys in `ignore`."
                )
            if module is None:
                changed[own] = ArrayTensor(own, tensor, Meter()).astype(base.dtype)
            else:
                changed[own] = _Merged(own, base, *self._factors(key), self.sizes[module][1])
        return changed

    def _factors(self, key_a: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[rows, rank]` and `[rank, rest]`, whose product is the correction as its weight is stored."""
        start, _, end = key_a.rpartition("A")
        a = self.tensors[key_a]
        b = self.tensors[f"{start}B{end}"]
        return (b.reshape(len(b), -1), a.reshape(len(a), -1)) if end else (a.T, b.T)


def module_of(key: str) -> str | None:
    """Returns the module whose low-rank matrix has this key, or None if it is another tensor's."""
    match = _LOW_RANK.fullmatch(key)
    return match[1] if match else None


def _loaded_key(key: str, config: Mapping[str, Any]) -> str:
    module, dot, suffix = key.rpartition(".")
    return loaded_name(module, config) + dot + suffix


class _Merged(Tensor):
    """A stored weight plus `scale * left @ right`."""

    __slots__ = ("base", "left", "right", "source")

    def __init__(self, key: str, base: View, left: np.ndarray, right: np.ndarray, scale: float) -> None:
        super().__init__(key, base.shape, base.dtype)
        if (len(left), right.shape[1] * len(left)) != (base.shape[0], base.size):
            raise ExportError(
                f"The merged adapter does not fit {key!r}, which is {base.shape}. Is this its base?"
            )
        self.base = base
        self.source = base.tensors[0].source
        self.left = scale * left.astype(np.float32)
        self.right = right.astype(np.float32)

    def read_box(self, box: Box) -> np.ndarray:
        rows, *rest = box.slices
        correction = (self.left[rows] @ self.right).reshape(-1, *self.shape[1:])[(slice(None), *rest)]
        return checked_cast(
            read_box(self.base, box).astype(np.float32) + correction, self.dtype, repr(self.key)
        )
