"""Packs a model's config, tokenizer and template files, so that a worker can send them to a gateway.

The packed form, a bundle, is a dict from file names to contents. Only names from a fixed list of data files
are accepted. So a bundle cannot choose a path, and holds no code apart from a chat template, which runs in
Jinja's sandbox.
"""

import hashlib
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from daybreak_core.architectures.description import Model
from daybreak_core.chat.parsers.formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import make_private_folder, private_opener
from daybreak_core.hub.file_names import SETTINGS_FILES
from daybreak_core.settings import Settings
from daybreak_core.text import read_text

# The worker's values of these options are sent in the bundle, as if they were files.
PARSERS: dict[str, Collection[str]] = {
    "tool_call_parser": TOOL_CALL_FORMATS,
    "reasoning_parser": REASONING_FORMATS,
}
OPTIONS = ("chat_template", *PARSERS)
MAX_BYTES = 256 * 2**20

Bundle = dict[str, bytes]


def read_bundle(settings: Settings, model: Model) -> Bundle:
    """Collect the files that a gateway needs in order to serve this model without its weights.

    The result maps names to contents: the config, tokenizer and template files, plus the worker's
    --chat-template, --tool-call-parser and --reasoning-parser where set. The config.json in it has
    --hf-overrides applied.
    """
    try:
        bundle = {
            name: (model.folder / name).read_bytes()
            for name in SETTINGS_FILES
            if (model.folder / name).is_file()
        }
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename}: {error.strerror}. Let this user read it.") from error
    bundle["config.json"] = json.dumps(model.config, sort_keys=True).encode()  # This includes --hf-overrides.
    if settings.chat_template:
        bundle["chat_template"] = read_text(settings.chat_template, "--chat-template").encode()
    return bundle | {name: value.encode() for name in PARSERS if (value := getattr(settings, name))}


def without_options(bundle: Bundle) -> Bundle:
    """Return the model files that `read_bundle` collected, without the entries for the worker's flags.

    Those flags are --chat-template, --tool-call-parser and --reasoning-parser.
    """
    return {name: data for name, data in bundle.items() if name not in OPTIONS}


def bundle_digest(bundle: Bundle) -> str:
    parts = (name.encode() + hashlib.sha256(data).digest() for name, data in sorted(bundle.items()))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def unpack_bundle(bundle: Bundle, folder: Path, settings: Settings) -> Settings:
    """Write the config, tokenizer and template files that a worker sent into the empty `folder`.

    Return a copy of `settings` that loads the model from `folder`, with --revision, --hf-overrides and
    --quantization cleared. A chat template or parser in the bundle replaces the one in `settings`. An unknown
    file or parser name raises SetupError, and files written before that stay in `folder`.
    """
    for name, data in bundle.items():
        if name not in SETTINGS_FILES + OPTIONS:
            raise SetupError(f"The file {name!r} is unknown here. Run one release of Daybreak everywhere.")
        make_private_folder((folder / name).parent)
        with open(folder / name, "wb", opener=private_opener) as file:
            file.write(data)
    settings = replace(settings, model=str(folder), revision=None, hf_overrides={}, quantization=None)
    if "chat_template" in bundle:
        settings = replace(settings, chat_template=folder / "chat_template")
    for name in PARSERS.keys() & bundle.keys():
        if (parser := bundle[name].decode(errors="replace")) not in PARSERS[name]:
            raise SetupError(
                f"The parser {parser!r} is unknown here. Run one release of Daybreak everywhere."
            )
        settings = replace(settings, **{name: parser})  # type: ignore[arg-type]
    return settings
