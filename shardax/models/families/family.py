"""What a model family is."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from shardax.models.architecture import Architecture
from shardax.models.families.form import Form
from shardax.models.families.shared_rules import Fused, standard_rules
from shardax.models.settings import Settings
from shardax.planning.rules import Rule


def _standard(architecture: Architecture, form: Form) -> Mapping[str, Rule]:
    return standard_rules(form)


def _none_fused(architecture: Architecture) -> Sequence[Fused]:
    return ()


@dataclasses.dataclass(frozen=True)
class Family:
    """A family of models: the function that reads its config, and the rules that find its weights.

    Attributes:
        read: Takes the text model's `Settings`, and returns its `Architecture`.
        rules: Takes that and the checkpoint's `Form`, and returns `{path pattern: rule}`. The default is Llama's.
        form: The form in which a model made from a config is saved.
        fused: For PEFT adapters: the linear layers that are one module in transformers.
        router: For PEFT adapters: the name of the router's module in transformers, beside `experts`.
        root: For PEFT adapters: where the layers are in the model that transformers builds.
    """

    read: Callable[[Settings], Architecture]
    rules: Callable[[Architecture, Form], Mapping[str, Rule]] = _standard
    _: dataclasses.KW_ONLY
    form: Form = dataclasses.field(default_factory=Form)
    fused: Callable[[Architecture], Sequence[Fused]] = _none_fused
    router: str = "mlp.gate"
    root: str = "model."
