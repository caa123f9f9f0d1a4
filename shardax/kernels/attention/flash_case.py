"""Rows to check cuDNN's attention with, forwards and backwards."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from shardax.aliases import Tree
from shardax.kernels.attention.blockwise import blockwise_attention
from shardax.kernels.attention.cudnn import Cudnn
from shardax.kernels.attention.pieces import MULTIPLE
from shardax.kernels.attention.visibility import AttentionInputs
from shardax.kernels.problems import Device
from shardax.kernels.trust.cases import Case

_CHUNK = 2 * MULTIPLE
_TIME = 2 * _CHUNK
_WINDOW = _CHUNK + 44
_EARLIER = 200
_DOCUMENT_STARTS = ((0, 150, 390), (0, _CHUNK))  # one crosses the chunks' boundary, and one begins at it


@dataclasses.dataclass(frozen=True)
class CudnnCase(Case):
    """Two rows that need every kind of piece that a job with these settings does.

    Attributes:
        group: The heads that share one head of keys and values.
        packed: Whether a row holds several documents.
        continued: Whether there are keys before the first query.
    """

    dtype: str
    group: int
    dim: int
    value_dim: int
    packed: bool
    windowed: bool
    continued: bool

    is_ours: ClassVar[bool] = False

    def __str__(self) -> str:
        kinds = [name for name in ("packed", "windowed", "continued") if getattr(self, name)]
        return ", ".join([self.subject, f"{self.dtype} in groups of {self.group}", *kinds])

    @property
    def subject(self) -> str:
        sizes = self.dim if self.dim == self.value_dim else f"{self.dim} and {self.value_dim}"
        return f"cuDNN's attention for heads of {sizes}"

    def obstacle(self, device: Device, *, interpret: bool) -> str | None:
        if device.architecture < 80:
            return f"cuDNN's attention needs an NVIDIA sm80 or newer GPU, not {device}"
        if self.dtype not in ("bfloat16", "float16"):
            return f"cuDNN takes bfloat16 and float16, not {self.dtype}"
        sizes = self.dim, self.value_dim
        most = 256 if device.architecture == 90 else 128
        is_latent_on_blackwell = device.architecture // 10 == 10 and sizes == (192, 128)
        if any(size % 8 or size > most for size in sizes) and not is_latent_on_blackwell:
            return (
                f"on {device}, cuDNN trains heads of a multiple of 8 features up to {most}, not {max(sizes)}"
            )
        return None

    def operands(self) -> tuple[AttentionInputs, np.ndarray]:
        random = np.random.default_rng(0)
        earlier = _EARLIER if self.continued else 0

        def heads(time: int, count: int, dim: int) -> np.ndarray:
            return random.standard_normal((2, time, count, dim), np.float32).astype(self.dtype)

        first = None
        if self.continued:
            first = np.array([[0], [earlier]], np.int32)
        if self.packed:
            first = np.zeros((2, _TIME), np.int32)
            for row, starts in enumerate(_DOCUMENT_STARTS):
                for start in starts[1:]:
                    first[row, start:] = earlier + start
        query = heads(_TIME, 2 * self.group, self.dim)
        key = heads(earlier + _TIME, 2, self.dim)
        value = heads(earlier + _TIME, 2, self.value_dim)
        gradient = heads(_TIME, 2 * self.group, self.value_dim)
        return AttentionInputs._make((query, key, value, first)), gradient

    def by_kernel(self, *operands: Tree, interpret: bool) -> Sequence[jax.Array]:
        rows, gradient = operands
        kernel = Cudnn(self._scale, self._window, _CHUNK)
        output, log_sum = kernel.forward(rows)
        return output, *kernel.backward(rows, output, log_sum, gradient)

    def by_xla(self, *operands: Tree) -> Sequence[jax.Array]:
        rows, gradient = operands

        def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
            wide = AttentionInputs(query, key, value, rows.first)
            return blockwise_attention(wide, scale=self._scale, window=self._window, block=2 * _TIME)[0]

        pull_back: Callable[[jax.Array], tuple[jax.Array, ...]]
        output, pull_back = jax.vjp(attend, *(array.astype(jnp.float32) for array in rows[:3]))
        return output, *pull_back(gradient.astype(jnp.float32))

    @property
    def _scale(self) -> float:
        return 2 * self.dim**-0.5  # a sharp softmax, so that a key too many or too few shows

    @property
    def _window(self) -> int | None:
        return _WINDOW if self.windowed else None
