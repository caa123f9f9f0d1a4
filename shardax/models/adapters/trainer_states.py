"""Finding the adapter in a trainer's state, which has the running model's keys and may hold the base too."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from shardax.aliases import Parsed
from shardax.errors import CheckpointError, ConfigError
from shardax.io.files.json_text import parse_json
from shardax.io.formats import side_files
from shardax.io.formats.weight_names import holds_base_model
from shardax.io.views.checkpoint import Checkpoint
from shardax.models.adapters.peft_config import FILE
from shardax.models.adapters.peft_tensors import ROOT, WEIGHTS
from shardax.models.families.form import TRAINER_STATE
from shardax.planning.key_globs import globs_of, matched_by
from shardax.planning.trainer_keys import WRAPPERS

_NAMED = re.compile(
    r"(?P<module>.*)\.(?P<kind>lora_(embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta)"
    r"\.(?!weight$|bias$)(?P<name>[^.]+)(?P<rest>\..*)?"
)
_VERL_CONFIG = "lora_train_meta.json"
_CONFIGS = (FILE, f"lora_adapter/{FILE}", _VERL_CONFIG)


def named_keys(keys: Iterable[str]) -> list[str]:
    """Returns the keys that hold an adapter's name, as `q_proj.lora_A.default.weight` does."""
    found = [key for key in keys if _NAMED.fullmatch(key)]
    trainer_keys = set(matched_by(found, TRAINER_STATE))
    return [key for key in found if key not in trainer_keys]


def base_and_adapter(
    checkpoint: Checkpoint, ignore: str | Sequence[str]
) -> tuple[Checkpoint, Checkpoint | None]:
    """Returns the state without its adapter, and the adapter unless it has none or that is to be ignored."""
    keys = set(named_keys(checkpoint))
    globs = globs_of(ignore)
    kept = keys.difference(matched_by(keys, globs))
    if not kept:
        return checkpoint, None
    base = checkpoint._with_views({key: view for key, view in checkpoint.items() if key not in keys})
    for glob in globs:
        if matched_by(keys, [glob]) and not matched_by(base, [glob]):
            raise ConfigError(
                f"{glob!r} in `ignore` leaves out only a part of the adapter in {checkpoint.name}, and not "
                f"{min(kept)!r}. To load the base, list all of the adapter's keys."
            )
    return base, as_adapter(checkpoint)


def as_adapter(
    checkpoint: Checkpoint, config: Mapping[str, Parsed] | None = None, name: str | None = None
) -> Checkpoint:
    """Returns the adapter as PEFT saves it: its tensors alone, with its config among the side files."""
    keys = _saved_keys(checkpoint, name)
    adapter = checkpoint._with_views({saved: checkpoint[key] for key, saved in keys.items()})
    if len(adapter) < len(keys):
        raise CheckpointError(
            f"{checkpoint.name} holds a tensor of its adapter twice, under keys that mean the same."
        )
    # Beside a whole model, the side files are that model's.
    files = {} if holds_base_model(checkpoint._listed("")) else side_files.of(checkpoint)
    adapter._side_files = files | {FILE: _config(checkpoint, config, keys.values())}
    adapter._entry = WEIGHTS
    adapter.config = None
    trainer_keys = matched_by(checkpoint.unread, TRAINER_STATE)
    unread = {key: kind for key, kind in checkpoint.unread.items() if key not in trainer_keys}
    adapter._extras = dataclasses.replace(checkpoint._extras, unread=unread)
    return adapter


def _saved_keys(checkpoint: Checkpoint, name: str | None) -> dict[str, str]:
    """Maps the key of each tensor of the adapter `name` to the one that PEFT saves it under."""
    trainer_keys = set(matched_by(checkpoint, TRAINER_STATE))
    unwrapped = {key: _unwrapped(key) for key in checkpoint if key not in trainer_keys}
    named = {}
    for key, bare_key in unwrapped.items():
        if match := _NAMED.fullmatch(bare_key):
            named[key] = match
    names = sorted({match["name"] for match in named.values()})
    if (len(names) > 1 and name is None) or (name is not None and name not in names):
        raise ConfigError(
            f"The names of the adapters in {checkpoint.name} are {names}. Pass one of them as `name`."
        )
    saved = {key: _without_name(match) for key, match in named.items() if name in (None, match["name"])}
    bases = {f"{match['module']}.base_layer.weight" for match in named.values() if match["kind"] == "lora_A"}
    holds_base = not bases.isdisjoint(unwrapped.values())
    if not holds_base:  # then the remaining tensors are the adapter's too
        for key, bare_key in unwrapped.items():
            if key not in named and ".original_module." not in bare_key:
                saved[key] = bare_key
    return saved


def _unwrapped(key: str) -> str:
    key = WRAPPERS.sub("", key)
    return key[key.index(ROOT) :] if f".{ROOT}" in f".{key}" else key


def _without_name(match: re.Match[str]) -> str:
    rest = match["rest"] or ""
    if match["kind"] == "modules_to_save":
        return match["module"] + rest
    if match["kind"] == "lora_magnitude_vector":
        rest = ""
    return f"{match['module']}.{match['kind']}{rest}"


def _config(checkpoint: Checkpoint, config: Mapping[str, Parsed] | None, keys: Iterable[str]) -> bytes:
    """Returns the content of adapter_config.json: the user's `config`, or else what lies beside the weights."""
    if config is not None:
        return json.dumps(dict(config), default=sorted).encode()  # PEFT holds its targets in a set
    for name in _CONFIGS:
        content = side_files.read(checkpoint, name)
        if content is None:
            continue
        if name == _VERL_CONFIG:
            return _from_verl(parse_json(content, f"{name} of {checkpoint.name}"), keys)
        return content
    raise CheckpointError(
        f"{checkpoint.name} has no {FILE} beside it, so its adapter's scale is unknown. Put it there, or pass its "
        "dict to sx.models.load_adapter as `config`."
    )


def _from_verl(settings: Mapping[str, Parsed], keys: Iterable[str]) -> bytes:
    """Returns PEFT's config from verl's notes, which give the rank, alpha and the task."""
    targets = sorted({key.removeprefix(ROOT).partition(".lora_")[0] for key in keys if ".lora_" in key})
    return json.dumps({"peft_type": "LORA", "target_modules": targets, **settings}, indent=2).encode()
