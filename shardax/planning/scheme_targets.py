"""The targets by which a compressed-tensors config names its modules, for transformers and for vLLM."""

import re
from collections.abc import Collection, Mapping

from shardax.aliases import Parsed
from shardax.planning.porting.transformers_names import loaded_names
from shardax.quant.formats import Format

_EXPERT = re.compile(r"(.*\.experts\.\d+)\.(w[123])")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def names_of_module(module: str, modules: Collection[str], config: Mapping[str, Parsed] | None) -> list[str]:
    """Lists every name under which a reader looks up the format of one of a model's `modules`."""
    spellings = [module]
    if expert := _EXPERT.fullmatch(module):  # many releases of vLLM ask for these in any model
        spellings.append(f"{expert[1]}.{_PROJECTIONS[expert[2]]}")
    if module.endswith(".q_proj"):  # vLLM asks for all three, even where a layer shares its keys or values
        others = (module.removesuffix("q_proj") + name for name in ("k_proj", "v_proj"))
        spellings += [other for other in others if other not in modules]
    names = [name for spelling in spellings for name in loaded_names(spelling, config)]
    return list(dict.fromkeys(names))


def targets_of(
    formats: Mapping[str, Format], modules: Collection[str], config: Mapping[str, Parsed] | None
) -> dict[str, Format]:
    """Returns the targets for `formats`. Most are patterns, since a reader warns of each plain name that it misses."""
    if config is None or "model_type" not in config:
        return dict(formats)
    names = {module: names_of_module(module, modules, config) for module in formats}
    names_by_format: dict[Format, set[str]] = {}
    for module, format in formats.items():
        names_by_format.setdefault(format, set()).update(names[module])
    patterns = {_pattern_with_any_prefix(group): format for format, group in names_by_format.items()}
    has_parts = any(isinstance(part, Mapping) and "model_type" in part for part in config.values())
    # A name goes before any pattern. vLLM translates only names, and has its own for a model of several parts.
    named: dict[str, Format] = {}
    for module, format in formats.items():
        if has_parts and len(loaded_names(module, config)) == 1:
            named |= dict.fromkeys(names[module], format)
        elif sum(bool(re.match(pattern, module)) for pattern in patterns) > 1:
            named[module] = format
    return named | {f"re:{pattern}": format for pattern, format in patterns.items()}


def _pattern_with_any_prefix(names: set[str]) -> str:
    """Returns a pattern for `names` with or without the base model's prefix, which transformers adds for a head."""
    prefixes = {name.partition(".")[0] for name in names if re.search(r"\..+\.\d+\.", name)}
    without_prefix = set()
    for name in names:
        prefix, _, rest = name.partition(".")
        if prefix in prefixes and rest:
            without_prefix.add(rest)
    alternatives = [rf"(\w+\.)?{_one_of(names)}"]
    if without_prefix:
        alternatives.append(_one_of(without_prefix))
    # transformers reads routed experts in the format of the first pattern that has this word.
    return _either(alternatives).replace("_experts", "_expert[s]")


def _one_of(names: set[str]) -> str:
    """Returns a pattern for exactly `names`, which gives what several layers have in common once."""
    rests: dict[str, set[str]] = {}
    for name in sorted(names):
        step, _, rest = name.partition(".")
        rests.setdefault(step, set()).add(rest)
    steps_by_ending: dict[str, list[str]] = {}
    for step, after_step in rests.items():
        endings = []
        if "" in after_step:
            endings.append("$")
        if deeper := after_step - {""}:
            endings.append(rf"\.{_one_of(deeper)}")
        steps_by_ending.setdefault(_either(endings), []).append(re.escape(step))
    return _either([_either(steps) + ending for ending, steps in steps_by_ending.items()])


def _either(patterns: list[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"({'|'.join(patterns)})"
