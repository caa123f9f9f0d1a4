"""JSON from other people's files, within limits."""

import json
from typing import Any

from shardax.errors import CheckpointError
from shardax.limits import MAX_NESTING


def parse_json(data: bytes, name: str, kind: type = dict, **options: Any) -> Any:
    """Returns the JSON object, or the value of another `kind`, in a file's bytes."""
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    try:
        found = json.loads(data, **options)
        _check_depth(found)
    except (ValueError, RecursionError) as error:
        cause = f"it is nested more than {MAX_NESTING} deep" if isinstance(error, RecursionError) else error
        raise CheckpointError(f"{name} is not valid JSON: {cause}. Mend it or fetch it again.") from None
    if not isinstance(found, kind):
        raise CheckpointError(
            f"{name} should hold a JSON {'object' if kind is dict else 'array'}, but holds a {type(found).__name__}."
        )
    return found


def _check_depth(value: Any) -> None:
    """The parser goes deeper than the code that later copies or prints the value can."""
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        level = [child for child in children if type(child) is dict or type(child) is list]
    if level:
        raise RecursionError
