"""Arguments that pick a checkpoint's keys by globs, such as `ignore`."""

from collections.abc import Collection, Iterable
from typing import Any

from shardax.errors import CheckpointError, ConfigError
from shardax.layouts.globs import Globs
from shardax.text import suggestion


def globs_of(given: Any, argument: str = "ignore") -> tuple[str, ...]:
    """Returns the globs of an argument that is one of them, several or None."""
    if given is None:
        return ()
    globs = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(glob, str) for glob in globs):
        raise ConfigError(f"`{argument}` is a glob of keys or a list of them, but got {given!r}.")
    return globs


def matched_by(keys: Iterable[str], globs: Iterable[str]) -> tuple[str, ...]:
    """Returns the `keys` that any of the globs matches, in their order."""
    table = Globs(dict.fromkeys(globs, True))
    return tuple(key for key in keys if table.get((key,))) if table.globs else ()


def matching_keys(keys: Collection[str], given: Any, argument: str, owner: str) -> tuple[str, ...]:
    """As `matched_by`, for a user's `argument`. Raises if one of its globs matches no key of `owner`."""
    globs = globs_of(given, argument)
    for glob in globs:
        if not matched_by(keys, [glob]):
            raise CheckpointError(f"{glob!r} matches no key of {owner}.{suggestion(glob, keys)}")
    return matched_by(keys, globs)
