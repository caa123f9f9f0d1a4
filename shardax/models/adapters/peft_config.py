"""PEFT's `adapter_config.json`."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Self, TypeVar

from shardax.aliases import Parsed
from shardax.errors import ConfigError, raise_all
from shardax.models.settings import Settings

FILE = "adapter_config.json"

Value = TypeVar("Value")

# Before this release PEFT swapped the inputs and outputs of an adapter on experts `[experts, out, in]`.
_EXPERTS_SINCE = (0, 19)

# Settings that choose modules, describe the run or steer training. The tensors already show their effect.
_DESCRIPTIVE = (
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "megatron_core",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
)
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclasses.dataclass(frozen=True)
class PeftConfig:
    """What loading needs of an adapter's config."""

    rank: int
    alpha: float
    ranks: Mapping[str, int]  # by a regular expression over the end of a module's name
    alphas: Mapping[str, float]
    rank_stabilized: bool
    dora: bool
    parameters: tuple[str, ...]  # the ends of the names of the bare weights that are adapted
    lays_out_experts: bool  # whether adapters of experts are laid out as here
    dropout: float
    saved: tuple[str, ...]  # the ends of the names of `modules_to_save`
    tokens: Mapping[str, Sequence[int]]  # the rows that are trained, by the end of their table's name
    keeps_tie: bool

    @classmethod
    def read(cls, values: Mapping[str, Parsed]) -> Self:
        """Returns the config in `values`, if it describes plain LoRA or DoRA."""
        settings = Settings(values, FILE)
        settings.choice("peft_type", ("LORA",))
        settings.choice("bias", ("none",), "none")
        settings.skip(*_DESCRIPTIVE, "peft_version")
        if values.get("init_lora_weights", True) in _PLAIN_INITIALISATIONS:
            settings.skip("init_lora_weights")
        ranks = _patterns(settings, "rank_pattern")
        alphas = _patterns(settings, "alpha_pattern")
        version = tuple(map(int, re.findall(r"\d+", str(values.get("peft_version")))[:2]))
        config = cls(
            rank=settings.count("r"),
            alpha=settings.number("lora_alpha"),
            ranks={pattern: ranks.count(pattern) for pattern in ranks.values},
            alphas={pattern: alphas.number(pattern) for pattern in alphas.values},
            rank_stabilized=settings.flag("use_rslora", False),
            dora=settings.flag("use_dora", False),
            parameters=tuple(settings.names("target_parameters")),
            lays_out_experts=version >= _EXPERTS_SINCE,
            dropout=settings.number("lora_dropout") if values.get("lora_dropout") else 0.0,
            saved=tuple(settings.names("modules_to_save")),
            tokens=_tokens(settings),
            keeps_tie=settings.flag("ensure_weight_tying", False),
        )
        raise_all(
            [
                ConfigError(
                    f"{FILE} sets {name} to {values[name]!r}, which is no setting of plain LoRA. "
                    "Merge the adapter with PEFT, or remove the setting if it changes nothing."
                )
                for name in settings.unread()
                if values[name]
            ]
        )
        return config

    def tokens_of(self, name: str) -> Sequence[int]:
        """Returns the rows of the table `name` that are trained."""
        for end, tokens in self.tokens.items():
            if name.endswith(end):
                return tokens
        return ()

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """Returns the rank and the scale of the adapter of the module `name`."""
        rank = _by_pattern(self.ranks, name, self.rank)
        alpha = _by_pattern(self.alphas, name, self.alpha)
        return rank, alpha / (rank**0.5 if self.rank_stabilized else rank)


def is_saved(name: str, modules_to_save: tuple[str, ...]) -> bool:
    """Returns whether PEFT takes the module `name` for one of `modules_to_save`, or for a part of one."""
    steps = name.split(".")
    return any(".".join(steps[:count]).endswith(modules_to_save) for count in range(1, len(steps) + 1))


def config_values(
    adapted: Mapping[str, tuple[int, float]], parameters: list[str], task: str | None, base: str | None
) -> dict[str, Parsed]:
    """Returns the config for `{module: (rank, scale)}`, of which `parameters` are bare weights, over `base`."""
    rank, scale = Counter(adapted.values()).most_common(1)[0][0]
    # A pattern also matches every name that ends in it.
    ends = {name.split(".", count)[-1] for name in adapted for count in range(1, name.count(".") + 1)}
    others = {}
    for name, size in adapted.items():
        if size != (rank, scale):
            anchor = "^" if name in ends else ""
            others[anchor + re.escape(name)] = size
    values = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank * scale,
        "rank_pattern": {pattern: rank for pattern, (rank, _) in others.items()},
        "alpha_pattern": {pattern: rank * scale for pattern, (rank, scale) in others.items()},
        "target_modules": [name for name in adapted if name not in parameters],
        "bias": "none",
    }
    if parameters:
        values |= {"target_parameters": parameters, "peft_version": "{}.{}.0".format(*_EXPERTS_SINCE)}
    return values


def _tokens(settings: Settings) -> Mapping[str, Sequence[int]]:
    name = "trainable_token_indices"
    if not isinstance(settings.values.get(name), Mapping):
        return {"": settings.indices(name)}
    tables = Settings(settings.section(name), f"{name} of {FILE}")
    return {table: tables.indices(table) for table in tables.values}


def _patterns(settings: Settings, name: str) -> Settings:
    """Returns a table of the config whose keys are regular expressions."""
    patterns = Settings(settings.section(name), f"{name} of {FILE}")
    for pattern in patterns.values:
        try:
            _by_pattern({pattern: None}, "", None)
        except re.error as error:
            raise ConfigError(
                f"{pattern!r} in {patterns.where} is no regular expression: {error.msg}."
            ) from None
    return patterns


def _by_pattern(table: Mapping[str, Value], name: str, default: Value) -> Value:
    """Returns the value of the first pattern that matches the end of `name`."""
    for pattern, value in table.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            return value
    return default
