"""A model in one file of `torch.save` for each rank, as verl and Accelerate write it."""

import re
from collections.abc import Sequence
from pathlib import Path

from shardax.errors import CheckpointError
from shardax.io.files.disk import LocalFolder
from shardax.io.files.folder import Folder, RemotePath, Subfolder
from shardax.io.formats.header_stream import damage_named, each
from shardax.io.formats.pytorch import dtensors
from shardax.io.formats.pytorch.saved_objects import SavedTensor, entries_of, tensor_of
from shardax.io.formats.pytorch.torch_file import TorchFile
from shardax.io.formats.weight_names import holds_weights
from shardax.io.views.checkpoint import Entries, Extras
from shardax.io.views.view import View

_KIND = "a checkpoint with a file for each rank"
_SIDE_FILES = "huggingface"
_FILE = re.compile(
    r"(?P<set>model_world_size_(?P<world>\d{1,6})_rank_|pytorch_model_fsdp_0_rank)(?P<rank>\d{1,6})\.(pt|bin)"
)


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the folder has such files and no other weights, or the file is one of them."""
    if only is not None:
        return _FILE.fullmatch(only) is not None
    return any(map(_FILE.fullmatch, folder.names())) and not holds_weights(folder)


def read(folder: Folder, only: str | None) -> Entries:
    """Returns each tensor whole, from the files of all ranks. One that is not split is that of the first rank."""
    parts: dict[str, list[dtensors.Part]] = {}
    views: dict[str, View] = {}
    unread = {}
    files = opened(folder, _names(folder, only))
    with damage_named(folder.name, _KIND):
        for file in files:
            for key, node in entries_of(file.root).items():
                parts.setdefault(str(key), []).append((file, node))
        for key, own in parts.items():
            file, node = own[0]
            tensor = tensor_of(node)
            if dtensors.is_split(node):
                views[key] = dtensors.joined(key, own)
            elif isinstance(tensor, SavedTensor):
                _check_same_shape(key, tensor, own)
                views[key] = file.view(key, tensor)
            else:
                unread[key] = tensor or "no tensor"
    return Entries(views, Extras(unread))


def side_folder(folder: Folder) -> Folder:
    """Returns where the config and the tokenizer are. verl keeps them in a subfolder."""
    is_in_subfolder = not folder.has("config.json") and _SIDE_FILES in folder.listed()[1]
    return _VerlSideFiles(folder) if is_in_subfolder else folder


class _VerlSideFiles(Subfolder):
    """verl's subfolder, with the settings of an adapter, which lie outside it."""

    def __init__(self, outer: Folder) -> None:
        super().__init__(outer, _SIDE_FILES)

    def has(self, name: str) -> bool:
        return super().has(name) or self._outer.has(name)

    def path(self, name: str) -> Path | RemotePath:
        return super().path(name) if super().has(name) else self._outer.path(name)

    def read(self, name: str) -> bytes:
        return super().read(name) if super().has(name) else self._outer.read(name)


def opened(folder: Folder, names: Sequence[str]) -> list[TorchFile]:
    """Returns the files of these names, with their pickles read."""
    files = [folder.file(name) for name in names]
    return each(lambda file: TorchFile(file, folder.meter), files, not isinstance(folder, LocalFolder))


def require_ranks(where: str, ranks: Sequence[int], world: int) -> None:
    """Raises unless `ranks` are all of `world`."""
    if missing := sorted(set(range(world)).difference(ranks)):
        raise CheckpointError(
            f"{where} lacks the files of the ranks {missing[:40]} of {world}. Copy them from the hosts that wrote them."
        )


def _names(folder: Folder, only: str | None) -> list[str]:
    """Returns the files of one save, in the order of their ranks."""
    found = [match for match in map(_FILE.fullmatch, folder.names()) if match]
    saves = sorted({match["set"] for match in found if only in (None, match[0])})
    if len(saves) != 1:
        raise CheckpointError(
            f"{folder.name} holds the ranks' files of several saves: {[f'{save}*' for save in saves]}. "
            "Add the name of one file to the path."
        )
    own = {int(match["rank"]): match for match in found if match["set"] == saves[0]}
    last = max(own)
    world = int(own[last]["world"] or last + 1)  # only verl's names give it
    require_ranks(folder.name, list(own), world)
    return [own[rank][0] for rank in sorted(own)]


def _check_same_shape(key: str, tensor: SavedTensor, parts: Sequence[dtensors.Part]) -> None:
    if any(getattr(tensor_of(node), "shape", None) != tensor.shape for _, node in parts):
        raise ValueError(f"{key!r} has another shape on each rank, and nothing says how those are joined")
