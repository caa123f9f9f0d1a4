"""Reading a `config.json` so that no setting that changes the maths goes unnoticed."""

import math
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from shardax.aliases import Parsed
from shardax.errors import ConfigError, raise_all

Default = TypeVar("Default")

_REQUIRED: Any = object()  # the default of a setting that has none

# Settings by which some model changes its maths, each with the values that change nothing.
# A family that does not read one of them does not implement it.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_bias": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "attn_output_gate": (False,),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "mlp_bias": (False,),
    "mlp_only_layers": ([],),
    "no_rope_layers": ([],),
    "norm_topk_prob": (True,),
    "per_layer_config": ({},),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "routed_scaling_factor": (1,),
    "sliding_window": (),
    "swiglu_limit": (),
    "use_bidirectional_attention": (False,),
    "use_qk_norm": (False,),
    "use_sliding_window": (False,),
}
# Far beyond any published model. Planning takes time for each layer and expert, and memory for each angle.
_LIMITS = {
    r"^(num|n)_.*layers$": 2**10,
    r"experts$": 2**13,
    r"heads$|head_dim$|kernel_dim$": 2**14,
    r"_size$|_rank$|_per_layer_input$": 2**24,
}
_LARGEST_COUNT = 2**40
_TRAINING_NOISE = ("attention_dropout", "resid_pdrop", "router_jitter_noise")


class Settings:
    """A config's values, checked for type and range as they are read. `null` counts as absent.

    Each reader takes the setting's name and a default; without a default the setting is required.
    """

    def __init__(self, values: Mapping[str, Parsed], where: str = "config.json") -> None:
        self.values = values
        self.where = where
        self._read: set[str] = set()

    def assume(self, **defaults: object) -> None:
        """Gives these values to the settings that the config leaves out. One that is `null` stays so."""
        self.values = {**defaults, **self.values}

    @overload
    def count(self, name: str, default: int = ..., *, least: int = 1) -> int: ...
    @overload
    def count(self, name: str, default: int | None, *, least: int = 1) -> int | None: ...
    def count(self, name: str, default: int | None = _REQUIRED, *, least: int = 1) -> int | None:
        """Returns an integer of at least `least`, and within the limit for what it counts."""
        most = _limit_of(name)
        expected = f"an integer of at least {least} and at most {most:,}"
        return self._get(name, default, expected, lambda value: type(value) is int and least <= value <= most)

    @overload
    def number(self, name: str, default: float = ...) -> float: ...
    @overload
    def number(self, name: str, default: float | None) -> float | None: ...
    def number(self, name: str, default: float | None = _REQUIRED) -> float | None:
        """Returns a positive number, as a float."""
        value = self._get(name, default, "a positive number", _is_positive)
        return None if value is None else float(value)

    def flag(self, name: str, default: bool = _REQUIRED) -> bool:
        """Returns a setting that is true or false."""
        return self._get(name, default, "true or false", lambda value: type(value) is bool)

    def choice(self, name: str, options: Sequence[str], default: Default = _REQUIRED) -> str | Default:
        """Returns one of `options`, which are those that are implemented."""
        return self._get(name, default, f"one of {', '.join(options)}", lambda value: value in options)

    def choices(
        self, name: str, options: Sequence[str], length: int, default: Default = _REQUIRED
    ) -> Sequence[str] | Default:
        """Returns a list of `length` items, each one of `options`."""
        expected = f"a list of {length} items out of {', '.join(options)}"
        return self._get(name, default, expected, _list_of(lambda item: item in options, length))

    def numbers(self, name: str, length: int) -> tuple[float, ...]:
        """Returns a list of `length` positive numbers."""
        values = self._get(
            name, _REQUIRED, f"a list of {length} positive numbers", _list_of(_is_positive, length)
        )
        return tuple(map(float, values))

    def indices(self, name: str) -> Sequence[int]:
        """Returns a list of integers, empty if absent."""
        return self._get(name, (), "a list of integers", _list_of(lambda item: type(item) is int))

    def names(self, name: str) -> Sequence[str]:
        """Returns a list of strings, empty if absent."""
        return self._get(name, (), "a list of strings", _list_of(lambda item: isinstance(item, str)))

    def section(self, name: str) -> dict[str, Parsed]:
        """Returns a nested object, empty if absent."""
        return dict(self._get(name, {}, "an object", lambda value: isinstance(value, Mapping)))

    def skip(self, *names: str) -> None:
        """Declares that these settings have no effect on this model."""
        self._read.update(names)

    def unread(self) -> list[str]:
        """Returns the settings that hold a value and were neither read nor skipped."""
        return [name for name, value in self.values.items() if name not in self._read and value is not None]

    def refuse_unimplemented(self, family: str) -> None:
        """Raises for each unread setting that is known to change the maths."""
        unread = self.unread()
        raise_all(
            [
                ConfigError(
                    f"{self.where} sets {name} to {self.values[name]!r}, which the {family} family does "
                    "not implement. Remove it if the model does not use it, or register a family that does."
                )
                for name in unread
                if name in _NEUTRAL and self.values[name] not in _NEUTRAL[name]
            ]
        )

    def training_noise(self) -> tuple[str, ...]:
        """Returns the unread settings that ask for dropout or jitter."""
        return tuple(name for name in self.unread() if name in _TRAINING_NOISE and self.values[name])

    def _get(self, name: str, default: object, expected: str, accepts: Callable[[Parsed], bool]) -> Parsed:
        self._read.add(name)
        value = self.values.get(name)
        if value is None:
            if default is _REQUIRED:
                raise ConfigError(f"{self.where} lacks {name}, which must be {expected}.")
            return default
        if not accepts(value):
            raise ConfigError(f"{name} in {self.where} must be {expected}, but is {reprlib.repr(value)}.")
        return value


def read_in_two_ways(
    settings: Settings, setting: str, *, written: str, transformers: str, advice: str
) -> ConfigError:
    """Returns the error for a setting that transformers ignores, as a model may be trained with either reading."""
    return ConfigError(
        f"{settings.where} has {setting}. As written, {written}, but transformers passes over it, and "
        f"{transformers}. {advice}. Edit the file, or pass the edited dict as sx.open(source, config=...)."
    )


def read_end_tokens(*configs: Mapping[str, Parsed]) -> tuple[int, ...]:
    """Returns the `eos_token_id`s of the first of `configs` that names any."""
    for config in configs:
        value = config.get("eos_token_id")
        if value is None:
            continue
        tokens = tuple(value) if isinstance(value, list) else (value,)
        if not all(type(token) is int for token in tokens):
            raise ConfigError(f"eos_token_id must be an integer or a list of them, but is {value!r}.")
        return tokens
    return ()


def _limit_of(name: str) -> int:
    for pattern, limit in _LIMITS.items():
        if re.search(pattern, name):
            return limit
    return _LARGEST_COUNT


def _list_of(accepts: Callable[[Parsed], bool], length: int | None = None) -> Callable[[Parsed], bool]:
    """Returns a test for a list whose items all pass `accepts`, and which has `length` of them if that is given."""

    def is_such_a_list(value: Parsed) -> bool:
        if not isinstance(value, list | tuple):
            return False
        return length in (None, len(value)) and all(map(accepts, value))

    return is_such_a_list


def _is_positive(value: Parsed) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
