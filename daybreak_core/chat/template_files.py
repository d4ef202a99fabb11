"""Finds a model's chat templates among its files, in the order that transformers prefers them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from daybreak_core.architectures.description import Model
from daybreak_core.architectures.generation import read_optional
from daybreak_core.errors import SetupError
from daybreak_core.hub.file_names import TEMPLATES_FOLDER
from daybreak_core.text import read_text

_NAMES = ("default", "tool_use")


class Templates(NamedTuple):
    """Holds the Jinja source of a model's `default` chat template and of its `tool_use` template."""

    default: str | None
    tool_use: str | None = None


def find_templates(model: Model, override: Path | None = None) -> Templates:
    """Read the model's chat templates.

    If `override`, the file of --chat-template, is given, only that file is read. A template that is not found
    is None. Raises a SetupError if the model has templates, but none named `default` or `tool_use`.
    """
    if override:
        return Templates(read_text(override, "the chat template"))
    found: dict[str, str] = {}
    others: set[str] = set()
    for templates in _template_sources(model):
        found = {name: templates[name] for name in _NAMES if name in templates} | found
        others.update(templates)
        if "default" in found:
            break
    if others and not found:
        raise SetupError(
            f"The model's chat templates are named {', '.join(sorted(others))}, and none is `default`. "
            "Give the one to use with --chat-template."
        )
    return Templates(found.get("default"), found.get("tool_use"))


def _template_sources(model: Model) -> Iterator[dict[str, str]]:
    """Yield a dict of template name to Jinja source for each place where a model can store chat templates.

    The places come in transformers' order of precedence. A text-only model's processor files, which
    transformers does not read, come last.
    """
    processor_files = ("processor_config.json", "chat_template.json")
    # transformers renders a vision model's chats with its processor, and only that reads these two files.
    has_processor = model.architecture.image_token_id is not None
    if has_processor:
        yield from (_in_json(model, name) for name in processor_files)
    paths = [("default", model.folder / "chat_template.jinja")]
    paths += [(name, model.folder / TEMPLATES_FOLDER / f"{name}.jinja") for name in _NAMES]
    yield {name: read_text(path, "the chat template") for name, path in paths if path.exists()}
    yield _in_json(model, "tokenizer_config.json")
    if not has_processor:
        yield from (_in_json(model, name) for name in processor_files)


def _in_json(model: Model, file_name: str) -> dict[str, str]:
    value = read_optional(model, file_name).get("chat_template") or {}
    if isinstance(value, str):
        value = {"default": value}
    elif isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    if not isinstance(value, dict) or not all(isinstance(source, str) for source in value.values()):
        raise SetupError(
            f"`chat_template` in {model.folder / file_name} is neither a template nor a list of objects "
            "with `name` and `template`. Correct it, or give --chat-template."
        )
    return value
