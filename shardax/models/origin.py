"""What a model remembers of where it came from, so that it can be written back the same way."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Self

from shardax.aliases import Parsed
from shardax.errors import ConfigError
from shardax.io.files.json_text import parse_json
from shardax.io.formats import side_files
from shardax.io.transfer.loader import fingerprint
from shardax.io.views.checkpoint import Checkpoint
from shardax.models.architecture import Architecture
from shardax.models.families.family import Family
from shardax.models.families.form import Form
from shardax.models.settings import Settings, read_end_tokens


@dataclasses.dataclass(frozen=True, repr=False)
class Origin:
    """A static part of the model. Two that would be saved alike are equal, wherever their files were.

    Attributes:
        family: Its config reader and rules.
        form: How its tensors are named.
        digest: A hash of the config, the headers and the side files.
        config: The object in config.json.
        checkpoint: The source, for its headers. None for a model made from a config.
        files: The tokenizer and the other side files, which may be gone by the time of saving.
        end_tokens: The `eos_token_id`s.
        ignore: The globs of the source's keys that the user left out.
        carried: Identifies the source's tensors beside the text model, such as a vision tower.
    """

    family: Family
    form: Form
    digest: str
    config: Mapping[str, Parsed] = dataclasses.field(compare=False)
    checkpoint: Checkpoint | None = dataclasses.field(compare=False)
    files: Mapping[str, bytes] = dataclasses.field(compare=False)
    end_tokens: tuple[int, ...] = dataclasses.field(compare=False)
    ignore: tuple[str, ...] = ()
    carried: str = ""

    @classmethod
    def of(
        cls, family: Family, form: Form, config: Mapping[str, Parsed], checkpoint: Checkpoint | None
    ) -> Self:
        """Returns the origin of a model with this `config`, from `checkpoint` if it has one."""
        try:
            text = json.dumps(dict(config))
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(
                f"A config must hold only what JSON can, such as dtypes by name: {error}."
            ) from error
        config = json.loads(text)
        files = {} if checkpoint is None else side_files.of(checkpoint)
        generation = parse_json(files.get(side_files.GENERATION_CONFIG, b"{}"), side_files.GENERATION_CONFIG)
        ends = read_end_tokens(generation, config, config.get("text_config") or {})
        return cls(family, form, _digest(config, files, checkpoint), config, checkpoint, files, ends)

    def with_source(self, config: Mapping[str, Parsed], checkpoint: Checkpoint | None) -> Self:
        """Returns the origin of a model that has changed so that it needs another config and other headers."""
        digest = _digest(config, self.files, checkpoint)
        return dataclasses.replace(self, digest=digest, config=config, checkpoint=checkpoint)

    def configured_architecture(self) -> Architecture:
        """Returns what the text model's settings describe, before the stored tensors or a user changed anything."""
        return self.family.read(Settings(self.config.get("text_config") or self.config))

    def __repr__(self) -> str:
        return f"Origin({'a config' if self.checkpoint is None else repr(self.checkpoint.name)})"

    def __deepcopy__(self, memo: object) -> Self:
        return self


def identity_of(checkpoint: Checkpoint, keys: Collection[str]) -> str:
    """Returns text that is equal for these `keys` in copies of the same files, and for no others.

    `jit` hands back the static parts of the first equal model that it saw, so those must not differ in values.
    """
    views = [checkpoint[key] for key in keys]
    if not views:
        return ""
    in_memory = [id(tensor) for view in views for tensor in view.tensors if tensor.source is None]
    return f"{fingerprint(views)}{hash(tuple(in_memory))}"


def _digest(config: Mapping[str, Parsed], files: Mapping[str, bytes], checkpoint: Checkpoint | None) -> str:
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for name, content in files.items():
        digest.update(name.encode() + hashlib.sha256(content).digest())
    for key, view in sorted((checkpoint or {}).items()):
        digest.update(f"{key}{view.shape}{view.dtype.char}{view.format}".encode())
    return digest.hexdigest()
