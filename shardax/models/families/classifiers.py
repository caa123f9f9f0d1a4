"""What a config says of a head that scores sequences, as transformers' `…ForSequenceClassification` has."""

import copy
import dataclasses
from collections.abc import Mapping

from shardax.aliases import Parsed
from shardax.errors import ConfigError
from shardax.models.architecture import Architecture

SCORE_KEY = "score.weight"
_CLASSIFIER = "ForSequenceClassification"


def with_labels(architecture: Architecture, config: Mapping[str, Parsed]) -> Architecture:
    """Returns `architecture` with the head that `config` names, if it names one."""
    classes = config.get("architectures")
    if not isinstance(classes, list) or not any(str(name).endswith(_CLASSIFIER) for name in classes):
        return architecture
    names = config.get("id2label")
    count = config.get("num_labels", 2)
    if names is None and type(count) is int and 0 < count <= 2**20:
        names = {str(index): f"LABEL_{index}" for index in range(count)}
    names = {str(index): name for index, name in names.items()} if isinstance(names, Mapping) else {}
    indices = [str(index) for index in range(len(names))]
    if not indices or names.keys() != set(indices):
        raise ConfigError(
            "id2label in config.json must name each of the labels 0, 1, …, of which there is at least one."
        )
    labels = tuple(str(names[index]) for index in indices)
    return dataclasses.replace(architecture, labels=labels, pad_token=_pad_token(config))


def as_classifier(
    config: Mapping[str, Parsed], architecture: Architecture, labels: tuple[str, ...], pad_token: int | None
) -> tuple[dict[str, Parsed], Architecture]:
    """Returns the config and the architecture with a head of these `labels`."""
    config = copy.deepcopy(dict(config))
    if pad_token is not None:
        if type(pad_token) is not int or not 0 <= pad_token < architecture.vocab:
            raise ConfigError(
                f"pad_token must be an id from 0 to {architecture.vocab - 1}, but is {pad_token!r}."
            )
        config["pad_token_id"] = pad_token
        if config.get("text_config"):
            config["text_config"]["pad_token_id"] = pad_token
    # transformers' Auto classes go by model_type; other readers by this name.
    if config.get("architectures"):
        old_class = config["architectures"][0]
    else:
        model_type = str(config.get("model_type", ""))
        old_class = model_type.title().replace("_", "")
    config["architectures"] = [old_class.partition("For")[0] + _CLASSIFIER]
    config.pop("num_labels", None)
    config["id2label"] = {str(index): label for index, label in enumerate(labels)}
    config["label2id"] = {label: index for index, label in enumerate(labels)}
    return config, with_labels(architecture, config)


def _pad_token(config: Mapping[str, Parsed]) -> int | None:
    token = (config.get("text_config") or config).get("pad_token_id")
    if token is not None and type(token) is not int:
        raise ConfigError(f"pad_token_id in config.json must be an integer, but is {token!r}.")
    return token
