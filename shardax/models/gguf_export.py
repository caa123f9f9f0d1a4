"""Writing a decoder as GGUF.

The file is first described by headers alone, and the reader makes a plan of those. That plan's views say where each
parameter goes, so whatever the reader renames, transposes or shifts is undone. The config that the reader makes must
describe the same model, or nothing is written.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

import gguf
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from shardax.aliases import Parsed, Tree
from shardax.dtypes import float_dtype
from shardax.errors import ExportError, ShardaxError
from shardax.geometry.box import Shape
from shardax.io.files.locations import PathLike
from shardax.io.formats.gguf import GgufCheckpoint
from shardax.io.formats.gguf.blocks import BLOCK_TYPES, block_type_for
from shardax.io.formats.gguf.gguf_file import metadata_of, write_file
from shardax.io.formats.gguf.gguf_header import DENSE_TYPES
from shardax.io.transfer.loader import part_views
from shardax.io.transfer.progress import Progress
from shardax.io.transfer.saver import Outgoing
from shardax.io.views.view import Tensor, View
from shardax.layouts.tree_moves import for_computing
from shardax.layouts.trees import Leaf, flatten
from shardax.models import builders
from shardax.models.auto_meshes import on_auto_mesh
from shardax.models.blank_headers import headers_of
from shardax.models.decoder import Decoder
from shardax.models.families import gguf_hybrids
from shardax.models.families.catalog import read_config, registered
from shardax.models.families.form import Form
from shardax.models.families.gguf_models import as_transformers
from shardax.models.families.gguf_tables import (
    ARCHITECTURES,
    FAMILIES,
    OUTSIDE_LAYERS,
    ROPE_DIVISORS,
    GgufFamily,
)
from shardax.models.gguf_metadata import add_vocabulary, settings_of
from shardax.models.layers.rotary import Rotary
from shardax.models.origin import Origin
from shardax.models.settings import Settings
from shardax.quant.packed import PackedArray

_LAYER_KEY = re.compile(r"model\.layers\.(\d+)\.(.*)")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
# llama.cpp needs these in float32, like all vectors.
_IN_FLOAT32 = re.compile(r".*\.(ffn_gate_inp\.weight|ssm_conv1d\.weight|bias)")
# The fields of an architecture that do not change what it computes.
_NO_EFFECT = ("unused", "noise", "init_deviation", "pad_token", "theta")
_FILE_TYPES = {"F32": gguf.LlamaFileType.ALL_F32, "MXFP4": gguf.LlamaFileType.MOSTLY_MXFP4_MOE}


class _Constant(Tensor):
    """A tensor whose values are known beforehand."""

    __slots__ = ("values",)

    def __init__(self, key: str, values: np.ndarray) -> None:
        super().__init__(key, values.shape, values.dtype)
        self.values = values

    def peek(self) -> np.ndarray:
        return self.values


@dataclasses.dataclass(frozen=True)
class Outline:
    """A file for a model: its settings, and the shape and the parameters of each tensor."""

    writer: gguf.GGUFWriter
    constants: list[_Constant]
    shapes: dict[str, Shape]
    paths: dict[str, list[str]]


def is_gguf_path(path: PathLike) -> bool:
    """Returns whether an export to `path` is one GGUF file."""
    return str(path).lower().endswith(".gguf")


def outline_of(model: Decoder) -> Outline:
    """Returns the outline for a real or abstract model. Raises if GGUF cannot hold its settings or its tokenizer."""
    model_type = str(model.origin.config.get("model_type"))
    config = _text_config(model.origin)
    causes = []
    # A model of another type may compute the same, as a Mistral without a window is a llama.
    for family in sorted(FAMILIES, key=lambda family: not family.model_type.startswith(model_type)):
        try:
            writer, constants, shapes, blank = _as_family(family, model, config)
        except ShardaxError as error:
            causes.append(f"As {family.architecture}: {error}")
            continue
        paths = collections.defaultdict(list)
        for path, entry in builders.plan(blank).items():
            for tensor in entry.views[0].tensors:
                paths[tensor.key].append(path)
        add_vocabulary(writer, model.origin, model.architecture.vocab)
        return Outline(writer, constants, shapes, dict(paths))
    raise ExportError(
        f"GGUF is written for the architectures {', '.join(ARCHITECTURES)}, and none holds this {model_type} model. "
        f"{causes[0].rstrip('.')}. Save it as safetensors."
    )


def _as_family(
    family: GgufFamily, model: Decoder, config: Mapping[str, Parsed]
) -> tuple[gguf.GGUFWriter, list[_Constant], dict[str, Shape], GgufCheckpoint]:
    """Returns the settings, constants, shapes and headers of a file of `family`. Raises if it would be misread."""
    writer, divisors = settings_of(family, model.architecture, config)
    constants = [] if divisors is None else [_Constant(ROPE_DIVISORS, divisors)]
    shapes = _shapes(family, model)
    tensors = {key: Tensor(key, shape, np.float32) for key, shape in shapes.items()}
    blank = _checkpoint(writer, tensors, constants)
    _, read_back = read_config(as_transformers(blank).config or {})
    if difference := next(_differences(model.architecture, read_back, "architecture"), None):
        raise ExportError(f"its {difference}")
    return writer, constants, shapes, blank


def _text_config(origin: Origin) -> Mapping[str, Parsed]:
    """Returns the text model's config, with its family's defaults for what that leaves out."""
    settings = Settings(origin.config.get("text_config") or origin.config)
    origin.family.read(settings)  # which fills them in
    return settings.values


def save_gguf(model: Decoder, path: PathLike, dtype: DTypeLike | None, progress: Progress) -> None:
    """Writes `model` with its tokenizer as one file. `dtype` is that of the dense matrices, or None for their own."""
    outline = outline_of(model)
    leaves = {leaf.path: leaf for leaf in flatten(model)[0]}
    views: dict[str, View] = {}
    types: dict[Tensor, int] = dict.fromkeys(outline.constants, int(gguf.GGMLQuantizationType.F32))
    for key, number in tensor_types(outline, list(leaves.values()), float_dtype(dtype)).items():
        if number in BLOCK_TYPES:
            views[key] = BLOCK_TYPES[number].blank(key, outline.shapes[key])
        else:
            views[key] = Tensor(key, outline.shapes[key], DENSE_TYPES[number])
        types[views[key].tensors[0]] = number

    headers = _checkpoint(outline.writer, views, outline.constants)
    outgoing = []
    for parameter, entry in builders.plan(headers, dtype=np.float32).items():
        parts = part_views(entry.views[0])
        group_size = getattr(entry.format, "group_size", None)
        for name, array in _arrays(leaves[parameter], group_size).items():
            outgoing.append(Outgoing(parameter, array, parts[name].astype(array.dtype)))
    outline.writer.add_name(PurePosixPath(str(path)).stem)
    outline.writer.add_file_type(_file_type(types))
    constants: dict[Tensor, np.ndarray] = {constant: constant.values for constant in outline.constants}
    write_file(path, outline.writer, types, outgoing, constants, progress)


def tensor_types(outline: Outline, leaves: list[Leaf], dtype: np.dtype | None) -> dict[str, int]:
    """Returns the number of each tensor's type. Raises if none holds its format."""
    by_path = {leaf.path: leaf for leaf in leaves}
    types = {}
    for key, shape in outline.shapes.items():
        stored_together = [by_path[path] for path in outline.paths[key]]
        types[key] = _type_of(key, shape, stored_together, dtype)
    return types


def _checkpoint(
    writer: gguf.GGUFWriter, views: Mapping[str, View], constants: list[_Constant]
) -> GgufCheckpoint:
    """Returns the file's headers without its tokenizer, which a plan does not need."""
    constant_views = {constant.key: constant for constant in constants}
    checkpoint = GgufCheckpoint({**views, **constant_views}, name="the GGUF file", meters=[])
    checkpoint.metadata = {
        key: value for key, value in metadata_of(writer).items() if not key.startswith("tokenizer.")
    }
    return checkpoint


def _shapes(family: GgufFamily, model: Decoder) -> dict[str, Shape]:
    """Returns the file's tensors: those that transformers would store, through the family's table backwards."""
    like = builders.abstract_decoder(model.architecture, np.float32)
    like.origin = dataclasses.replace(model.origin, family=registered(family.model_type), form=Form())
    outside_layers = {module: name for name, module in OUTSIDE_LAYERS.items()}
    in_layer = {module: name for name, module in family.modules.items()}
    shapes: dict[str, Shape] = {}
    for key, view in headers_of(like).items():
        match = _LAYER_KEY.fullmatch(key)
        module, _, part = (match[2] if match else key).rpartition(".")
        expert = _EXPERT.search(module)
        if match is None and module in outside_layers:
            shapes[f"{outside_layers[module]}.{part}"] = view.shape
        elif match and match[2] in in_layer:  # a bare parameter
            shapes[f"blk.{match[1]}.{in_layer[match[2]]}.weight"] = view.shape
        elif match and (name := in_layer.get(_EXPERT.sub("{}", module))):
            stored = f"blk.{match[1]}.{name}.{part}"
            if expert:  # the file stacks the experts
                count_so_far = shapes[stored][0] if stored in shapes else 0
                shapes[stored] = (max(int(expert[0]) + 1, count_so_far), *view.shape)
            else:
                shapes[stored] = view.shape
        elif match and family.hybrid and (found := gguf_hybrids.stored_as(match[2], view.shape)):
            name, shape = found
            shapes[f"blk.{match[1]}.{name}"] = shape
        else:
            raise ExportError(f"it has no tensor for {key}")
    return shapes


def _differences(ours: object, read: object, name: str) -> Iterator[str]:
    """Yields each setting of an architecture that reading the file would not give back."""
    if isinstance(ours, Rotary) and isinstance(read, Rotary) and read.long_frequencies == read.frequencies:
        # The reader gives divisors as long frequencies that equal the short ones, which change nothing.
        long_frequencies = read.frequencies if ours.long_frequencies else ()
        read = dataclasses.replace(read, long_frequencies=long_frequencies, long_after=ours.long_after)
    if dataclasses.is_dataclass(ours) and type(ours) is type(read):
        for field in dataclasses.fields(ours):
            if field.name not in _NO_EFFECT:
                yield from _differences(getattr(ours, field.name), getattr(read, field.name), field.name)
    elif isinstance(ours, tuple) and isinstance(read, tuple) and len(ours) == len(read):
        for our_item, read_item in zip(ours, read, strict=True):
            yield from _differences(our_item, read_item, name)
    elif not _is_close(ours, read):
        yield f"{name} of {str(ours)[:60]} would be read as {str(read)[:60]}"


def _is_close(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-5)  # the file has float32
    return first == second


def _type_of(key: str, shape: Shape, leaves: list[Leaf], dtype: np.dtype | None) -> int:
    """Returns the number of the type that stores these parameters."""
    formats = {leaf.value.format if isinstance(leaf.value, PackedArray) else None for leaf in leaves}
    if len(formats) > 1:
        paths = [leaf.path for leaf in leaves]
        raise ExportError(
            f"{paths} are stored together in {key!r}, so they need one format. Quantize all alike."
        )
    (format,) = formats
    leaf = leaves[0]
    if format is None:
        needs_float32 = len(shape) == 1 or _IN_FLOAT32.fullmatch(key)
        return _dense_type(np.dtype(np.float32) if needs_float32 else dtype or leaf.dtype)
    number = block_type_for(format)
    if number is None or leaf.value.order is not None or shape[-1] % BLOCK_TYPES[number].values:
        order = "" if leaf.value.order is None else " with an activation order"
        raise ExportError(
            f"{leaf.path} is {format}{order}, which no GGUF "
            "type holds. GGUF takes IQ4, MXFP4, Affine of 4 or 5 bits and symmetric Integer of 4, 5 or 8 bits, in "
            "multiples of 32 inputs. Quantize the dense weights to one of those."
        )
    return number


def _dense_type(dtype: np.dtype) -> int:
    """Returns the number of the dense type for `dtype`, or that of float32 if GGUF has none."""
    for number, stored in DENSE_TYPES.items():
        if stored == dtype:
            return number
    return gguf.GGMLQuantizationType.F32


def _arrays(leaf: Leaf, group_size: int | None) -> dict[str, Tree]:
    """Returns the arrays of a parameter. The scales of groups longer than the file's `group_size` are repeated."""
    if not isinstance(leaf.value, PackedArray):
        return {"": leaf.value}
    assert group_size is not None
    parts = leaf.value.parts()
    inputs = leaf.shape[-1 if leaf.value.transposed else -2]
    repeats = (leaf.value.format.group_size or inputs) // group_size
    if repeats <= 1:
        return parts
    for name in sorted(parts.keys() - {"words"}):
        whole, _ = on_auto_mesh(for_computing(parts[name]))
        parts[name] = jnp.repeat(whole, repeats, axis=-2)[..., : inputs // group_size, :]
    return parts


def _file_type(types: Mapping[Tensor, int]) -> int:
    """Returns llama.cpp's label for a file in which this type takes most bytes."""
    sizes = collections.Counter[str]()
    for tensor, number in types.items():
        sizes[gguf.GGMLQuantizationType(number).name] += tensor.nbytes
    ((name, _),) = sizes.most_common(1)
    return _FILE_TYPES[name] if name in _FILE_TYPES else gguf.LlamaFileType[f"MOSTLY_{name}"]
