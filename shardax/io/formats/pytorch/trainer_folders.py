"""The folder of a step of transformers' Trainer or Accelerate under FSDP, whose model is in a subfolder."""

import dataclasses

from shardax.io.files.folder import Folder, Subfolder
from shardax.io.formats.pytorch import dcp
from shardax.io.formats.weight_names import holds_weights
from shardax.io.views.checkpoint import Entries

_MODEL = "pytorch_model_fsdp_0"
_WRAPPER = "model."  # the state dict is saved as the one item of another


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the folder has that subfolder, and no weights of its own."""
    return only is None and _MODEL in folder.listed()[1] and not holds_weights(folder)


def read(folder: Folder, only: str | None) -> Entries:
    """Returns the model's tensors under the keys of its state dict."""
    stored = dcp.read(Subfolder(folder, _MODEL), None)
    views = {key.removeprefix(_WRAPPER): view for key, view in stored.items()}
    unread = {key.removeprefix(_WRAPPER): kind for key, kind in stored.extras.unread.items()}
    return Entries(views, dataclasses.replace(stored.extras, unread=unread))
