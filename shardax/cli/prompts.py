"""Turning what a user typed into tokens, with a checkpoint's tokenizer and chat template."""

from collections.abc import Mapping

from shardax.aliases import Parsed
from shardax.errors import CheckpointError
from shardax.io.files.json_text import parse_json
from shardax.io.formats import side_files
from shardax.io.views.checkpoint import Checkpoint
from shardax.models.tokenizer import tokenizer_of

_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")


class Prompts:
    """A checkpoint's tokenizer, with its chat template and special tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        self._files = side_files.of(checkpoint)
        self.tokenizer = tokenizer_of(self._files, self._name)

    @property
    def has_template(self) -> bool:
        return bool(self._template())

    def chat(self, prompt: str, system: str | None) -> tuple[list[int], list[int]]:
        """Returns the tokens that ask the assistant to answer `prompt`, and the tokenizer's end token if it has one."""
        from shardax.cli.chat_template import rendered  # Jinja is slow to import

        template = self._template()
        if not isinstance(template, str) or not template:
            raise CheckpointError(
                f"{self._name} has no chat template in chat_template.jinja or tokenizer_config.json. "
                "It may be a base model: leave out --chat."
            )
        messages = []
        if system is not None:
            messages.append({"role": "system", "content": system})
        messages.append({"role": "user", "content": prompt})
        special = self._special_tokens()
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        text = rendered(template, special | variables, f"The chat template of {self._name}")
        end = self._ids(special.get("eos_token") or "")
        return self._ids(text), end if len(end) == 1 else []

    def _special_tokens(self) -> dict[str, Parsed]:
        """Returns the text of `bos_token`, `eos_token` and the like, which a template may use."""
        special = {}
        for file in _SETTINGS:
            for name, value in self._json(file).items():
                if name.endswith("_token") and isinstance(value, str | Mapping):
                    special[name] = value.get("content") if isinstance(value, Mapping) else value
        return special

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)  # a template writes its own

    def _template(self) -> Parsed:
        data = self._files.get("chat_template.jinja")
        if data is not None:
            try:
                return data.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise CheckpointError(f"chat_template.jinja of {self._name} is not UTF-8: {error}.") from None
        found = self._json("tokenizer_config.json").get("chat_template")
        found = found or self._json("chat_template.json").get("chat_template")
        if not isinstance(found, list):
            return found
        for entry in found:  # several, by name
            if isinstance(entry, Mapping) and entry.get("name") == "default":
                return entry.get("template")
        return None

    def _json(self, name: str) -> Mapping[str, Parsed]:
        return parse_json(self._files.get(name, b"{}"), f"{name} of {self._name}")
