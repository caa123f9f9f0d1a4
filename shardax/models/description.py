"""What a checkpoint's config and headers say about its model."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

from shardax.errors import ConfigError
from shardax.io.views.checkpoint import Checkpoint
from shardax.models.architecture import Architecture
from shardax.models.families.catalog import read_config
from shardax.models.families.classifiers import SCORE_KEY, with_labels
from shardax.models.families.family import Family
from shardax.models.families.form import Form, discover_form
from shardax.models.layers.routed import Routed
from shardax.models.published_entries import under_usual_names
from shardax.planning.key_globs import matched_by
from shardax.quant.formats import Format


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """A model as it is stored.

    Attributes:
        family: Its config reader and rules.
        architecture: What it computes: each layer's mixer and feed-forward.
        form: How its tensors are named, and how its experts are stored.
        formats: The format of each packed weight, by key. The others are dense.
    """

    family: Family
    architecture: Architecture
    form: Form
    formats: Mapping[str, Format]

    def __repr__(self) -> str:
        model = self.architecture
        form = self.form
        if model.labels:
            head = f"head of {len(model.labels)} labels"
        elif model.tied:
            head = "tied head"
        else:
            head = "separate head"
        lines = [
            f"Description: {len(model.layers)} layers of width {model.hidden} under {form.prefix!r}, "
            f"{model.vocab} tokens, {head}"
        ]
        for layer, count in Counter(model.layers).items():
            feed_forward = layer.feed_forward
            routed = isinstance(feed_forward, Routed)
            stored = f", experts {form.experts}" if routed else ""
            lines.append(f"  {count} × {type(layer.mixer).__name__}, then {feed_forward}{stored}")
        for format, count in Counter(self.formats.values()).items():
            lines.append(f"  {count} weights in {format}")
        return "\n".join(lines)


def describe(checkpoint: Checkpoint) -> Description:
    """Returns a description of the model in `checkpoint`, which comes from `sx.open`. No weight is read."""
    return describe_renamed(under_usual_names(checkpoint), ())


def describe_renamed(checkpoint: Checkpoint, ignore: Sequence[str]) -> Description:
    """Describes a checkpoint that has been through `under_usual_names`, without the keys to `ignore`."""
    if checkpoint.config is None:
        raise ConfigError(
            f"{checkpoint.name} has no config.json, so its model is unknown. Put one beside the weights, "
            "pass it as sx.open(source, config=...), or load the weights into your own model with sx.plan."
        )
    family, architecture = read_config(checkpoint.config)
    ignored = set(matched_by(checkpoint, ignore))
    kept = {key: view for key, view in checkpoint.items() if key not in ignored}
    if SCORE_KEY in kept:
        architecture = with_labels(architecture, checkpoint.config)
    form = discover_form(kept, architecture.tied, architecture.hidden)
    if form.mlx:  # its norms hold their whole gain
        architecture = dataclasses.replace(architecture, norm_offset=0.0)
    formats = {key: view.format for key, view in checkpoint.items() if view.format is not None}
    return Description(family, architecture, form, formats)
