"""Arguments that pick a checkpoint's keys by globs, such as `ignore`."""

from collections.abc import Collection, Iterable

from shardax.errors import CheckpointError, ConfigError
from shardax.layouts.globs import Globs
from shardax.text import suggestion


def globs_of(value: object, argument: str = "ignore") -> tuple[str, ...]:
    """Returns the globs of an argument that is one of them, several or None."""
    if value is None:
        return ()
    globs = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(glob, str) for glob in globs):
        raise ConfigError(f"`{argument}` is a glob of keys or a list of them, but got {value!r}.")
    return globs


def matched_by(keys: Iterable[str], globs: Iterable[str]) -> tuple[str, ...]:
    """Returns the `keys` that any of the globs matches, in their order."""
    table = Globs(dict.fromkeys(globs, True))
    if not table.globs:
        return ()
    return tuple(key for key in keys if table.get((key,)))


def matching_keys(keys: Collection[str], value: object, argument: str, owner: str) -> tuple[str, ...]:
    """Returns the `keys` that a user's `argument` matches. Raises if one of its globs matches no key of `owner`."""
    globs = globs_of(value, argument)
    for glob in globs:
        if not matched_by(keys, [glob]):
            raise CheckpointError(
                f"{glob!r} matches no key of {owner}.{suggestion(glob, keys)} "
                f"Correct it, or remove it from `{argument}`."
            )
    return matched_by(keys, globs)
