"""JSON from other people's files, within limits."""

import json
from collections.abc import Callable

from shardax.aliases import Parsed
from shardax.errors import CheckpointError
from shardax.limits import MAX_NESTING


def parse_json(
    data: bytes,
    name: str,
    kind: type = dict,
    object_pairs_hook: Callable[[list[tuple[str, Parsed]]], dict[str, Parsed]] | None = None,
) -> Parsed:
    """Parses a file's bytes, which must hold a value of `kind`: a dict or a list. Errors call the file `name`."""
    if data.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    try:
        value = json.loads(data, object_pairs_hook=object_pairs_hook)
        _check_depth(value)
    except (ValueError, RecursionError) as error:
        cause = f"it is nested more than {MAX_NESTING} deep" if isinstance(error, RecursionError) else error
        raise CheckpointError(f"{name} is not valid JSON: {cause}. Mend it or fetch it again.") from None
    if not isinstance(value, kind):
        expected = "object" if kind is dict else "array"
        raise CheckpointError(f"{name} should hold a JSON {expected}, but holds a {type(value).__name__}.")
    return value


def _check_depth(value: Parsed) -> None:
    """Raises `RecursionError` past the limit. The parser goes deeper than code that copies or prints a value can."""
    containers = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_NESTING):
        inner = []
        for container in containers:
            for child in container.values() if type(container) is dict else container:
                if type(child) is dict or type(child) is list:
                    inner.append(child)
        containers = inner
    if containers:
        raise RecursionError
