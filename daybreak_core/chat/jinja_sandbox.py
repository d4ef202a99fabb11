"""Compiles chat templates in a Jinja sandbox that has the extensions that transformers provides."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from daybreak_core.errors import SetupError

# Inserted into a special-token string in a client's text, so that the string is not recognized as that token
# after rendering. It is a lone surrogate, which no well-formed text contains.
BREAK = "\ud800"


def compile_template(source: str, variables: Mapping[str, str]) -> jinja2.Template:
    """Compile a chat template in the sandbox. `variables` holds template globals, such as `bos_token`."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    try:
        return environment.from_string(source, globals=dict(variables))
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(
            f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
            "Give a sound one with --chat-template."
        ) from error


def strftime_at(timestamp: int) -> Callable[[str], str]:
    """Return the `strftime_now` function for a chat template, with the clock fixed at Unix time `timestamp`.

    The time is formatted in UTC, so that every host renders the same prompt for a request. Names of days and
    months are English, because Python leaves LC_TIME at "C" whatever the host's locale.
    """

    def strftime_now(format: str) -> str:
        # The C library would compute `%s` as if the time were local, so it is substituted here.
        pattern = re.sub("%[%s]", lambda found: str(timestamp) if found[0] == "%s" else "%%", format)
        return datetime.fromtimestamp(timestamp, UTC).strftime(pattern)

    return strftime_now


class _GenerationBlock(jinja2.ext.Extension):
    """Makes Jinja accept transformers' `{% generation %}` tag, and render the tag's body unchanged.

    The tag only marks assistant tokens for training.
    """

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    if ensure_ascii:  # json.dumps would also escape BREAK, and the escape sequence would reach the model.
        return re.sub(f"[^\0-~{BREAK}]+", lambda match: json.dumps(match[0])[1:-1], text)
    return text
