"""DeepSpeed ZeRO: each rank's `torch.save` file holds its share of the flattened float32 weights and moments.

This file finds and checks the files of a step, and `zero_shares` joins their tensors.
"""

import posixpath
import re
from collections.abc import Sequence

from shardax.errors import CheckpointError
from shardax.io.files.folder import Folder, is_inside
from shardax.io.formats.header_stream import count_of, damage_named, shape_of
from shardax.io.formats.pytorch import rank_files
from shardax.io.formats.pytorch.saved_objects import (
    entries_of,
)
from shardax.io.formats.pytorch.torch_file import TorchFile
from shardax.io.formats.pytorch.zero_shares import whole_tensors
from shardax.io.formats.safetensors.header import read_header
from shardax.io.formats.safetensors.reader import loose_files
from shardax.io.formats.weight_names import holds_weights
from shardax.io.views.checkpoint import Entries, Extras, Scalar
from shardax.io.views.view import View
from shardax.limits import MAX_DEVICES

_KIND = "a DeepSpeed checkpoint"
_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_MODEL_FILE = "mp_rank_00_model_states.pt"
_RANK_MODEL_FILE = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_STEP_FILES = ("_model_states.pt", "_optim_states.pt")
_MODEL_PARALLEL = re.compile(r".*mp_rank_(?!00)\d+_.*\.pt|(layer|expp_rank)_\d+.*_states\.pt")
_PARTITION_FIELDS = ("buffer_names.", "param_shapes.", "frozen_param_", "shared_params.")


def matches(folder: Folder, only: str | None) -> bool:
    """Returns whether the folder is one step's, or has the file `latest`, which names one."""
    names = [] if only else folder.names()
    has_step = any(name == "latest" or name.endswith(_STEP_FILES) for name in names)
    return has_step and not _holds_tensors(folder)


def _holds_tensors(folder: Folder) -> bool:
    """Returns whether the folder has weights of its own. Under stage 3 a trainer may leave a file of empty tensors."""
    files = loose_files(folder)
    if len(files) != 1:
        return holds_weights(folder)
    views, _ = read_header(folder.file(files[0]), folder.meter)
    return bool(views) and all(view.size for view in views.values())


def read(folder: Folder, only: str | None) -> dict[str, View]:
    """Returns the tensors that `zero_to_fp32.py` gives, and the optimizer's as `optimizer.state.<name>.<kind>`."""
    step = _step_in(folder)
    where = posixpath.join(folder.name, step).rstrip("/")
    names = folder.listed(step)[0]

    def opened(names: Sequence[str]) -> list[TorchFile]:
        return rank_files.opened(folder, [posixpath.join(step, name) for name in names])

    if split := sorted(filter(_MODEL_PARALLEL.fullmatch, names)):
        raise CheckpointError(
            f"{where} has {split[0]}, so its model was split by tensor, pipeline or expert parallelism, which "
            "its files do not describe. Merge it with the trainer's own converter, or open each file with sx.open "
            "and join their tensors with rules."
        )
    optimizer_files = {int(match[1]): match[0] for match in map(_OPTIMIZER_FILE.fullmatch, names) if match}
    first_model = _MODEL_FILE if _MODEL_FILE in names else _RANK_MODEL_FILE.format(0)
    if first_model not in names:
        _require(where, [0], "model")
    (model,) = opened([first_model])
    with damage_named(where, _KIND):
        if not optimizer_files and first_model == _MODEL_FILE and not model.root.get("param_shapes"):
            return model.views()  # it ran without ZeRO
        world = count_of(model.root["dp_world_size"], "the number of ranks")
        ranks = opened([optimizer_files[rank] for rank in sorted(optimizer_files)])
        if ranks:  # with sequence parallelism there are more shares than data-parallel ranks
            counts = ranks[0].root["optimizer_state_dict"]["partition_count"]
            counts = counts[:32] if type(counts) is list else [counts]
            world = max(shape_of(counts, "the number of ranks"))
        if not 0 < world <= MAX_DEVICES or max(optimizer_files, default=0) >= world:
            raise ValueError(f"it is of {world} ranks, but has {len(optimizer_files)} optimizer files")
        _require(where, [rank for rank in range(world) if rank not in optimizer_files], "optimizer")
        models = [model]
        if first_model != _MODEL_FILE and entries_of(model.root.get("frozen_param_shapes")):
            others = [_RANK_MODEL_FILE.format(rank) for rank in range(1, world)]
            _require(where, [rank for rank, name in enumerate(others, 1) if name not in names], "model")
            models += opened(others)
        views = whole_tensors(models, ranks, folder.meter)
    return Entries(views, Extras(read_scalars=lambda: _progress(model)))


def _progress(model: TorchFile) -> dict[str, Scalar]:
    """Returns the step counts, the schedule and the user's own values, without what describes the shares."""
    return {key: value for key, value in model.scalars().items() if not key.startswith(_PARTITION_FIELDS)}


def _step_in(folder: Folder) -> str:
    """Returns the subfolder that the file `latest` names, or "" if the folder is a step itself."""
    if not folder.has("latest"):
        return ""
    step = folder.read("latest").decode("utf-8-sig", errors="replace").strip()
    if not is_inside(step) or len(step) > 255 or not folder.listed(step)[0]:
        raise CheckpointError(
            f"{folder.name}/latest names {step[:80]!r}, which is no folder there. Open one of {folder.listed()[1]}."
        )
    return step


def _require(where: str, missing: Sequence[int], kind: str) -> None:
    """Raises if any ranks' files of this `kind` are `missing`."""
    if missing:
        raise CheckpointError(
            f"{where} lacks the {kind} files of the ranks {list(missing[:40])}. Copy them from the hosts that "
            "wrote them."
        )
