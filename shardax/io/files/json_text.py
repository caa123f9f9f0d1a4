"""JSON from other people's files, within limits."""

import json
import re
from typing import Any

import numpy as np

from shardax.errors import CheckpointError
from shardax.limits import MAX_NESTING


def parse_json(data: bytes, name: str, kind: type = dict, **options: Any) -> Any:
    """The JSON object in a file's bytes, in whichever Unicode encoding an editor saved it."""
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    try:
        if _nesting(text := data.decode(json.detect_encoding(data))) > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        found = json.loads(text, **options)
    except ValueError as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}. Mend it or fetch it again.") from None
    if not isinstance(found, kind):
        raise CheckpointError(
            f"{name} should hold a JSON {'object' if kind is dict else 'array'}, but holds a {type(found).__name__}."
        )
    return found


def _nesting(text: str) -> int:
    """How deep brackets nest outside strings; the JSON parser recurses that deep."""
    raw = np.frombuffer(re.sub(r"\\.", "", text).encode(errors="replace"), np.uint8)
    folded = raw | 32  # square brackets become curly ones
    marks = raw[(raw == ord('"')) | (folded == ord("{")) | (folded == ord("}"))]
    outside = ~np.logical_xor.accumulate(marks == ord('"'))
    brackets = marks[outside & (marks != ord('"'))] | 32
    return int(np.where(brackets == ord("{"), np.int8(1), np.int8(-1)).cumsum(dtype=np.int32).max(initial=0))
