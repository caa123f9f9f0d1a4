"""What an adapter brings beside the text model's layers: its side files, and its part for a vision tower.

A loaded decoder keeps them, to write them with the adapter again, or with the model that it was merged into.
"""

import dataclasses
import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Self

import numpy as np

from shardax.aliases import Parsed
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
    """What an adapter holds beside the decoder's layers. It is static under `jit`, and compared by its `digest`.

    Attributes:
        digest: A hash of the other attributes.
        tensors: The tensors, under PEFT's keys without its prefix.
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
        contents = {key: tensor.tobytes() for key, tensor in tensors.items()}
        for name, content in {**files, **contents}.items():
            digest.update(name.encode(errors="replace") + content)
        return cls(digest.hexdigest(), tensors, sizes, saved, files)

    def __repr__(self) -> str:
        return f"AdapterExtras({len(self.tensors)} tensors, {list(self.files)})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def files_over(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Returns a base model's side `files`, with these in their place. A tokenizer is replaced as a whole."""
        if any(map(is_of_tokenizer, self.files)):
            files = {name: content for name, content in files.items() if not is_of_tokenizer(name)}
        return {**files, **self.files}

    def merged_into(
        self, views: Mapping[str, View], config: Mapping[str, Parsed], ignore: Collection[str]
    ) -> dict[str, View]:
        """Returns the base model's `views` that these tensors change, as changed. It skips the keys to `ignore`."""
        stored = {_loaded_key(key, config): key for key in views}
        changed: dict[str, View] = {}
        for key, tensor in self.tensors.items():
            module = module_of(key)
            loaded = key if module is None else f"{module}.weight"
            stored_key = stored.get(loaded, loaded)
            if matched_by([stored_key, loaded], ignore) or key.endswith(("B.weight", "embedding_B")):
                continue
            base = changed.get(stored_key, views.get(stored_key))
            if base is None or base.format is not None:
                raise ExportError(
                    f"The merged adapter changes {loaded!r}, which the source lacks or holds packed. Save the adapter "
                    "beside its base instead, or accept the loss with globs of such keys in `ignore`."
                )
            if module is None:
                changed[stored_key] = ArrayTensor(stored_key, tensor, Meter()).astype(base.dtype)
            else:
                _, scale = self.sizes[module]
                left, right = self._factors(key)
                changed[stored_key] = _Merged(stored_key, base, left, right, scale)
        return changed

    def _factors(self, key_a: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[rows, rank]` and `[rank, rest]`, whose product is the correction as its weight is stored."""
        start, _, end = key_a.rpartition("A")
        a = self.tensors[key_a]
        b = self.tensors[f"{start}B{end}"]
        if not end:  # an embedding's, whose table is stored inputs first
            return a.T, b.T
        return b.reshape(len(b), -1), a.reshape(len(a), -1)


def module_of(key: str) -> str | None:
    """Returns the module whose low-rank matrix has this key, or None if it is another tensor's."""
    match = _LOW_RANK.fullmatch(key)
    return match[1] if match else None


def _loaded_key(key: str, config: Mapping[str, Parsed]) -> str:
    module, dot, suffix = key.rpartition(".")
    return loaded_name(module, config) + dot + suffix


class _Merged(Tensor):
    """A stored weight plus `scale * left @ right`."""

    __slots__ = ("base", "left", "right", "source")

    def __init__(self, key: str, base: View, left: np.ndarray, right: np.ndarray, scale: float) -> None:
        super().__init__(key, base.shape, base.dtype)
        if len(left) != base.shape[0] or len(left) * right.shape[1] != base.size:
            raise ExportError(
                f"The merged adapter does not fit {key!r}, which is {base.shape}. Is this its base?"
            )
        self.base = base
        self.source = base.tensors[0].source
        self.left = scale * left.astype(np.float32)
        self.right = right.astype(np.float32)

    def read_box(self, box: Box) -> np.ndarray:
        rows, *rest = box.slices
        whole_rows = (self.left[rows] @ self.right).reshape(-1, *self.shape[1:])
        correction = whole_rows[(slice(None), *rest)]
        merged = read_box(self.base, box).astype(np.float32) + correction
        return checked_cast(merged, self.dtype, repr(self.key))
