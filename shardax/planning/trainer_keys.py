"""Removing the wrappers' names that trainers put into a model's keys, under which transformers does not find them."""

import re
from collections.abc import Collection, Mapping

from shardax.aliases import Parsed
from shardax.errors import ExportError

WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
"""The steps that `torch.compile`, activation checkpointing and FSDP add at any depth."""

_OUTER = re.compile(r"^((state_dict|model_state_dict|module)\.)+")


def exported_keys(keys: Collection[str], config: Mapping[str, Parsed] | None) -> dict[str, str]:
    """Maps each key to the one that it is written under: without a trainer's steps, if the config is transformers'."""
    if "model_type" not in (config or {}):
        return {key: key for key in keys}
    sources: dict[str, str] = {}
    for key in keys:
        name = _OUTER.sub("", WRAPPERS.sub("", key))
        if sources.setdefault(name, key) != key:
            raise ExportError(
                f"{sources[name]!r} and {key!r} are both {name!r} to transformers. Leave one out."
            )
    return {key: name for name, key in sources.items()}
