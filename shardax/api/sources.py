"""`open`, `plan` and `export`: the verbs that take any kind of source."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

from shardax.aliases import Parsed, Tree
from shardax.errors import ConfigError
from shardax.io.formats.arrays import NamedFormat
from shardax.io.formats.detect import open_source
from shardax.io.formats.safetensors.header import SHARD_BYTES
from shardax.io.views.checkpoint import Checkpoint, overlay

if TYPE_CHECKING:
    from jax.typing import DTypeLike

    from shardax.io.transfer.progress import Progress
    from shardax.layouts.kinds import Layouts
    from shardax.layouts.targets import AnyMesh
    from shardax.nn.selection import Formats
    from shardax.planning.export_schemes import SchemeName
    from shardax.planning.inverse import Inverse
    from shardax.planning.plans import Plan
    from shardax.planning.rules import Rule

# Planning is imported where it is used, so that listing a safetensors file needs no JAX.

Source: TypeAlias = Tree
"""A path, a URL, a Hub name, a `Checkpoint`, or a tree of arrays or views."""


def open(
    source: Source,
    revision: str | None = None,
    format: NamedFormat = None,
    *,
    config: Mapping[str, Parsed] | None = None,
    over: Source | None = None,
    stream: bool = False,
    variant: str | None = None,
) -> Checkpoint:
    """Returns the checkpoint at `source`, from its headers alone.

        checkpoint = sx.open("HuggingFaceTB/SmolLM2-135M-Instruct")
        norm = checkpoint["model.norm.weight"].load()

    Args:
        source: A file or folder, local or remote, of safetensors, Orbax, PyTorch, DeepSpeed, GGUF, npz, Flax's
            msgpack or rank records; a name on the Hugging Face Hub, perhaps with a path inside it, as in
            "org/model/unet"; or a dict or tree of arrays. `ShapeDtypeStruct`s in a dict can be planned
            from but not read.
        revision: For a Hub name, the branch, tag or commit.
        format: How the weights are quantized, if no config says so: an MLX format such as
            `Affine(4, 64)`, or the dict that a config's `quantization_config` would hold.
        config: Stands in for config.json.
        over: Another source, which gives every entry that `source` lacks.
        stream: For a Hub name, whether each process fetches just its own byte ranges, each time that
            it loads. By default it downloads the files that it needs into the Hub's cache.
        variant: Which of a folder's sets of weights to take, such as "fp16", or "Q4_K_M" among GGUF files.
    """
    checkpoint = open_source(source, revision, format, config, stream, variant)
    return checkpoint if over is None else overlay(checkpoint, open(over))


def plan(
    like: Tree,
    source: Source,
    rules: "Mapping[str, Rule | str] | None" = None,
    *,
    mesh: "AnyMesh | None" = None,
    layouts: "Layouts | None" = None,
    quantize: "Formats | None" = None,
    ignore: str | Sequence[str] = (),
    dtype: "DTypeLike | None" = None,
    cast: bool | Literal["stored"] = False,
) -> "Plan":
    """Returns the exact plan that fills `like` from `source`. It reads headers only, and reports all problems at once.

        rules = {"layers.{i}.up.kernel": sx.key("model.layers.{i}.mlp.up_proj.weight").T}
        model = sx.plan(like, folder, rules, mesh=mesh, layouts=sx.Flat("fsdp")).load()

    Args:
        like: A tree with the logical shapes, real or abstract, or the function that builds it. From
            a function, only what keeps its initial value is ever computed, such as dropout's keys.
        source: A `Checkpoint`, or anything that `open` takes.
        rules: `{path pattern: rule}`. A path without a rule is its own key.
        mesh: The mesh, which may be abstract.
        layouts: One layout or `{glob: layout}`. With None, a leaf keeps the layout that `like` gives it.
        quantize: A format or `{glob: format}`. Each device's piece is quantized as it is read.
        ignore: Globs of the keys that no parameter takes.
        dtype: Casts every floating-point parameter to this, whatever `like` says.
        cast: What a stored dtype that differs from `like`'s means: False is an error, True casts to
            `like`'s, and "stored" keeps the stored one.
    """
    from shardax.distributed import before_load
    from shardax.planning.planner import make_plan

    with before_load(mesh):
        return make_plan(
            like,
            open(source),
            rules,
            mesh=mesh,
            layouts=layouts,
            quantize=quantize,
            ignore=ignore,
            dtype=dtype,
            cast=cast,
        )


def export(
    source: Source,
    folder: str | os.PathLike[str],
    *,
    dtype: "DTypeLike | None" = None,
    quantize: "Formats | None" = None,
    dequantize: bool = False,
    scheme: "SchemeName | None" = None,
    ignore: str | Sequence[str] = (),
    ranks: int | None = None,
    files: Mapping[str, bytes | os.PathLike[str]] | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: "Progress" = None,
) -> None:
    """Writes any checkpoint as safetensors, one entry at a time, without a model or a device.

        sx.export("run/100", "weights")  # from Orbax
        sx.export({"head.weight": checkpoint["head.kernel"].T}, "renamed")

    Args:
        source: A `Checkpoint`, or anything that `open` takes, such as a dict of views. A GGUF model is written
            under Hugging Face's names, with its config and tokenizer.
        folder: Where to write: a local folder, or one under s3:// or gs://.
        dtype: The dtype of dense floating-point tensors; by default each one's own. A router's correction
            and step counts keep theirs.
        quantize: A format, or `{glob over keys: format}`, for `<module>.weight` matrices, which are
            `[..., out, in]`. The format None makes a weight dense.
        dequantize: Whether packed weights are written dense.
        scheme: How packed weights are stored: "compressed-tensors" or "mlx". None keeps the source's scheme, or
            picks the one that holds their formats.
        ignore: Globs of the keys to leave out. Arrays that cannot be read must be among them.
        ranks: How many ranks wrote `source`, if it is a distributed checkpoint in safetensors, which does not say.
        files: More files to publish with the weights, as `{name: bytes or path}`.
        shard_bytes: The size at which a new file is started.
        progress: True for a bar, or a function of `(bytes_done, message)`.
    """
    from shardax.api.published_names import for_transformers
    from shardax.planning import exporter
    from shardax.planning.conversions import check_whole, converted
    from shardax.planning.inverse import invert_entries

    def inverted() -> "Inverse":
        if dequantize and (quantize, scheme) != (None, None):
            raise ConfigError(
                "`dequantize` writes every weight dense, so it takes no `quantize` or `scheme`."
            )
        checkpoint = for_transformers(open(source), ignore)
        check_whole(checkpoint, ranks)
        views = converted(checkpoint, dtype, quantize, dequantize)
        return invert_entries(checkpoint, views, dtype, scheme)

    exporter.write(inverted, folder, files, shard_bytes, progress)
