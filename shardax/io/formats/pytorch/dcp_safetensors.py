"""A distributed checkpoint in safetensors, not consolidated: each rank's files say where their tensors belong."""

import collections
import re
from collections.abc import Mapping

from shardax.errors import CheckpointError
from shardax.geometry.box import Box
from shardax.io.files.disk import LocalFolder
from shardax.io.files.file import File
from shardax.io.files.folder import Folder
from shardax.io.files.json_text import parse_json
from shardax.io.formats.header_stream import damage_named, each, shape_of
from shardax.io.formats.pytorch.tiles import tiled
from shardax.io.formats.safetensors.header import read_header
from shardax.io.formats.weight_names import names_of
from shardax.io.views.checkpoint import Entries, Extras
from shardax.io.views.view import View
from shardax.limits import MAX_DEVICES

_KIND = "a PyTorch distributed checkpoint"
_FILE = re.compile(r"shard-(\d{1,9})-model-(\d{1,9})-of-(\d{1,9})\.safetensors")
_OFFSETS = "DCP_SHARDING_INFO"


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the folder has such files, and none that were consolidated from them."""
    names = [] if only else folder.names()
    return any(map(_FILE.fullmatch, names)) and not any(map(names_of, names))


def read(folder: Folder, only: str | None) -> Entries:
    """Returns each tensor whole. No file records a shape, so a tensor reaches as far as its pieces do."""
    files = []
    shards = set()
    parts = set()
    counts = set()
    for match in filter(None, map(_FILE.fullmatch, folder.names())):
        shard, part, count = map(int, match.groups())
        files.append(folder.file(match[0]))
        shards.add(shard)  # its rank plus one
        parts.add(part)
        counts.add(count)
    ranks = [shard - 1 for shard in range(1, min(max(shards), MAX_DEVICES)) if shard not in shards]
    if ranks:
        raise CheckpointError(
            f"{folder.name} lacks the files of the ranks {ranks[:40]}, such as shard-{ranks[0] + 1:05d}-*. "
            "Copy them from the hosts that wrote them."
        )
    if counts != {len(parts)}:
        raise CheckpointError(
            f"{folder.name} has the parts {sorted(parts)[:40]} of {sorted(counts)}. Copy the others, or remove "
            "the files of another save."
        )
    tiles: dict[str, dict[Box, View]] = collections.defaultdict(dict)
    remote = not isinstance(folder, LocalFolder)
    headers = each(lambda file: read_header(file, folder.meter), files, remote)
    for file, (views, metadata) in zip(files, headers, strict=True):
        with damage_named(file.name, _KIND):
            _add_tiles(tiles, file, views, metadata)
    with damage_named(folder.name, _KIND):
        whole = {key: _whole(key, pieces) for key, pieces in tiles.items()}
    count = max(shards)
    if_short = (
        f"The files in {folder.name} end with rank {count - 1}, and do not say how many there were. If the "
        f"run had a rank {count}, copy shard-{count + 1:05d}-* and the later ones from their hosts."
    )
    return Entries(whole, Extras(ranks=count, if_short=if_short))


def _add_tiles(
    tiles: dict[str, dict[Box, View]], file: File, views: Mapping[str, View], metadata: Mapping[str, str]
) -> None:
    """Adds each tensor of one file to the tiles of its key, at the offsets that the metadata gives."""
    if _OFFSETS not in metadata:
        raise ValueError(f"it has no {_OFFSETS}")
    offsets = parse_json(metadata[_OFFSETS].encode(), f"The {_OFFSETS} of {file.name}")
    for key, view in views.items():
        box = Box(shape_of(offsets[key]["saved_offsets"], f"the offsets of {key!r}"), view.shape)
        other = next(iter(tiles[key].values()), view)
        if (len(box.offsets), view.ndim, view.dtype) != (other.ndim, other.ndim, other.dtype):
            raise ValueError(f"its piece of {key!r} has other axes or another dtype than the others")
        tiles[key][box] = view


def _whole(key: str, pieces: dict[Box, View]) -> View:
    filled = [(box, view) for box, view in pieces.items() if box.size]
    if not filled:
        return next(iter(pieces.values()))
    ends_by_axis = zip(*(box.ends for box in pieces), strict=True)
    shape = tuple(map(max, ends_by_axis))
    return tiled(key, Box.whole(shape), filled)
