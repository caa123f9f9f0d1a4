"""Meta's Llama files, `consolidated.00.pth` and on. Each holds one tensor-parallel rank's part of every matrix."""

import re

from shardax.errors import CheckpointError
from shardax.io.files.folder import Folder
from shardax.io.formats.header_stream import damage_named
from shardax.io.formats.pytorch.rank_files import opened, require_ranks
from shardax.io.formats.weight_names import holds_weights
from shardax.io.views.checkpoint import Entries, extras_of
from shardax.io.views.joined import concatenate
from shardax.io.views.view import View

_FILE = re.compile(r"consolidated\.(\d\d)\.pth")
_CUT_BY_OUTPUTS = re.compile(r"(layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13])|output)\.weight")
_CUT_BY_INPUTS = re.compile(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight")
_EMBEDDING = "tok_embeddings.weight"


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the folder has such files, and no other weights."""
    return only is None and any(map(_FILE.fullmatch, folder.names())) and not holds_weights(folder)


def read(folder: Folder, only: str | None) -> Entries:
    """Returns each tensor whole, under Meta's name."""
    names = {int(match[1]): match[0] for match in map(_FILE.fullmatch, folder.names()) if match}
    require_ranks(folder.name, list(names), max(names) + 1)
    ranks = [file.views() for file in opened(folder, list(names.values()))]
    with damage_named(folder.name, "Meta's files of a Llama"):
        views = {key: _whole(key, [rank[key] for rank in ranks], ranks[0]) for key in ranks[0]}
    _check_last_ranks(folder, views, len(ranks))
    return Entries(views, extras_of(ranks[0]))


def _whole(key: str, parts: list[View], first_rank: Entries) -> View:
    """Joins the ranks' parts of one tensor along the axis that Meta's code cuts."""
    if len(parts) == 1:
        return parts[0]
    if key == _EMBEDDING:  # Llama 3 cuts its tokens, and Llama 2 its features
        has_all_features = parts[0].shape[1:] == first_rank["norm.weight"].shape
        return concatenate(parts, 0 if has_all_features else 1)
    if _CUT_BY_OUTPUTS.fullmatch(key):
        return concatenate(parts, 0)
    if _CUT_BY_INPUTS.fullmatch(key):
        return concatenate(parts, 1)
    if parts[0].ndim > 1:
        raise CheckpointError(
            f"The files do not say how {key!r} is cut, and it is no matrix of Llama 1, 2 or 3. Open each file "
            "with sx.open, and join their tensors with rules."
        )
    return parts[0]


def _check_last_ranks(folder: Folder, views: dict[str, View], count: int) -> None:
    """Raises if the last files are missing. Nothing states their number, but together they make `wo` square."""
    output = views.get("layers.0.attention.wo.weight")
    if output is not None and output.ndim == 2 and 0 < output.shape[1] < output.shape[0]:
        outputs, inputs = output.shape
        require_ranks(folder.name, range(count), count * outputs // inputs)
