"""What a checkpoint says about each leaf beside its values, and the check of a target against that."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from flax import nnx

from shardax.aliases import Parsed
from shardax.errors import (
    DtypeMismatchError,
    FormatError,
    MismatchError,
    ShapeMismatchError,
    ShardaxError,
    TieMismatchError,
    TrainabilityMismatchError,
)
from shardax.geometry.box import Shape
from shardax.io.views.checkpoint import Checkpoint
from shardax.layouts.composite import Composite
from shardax.layouts.trees import Leaf
from shardax.nn.adapter import LORA_SCALE
from shardax.quant import formats
from shardax.quant.packed import PackedArray

VALUE = "value"
"""The key under which an NNX Variable or a Linen box holds its array, and so does a bare array."""

NUMBER = "number"
"""The dtype of a Python number."""


@dataclass(frozen=True)
class Packing:
    """What makes a packed weight of its stored `parts`."""

    format: formats.Format
    transposed: bool
    parts: tuple[str, ...]

    @staticmethod
    def of(weight: PackedArray) -> "Packing":
        return Packing(weight.format, weight.transposed, tuple(weight.parts()))

    def to_json(self) -> dict[str, Parsed]:
        format = self.format.to_json()
        return {"format": format, "transposed": self.transposed, "parts": list(self.parts)}

    @staticmethod
    def from_json(stored: Mapping[str, Parsed]) -> "Packing":
        return Packing(
            formats.Format.from_json(stored["format"]), stored["transposed"], tuple(stored["parts"])
        )


@dataclass(frozen=True)
class LeafInfo:
    """One leaf, whatever its layout.

    Attributes:
        aliases: The other paths of a tied parameter.
        dtype: A dtype's name, such as "bfloat16" or "key<fry>", or `NUMBER`.
        trainable: None for what is no parameter, and where a checkpoint does not say.
        lora_scale: For an adapter's `b`, the `alpha / rank` that its values were trained under.
    """

    path: str
    shape: Shape
    dtype: str
    aliases: tuple[str, ...] = ()
    trainable: bool | None = None
    packing: Packing | None = None
    lora_scale: float | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path, *self.aliases)

    @property
    def is_key(self) -> bool:
        return self.dtype.startswith("key<")

    def under(self, prefix: str) -> "LeafInfo":
        """Returns the description of the same leaf when its tree stands at `prefix` in a larger one."""
        path, *aliases = (joined(prefix, path) for path in self.paths)
        return dataclasses.replace(self, path=path, aliases=tuple(aliases))

    def to_json(self) -> dict[str, Parsed]:
        stored: dict[str, Parsed] = {"path": self.path, "shape": list(self.shape), "dtype": self.dtype}
        if self.lora_scale is not None:
            stored[LORA_SCALE] = self.lora_scale
        stored["aliases"] = list(self.aliases)
        stored["trainable"] = self.trainable
        stored["packing"] = None if self.packing is None else self.packing.to_json()
        return stored

    @staticmethod
    def from_json(stored: Mapping[str, Parsed]) -> "LeafInfo":
        return LeafInfo(
            path=stored["path"],
            shape=tuple(stored["shape"]),
            dtype=stored["dtype"],
            aliases=tuple(stored["aliases"]),
            trainable=stored["trainable"],
            packing=Packing.from_json(stored["packing"]) if stored["packing"] else None,
            lora_scale=stored.get(LORA_SCALE),
        )


class DescribedCheckpoint(Checkpoint):
    """A checkpoint that knows more than its entries' values, so that a conversion can keep that."""

    descriptions: Mapping[str, LeafInfo] = MappingProxyType({})
    save_id: str | None = None


@dataclass(frozen=True)
class Allowed:
    """The changes that a restore was asked to make."""

    cast: bool = False
    change_trainability: bool = False


def joined(*steps: str) -> str:
    """Returns a dotted path of the steps that are not empty."""
    return ".".join(filter(None, steps))


def describe(leaves: Sequence[Leaf], trainable: nnx.filterlib.Filter) -> list[LeafInfo]:
    """Returns each leaf's description. `trainable` is an NNX filter, or None for the leaves' own answer."""
    selects = None if trainable is None else nnx.filterlib.to_predicate(trainable)
    return [_described(leaf, selects) for leaf in leaves]


def _described(leaf: Leaf, selects: nnx.filterlib.Predicate | None) -> LeafInfo:
    value = leaf.value
    packing = None
    trainable = None
    if isinstance(value, PackedArray):
        packing = Packing.of(value)
    elif isinstance(value, Composite):
        raise FormatError(f"{leaf.path} is a {type(value).__name__}, which has no stored form.")
    if leaf.role == "parameter" and selects is None:
        trainable = bool(leaf.trainable)
    elif leaf.role == "parameter" and selects is not None:
        held = value if leaf.variable is None else leaf.variable
        trainable = packing is None and bool(selects(leaf.keys, held))
    dtype = str(value.dtype) if hasattr(value, "dtype") else NUMBER
    scale = leaf.variable.get_metadata(LORA_SCALE, None) if isinstance(leaf.variable, nnx.LoRAParam) else None
    return LeafInfo(leaf.path, tuple(map(int, leaf.shape)), dtype, leaf.aliases, trainable, packing, scale)


def disagreements(saved: LeafInfo, wanted: LeafInfo, allowed: Allowed, where: str) -> list[ShardaxError]:
    """Returns the reasons why `saved`, in the checkpoint `where`, cannot be restored as `wanted`.

    `tie_disagreements` checks the ties.
    """
    name = wanted.path or "The array"
    problems: list[ShardaxError] = []
    # Orbax itself stores a typed key as bare integers.
    bare_key = wanted.is_key and saved.dtype == "uint32" and saved.shape[:-1] == wanted.shape
    if saved.shape != wanted.shape and not bare_key:
        problems.append(
            ShapeMismatchError(
                f"{name} needs {wanted.shape}, but {where} has {saved.shape}. {_advice(saved, wanted)}"
            )
        )
    elif saved.dtype != wanted.dtype and not bare_key and not _may_cast(saved, wanted, allowed):
        if saved.is_key or wanted.is_key:
            remedy = "Give the target that dtype."
        else:
            remedy = "Give the target that dtype, or pass cast=True."
        problems.append(
            DtypeMismatchError(f"{name} is {wanted.dtype}, but {where} has {saved.dtype}. {remedy}")
        )
    if wanted.packing is not None and _form(saved) != _form(wanted):
        problems.append(
            FormatError(
                f"{name} is {_shown_form(wanted)}, but {where} has it {_shown_form(saved)}. "
                "Restore it as it was saved, then use sx.quantize or sx.dequantize."
            )
        )
    if saved.lora_scale and wanted.lora_scale and not math.isclose(saved.lora_scale, wanted.lora_scale):
        rank = saved.shape[-2]
        problems.append(
            MismatchError(
                f"{name} is an adapter with alpha={wanted.lora_scale * rank:g}, but {where} has one that was "
                f"trained with alpha={saved.lora_scale * rank:g}. Give sx.nn.add_lora that alpha."
            )
        )
    if {saved.trainable, wanted.trainable} == {True, False} and not allowed.change_trainability:
        was = "trainable" if saved.trainable else "frozen"
        now = "trainable" if wanted.trainable else "frozen"
        problems.append(
            TrainabilityMismatchError(
                f"{name} is {now}, but {where} has it {was}. Make the target match, with `trainable=` if it "
                "was saved with one, or pass change_trainability=True."
            )
        )
    return problems


def tie_disagreements(
    stored: Mapping[str, LeafInfo], wanted: LeafInfo, canonical: Collection[str], where: str
) -> list[ShardaxError]:
    """Returns an error if `wanted` is tied and the leaves in `stored` under its paths are not, or the reverse.

    `canonical` holds the canonical path of each leaf of the target.
    """
    found = list(dict.fromkeys(stored[path].path for path in wanted.paths if path in stored))
    if len(found) > 1:
        return [
            TieMismatchError(
                f"{' and '.join(wanted.paths)} are one parameter, but {where} holds {' and '.join(found)} "
                "apart. Untie them in the target."
            )
        ]
    saved = stored[found[0]].paths if found else ()
    # Of two leaves that should be tied, only the later one reports it.
    earlier = [path for path in saved if path in canonical and path < wanted.path]
    others = [path for path in earlier if path not in wanted.paths]
    if others:
        return [
            TieMismatchError(
                f"{others[0]} and {wanted.path} are apart, but {where} holds them as one tied parameter. "
                "Tie them in the target."
            )
        ]
    return []


def _may_cast(saved: LeafInfo, wanted: LeafInfo, allowed: Allowed) -> bool:
    if saved.is_key or wanted.is_key:
        return False
    # A step count starts as a Python number, and is an array once it has been through `jit`.
    return allowed.cast or NUMBER in (saved.dtype, wanted.dtype)


def _form(description: LeafInfo) -> tuple[formats.Format, bool] | None:
    packing = description.packing
    return None if packing is None else (packing.format, packing.transposed)


def _shown_form(description: LeafInfo) -> str:
    packing = description.packing
    if packing is None:
        return "dense"
    suffix = ", transposed" if packing.transposed else ""
    return f"packed as {packing.format}{suffix}"


def _advice(saved: LeafInfo, wanted: LeafInfo) -> str:
    if len(saved.shape) == 1 and saved.shape[0] >= math.prod(wanted.shape):
        return (
            "If Orbax itself saved a flat or ragged buffer, it kept the padding and lost the shape: "
            "save with sx.save or sx.args.Save."
        )
    return "To rename, transpose or restack, read it with sx.open and sx.plan."
