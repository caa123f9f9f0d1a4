"""Reading a `config.json` so that no setting that changes the maths goes unnoticed."""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from shardax.errors import ConfigError, raise_all

_REQUIRED: Any = object()

# Settings by which some model changes its maths, each with the values that change nothing.
# A family that does not read one of them does not implement it.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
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

    def __init__(self, values: Mapping[str, Any], where: str = "config.json") -> None:
        self.values = values
        self.where = where
        self._read: set[str] = set()

    def assume(self, **defaults: Any) -> None:
        """Gives these values to the settings that the config leaves out. One that is `null` stays so."""
        self.values = {**defaults, **self.values}

    def count(self, name: str, default: Any = _REQUIRED, *, least: int = 1) -> Any:
        """Returns an integer of at least `least`, and within the limit for what it counts."""
        most = next((limit for words, limit in _LIMITS.items() if re.search(words, name)), _LARGEST_COUNT)
        expected = f"an integer of at least {least} and at most {most:,}"
        return self._get(name, default, expected, lambda v: type(v) is int and least <= v <= most)

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns a positive number, as a float."""
        value = self._get(name, default, "a positive number", _is_positive)
        return None if value is None else float(value)

    def flag(self, name: str, default: Any = _REQUIRED) -> bool:
        """True or false."""
        return self._get(name, default, "true or false", lambda v: type(v) is bool)

    def choice(self, name: str, options: Sequence[str], default: Any = _REQUIRED) -> Any:
        """Returns one of `options`, which are those that are implemented."""
        return self._get(name, default, f"one of {', '.join(options)}", lambda v: v in options)

    def choices(self, name: str, options: Sequence[str], length: int, default: Any = _REQUIRED) -> Any:
        """Returns a list of `length` items, each one of `options`."""
        return self._get(
            name,
            default,
            f"a list of {length} items out of {', '.join(options)}",
            lambda v: isinstance(v, list | tuple) and len(v) == length and all(i in options for i in v),
        )

    def numbers(self, name: str, length: int) -> tuple[float, ...]:
        """Returns a list of `length` positive numbers."""
        values = self._get(
            name,
            _REQUIRED,
            f"a list of {length} positive numbers",
            lambda v: isinstance(v, list | tuple) and len(v) == length and all(map(_is_positive, v)),
        )
        return tuple(map(float, values))

    def indices(self, name: str) -> Sequence[int]:
        """Returns a list of integers, empty if absent."""
        return self._get(
            name,
            (),
            "a list of integers",
            lambda v: isinstance(v, list | tuple) and all(type(i) is int for i in v),
        )

    def names(self, name: str) -> Sequence[str]:
        """Returns a list of strings, empty if absent."""
        return self._get(
            name,
            (),
            "a list of strings",
            lambda v: isinstance(v, list | tuple) and all(isinstance(i, str) for i in v),
        )

    def section(self, name: str) -> dict[str, Any]:
        """Returns a nested object, empty if absent."""
        return dict(self._get(name, {}, "an object", lambda v: isinstance(v, Mapping)))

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

    def _get(self, name: str, default: Any, expected: str, accepts: Any) -> Any:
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
    """Returns the error for a setting that transformers passes over, as a model may be trained with either reading."""
    return ConfigError(
        f"{settings.where} has {setting}. As written, {written}, but transformers passes over it, and "
        f"{transformers}. {advice}. Edit the file, or pass the edited dict as sx.open(source, config=...)."
    )


def read_end_tokens(*configs: Mapping[str, Any]) -> tuple[int, ...]:
    """Returns the `eos_token_id`s of the first of `configs` that names any."""
    given: Any = next((c["eos_token_id"] for c in configs if c.get("eos_token_id") is not None), [])
    tokens = tuple(given) if isinstance(given, list) else (given,)
    if not all(type(token) is int for token in tokens):
        raise ConfigError(f"eos_token_id must be an integer or a list of them, but is {given!r}.")
    return tokens


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
