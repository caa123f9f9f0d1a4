"""The tokenizer among a checkpoint's side files."""

import json
from collections.abc import Mapping
from typing import Any

from shardax.errors import CheckpointError
from shardax.io.files.json_text import parse_json


def tokenizer_of(files: Mapping[str, bytes], name: str) -> Any:
    """Returns the tokenizer in the `files` of the checkpoint `name`, which encodes and decodes."""
    import tokenizers

    if "tokenizer.json" not in files:
        raise CheckpointError(f"{name} has no tokenizer.json, which turns text into tokens.")
    definition = parse_json(files["tokenizer.json"], f"tokenizer.json of {name}")
    # Trainers leave their truncation and padding in the file. transformers switches them off too.
    definition = {**definition, "truncation": None, "padding": None}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
        if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on, only a compiled one encodes
            return tokenizer.compile()
        return tokenizer
    except Exception as error:  # older versions raise no narrower type
        raise CheckpointError(f"tokenizer.json of {name} cannot be read as a tokenizer: {error}") from error
