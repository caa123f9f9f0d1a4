"""What transformers, diffusers and PEFT call their weight files, and which file of a folder is its checkpoint."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardax.errors import CheckpointError
from shardax.io.files.folder import Folder
from shardax.io.formats.indexes import weight_map_of

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npz", ".msgpack")
"""The suffixes of the files that `sx.open` looks for in a folder."""

_ALWAYS_WEIGHTS = (".safetensors", ".gguf", ".ckpt", ".distcp", "_model_states.pt")

MODEL = "model"
DIFFUSERS = "diffusion_pytorch_model"
ADAPTER = "adapter_model"

MLX_ADAPTER = "adapters.safetensors"

OLD_DRAFTS = ".shardax-export-"
"""How version 0.1 named its drafts. One that was killed while it switched has its index point into one."""

# In order of preference, each with the stem under which its readers look for safetensors.
_KINDS = {
    (MODEL, "safetensors"): MODEL,
    (DIFFUSERS, "safetensors"): DIFFUSERS,
    (ADAPTER, "safetensors"): ADAPTER,
    ("pytorch_model", "bin"): MODEL,
    (DIFFUSERS, "bin"): DIFFUSERS,
    (ADAPTER, "bin"): ADAPTER,
    ("flax_model", "msgpack"): MODEL,
    ("diffusion_flax_model", "msgpack"): MODEL,
}
# A variant such as "fp16" stands before the suffix, or in an index's name before or after ".index".
_ENTRY = re.compile(
    r"(?P<stem>\w+)(?:\.(?P<before>[\w-]+))?\.(?P<suffix>safetensors|bin|msgpack)"
    r"(?:(?:\.(?P<early>[\w-]+))?\.index(?:\.(?P<late>[\w-]+))?\.json)?"
)
_SHARD_NUMBER = re.compile(r"-(\d+)-of-\d+(-[0-9a-f]{8})?(?=\.)")
# What the trainers of transformers and Accelerate, and llama.cpp's tools, leave beside the weights.
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|sampler)(_\d+)?\.(bin|pt|pth)|.*mmproj.*\.gguf"
)


@dataclass(frozen=True)
class WeightNames:
    """The names of one set of safetensors files."""

    stem: str = MODEL
    variant: str | None = None

    @property
    def single(self) -> str:
        return f"{self.stem}{self._variant}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.stem}.safetensors.index{self._variant}.json"

    def shard(self, number: int, count: int, token: str = "") -> str:
        ending = f"-{token}" if token else ""
        return f"{self.stem}{self._variant}-{number:05d}-of-{count:05d}{ending}.safetensors"

    def covers(self, name: str) -> bool:
        """Returns whether the file is one of them."""
        return ".safetensors" in name and names_of(_SHARD_NUMBER.sub("", name)) == self

    @property
    def _variant(self) -> str:
        return f".{self.variant}" if self.variant else ""


def names_of(entry: str) -> WeightNames | None:
    """Returns the names that the readers of this file or index look for in safetensors, if it has a usual name."""
    match = _ENTRY.fullmatch(entry)
    if match is None or (match["stem"], match["suffix"]) not in _KINDS or _SHARD_NUMBER.search(entry):
        return None
    variant = match["before"] or match["early"] or match["late"]
    return WeightNames(_KINDS[match["stem"], match["suffix"]], variant)


def holds_weights(folder: Folder) -> bool:
    """Returns whether it has safetensors, or files under the usual names. Those come before a trainer's own formats."""
    return any(name.endswith(".safetensors") or names_of(name) for name in folder.names())


def holds_base_model(names: Iterable[str]) -> bool:
    """Returns whether the files of these names hold a whole model, and not just an adapter."""
    return any(found.stem != ADAPTER for found in map(names_of, names) if found)


def is_of_a_model(name: str) -> bool:
    """Returns whether the name alone says that a file holds weights.

    Any `.pt` or `.npz` may be a data loader's state.
    """
    return name.endswith(_ALWAYS_WEIGHTS) or name in ("model.pt", "model.pth") or names_of(name) is not None


def entry_file(folder: Folder, variant: str | None) -> str | None:
    """Returns the file or index that a folder's checkpoint starts from.

    Returns None if the checkpoint is all of its loose safetensors, or if it has no weights.
    """
    names = folder.names()
    loose = [name for name in names if name.endswith(".safetensors")]
    entry = _usual_entry(folder, loose, variant)
    if entry is not None:
        return entry
    if variant is None and loose and not any(map(names_of, loose)):
        return None
    return _only_weight_file(folder, variant)


def _usual_entry(folder: Folder, loose: list[str], variant: str | None) -> str | None:
    """Returns the file or index that transformers, diffusers or PEFT would take, if there is one."""
    usual = {name: found for name in folder.names() if (found := names_of(name))}
    variants = {found.variant for found in usual.values()}
    wanted = variant
    if variant is None and len(variants) == 1:
        # A folder that holds one variant and nothing else opens without its name.
        strays = [name for name in loose if not any(found.covers(name) for found in usual.values())]
        if not strays:
            wanted = variants.pop()
    of_variant = [name for name, found in usual.items() if found.variant == wanted]
    for stem, suffix in _KINDS:
        if suffix != "safetensors" and loose and variant is None:
            break  # any safetensors come before other formats
        entries = [name for name in of_variant if _kind(name) == (stem, suffix)]
        if entries:
            return _current(folder, entries)
    return None


def _only_weight_file(folder: Folder, variant: str | None) -> str | None:
    """Returns the one weight file under any name. Raises if there are several, or none of the `variant`."""
    candidates = list(filter(_may_start_checkpoint, folder.names()))
    picked = [name for name in candidates if variant is None or _has_variant(name, variant)]
    if len(picked) == 1:
        return picked[0]
    if picked:
        listed = [*picked[:40], *(f"{child}/" for child in folders_of_weights(folder)[:40])]
        raise CheckpointError(
            f"{folder.name} holds several checkpoints: {listed}. Add the name of one to the path."
        )
    if variant is None:
        return None
    # A repository keeps each GGUF model that is split in a folder of its own.
    _, children = folder.listed()
    inner = [child for child in sorted(children) if _has_variant(f"{child}.gguf", variant)]
    if inner:
        raise CheckpointError(
            f"{folder.name} has the variant {variant!r} only in its folders {inner[:40]}. Open one of them, "
            f"as {folder.name}/{inner[0]}."
        )
    raise CheckpointError(
        f"{folder.name} has no variant {variant!r}. Its weight files are {candidates[:40]}."
    )


def folders_of_weights(folder: Folder) -> list[str]:
    """Returns the subfolders that hold a checkpoint's files."""
    return [
        child
        for child in sorted(folder.listed()[1])[:200]
        if any(name.endswith((*SUFFIXES, ".distcp", "_METADATA")) for name in folder.listed(child)[0])
    ]


def _kind(name: str) -> tuple[str, ...]:
    match = _ENTRY.fullmatch(name)
    assert match is not None
    return match.group("stem", "suffix")


def _current(folder: Folder, entries: list[str]) -> str:
    """Chooses between a single file and an index as their readers do. transformers leaves stale indexes behind."""
    single = next((name for name in entries if not name.endswith(".json")), None)
    index = next((name for name in entries if name.endswith(".json")), None)
    if single is None or index is None:
        return entries[0]
    shards = set(weight_map_of(folder, index).values())
    if shards == {single}:
        return single
    is_current = (
        single in shards
        or any(name.startswith(OLD_DRAFTS) for name in shards)
        or (single.startswith(DIFFUSERS) and all(map(folder.has, shards)))
    )
    return index if is_current else single


def _may_start_checkpoint(name: str) -> bool:
    """Returns whether the name is that of a whole weight file, or of the first part of a split GGUF model."""
    if not name.endswith(SUFFIXES) or _NOT_WEIGHTS.fullmatch(name):
        return False
    number = _SHARD_NUMBER.search(name)
    return number is None or (name.endswith(".gguf") and int(number[1]) == 1)


def _has_variant(name: str, variant: str) -> bool:
    """Returns whether the name ends in it, as those of GGUF files end in their recipe."""
    stem = _SHARD_NUMBER.sub("", name).rpartition(".")[0]
    return re.search(rf"(^|[-._]){re.escape(variant)}$", stem, re.IGNORECASE) is not None
