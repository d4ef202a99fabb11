"""Parses the fields with which clients of OpenAI, vLLM and llama.cpp ask for structured output."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from daybreak_core.chat.messages import Json
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from gateway.api.http.body import MAX_KEYS, Body, UnsupportedOptions, unsupported_error
from gateway.requests.limits import over_limit, size_limit
from gateway.requests.request import OutputFormat, OutputKind


def _check_schema(value: object) -> object:
    if not isinstance(value, dict | bool | str):
        raise ValueError("Input should be a JSON schema: an object, or its text")
    if not isinstance(value, bool) and len(value) > (limit := size_limit("schema", type(value))):
        raise ValueError(over_limit(type(value), limit))
    return value


# A JSON schema, as a value or as text. A pydantic union would report one error for each of the three types.
Schema = Annotated[Any, BeforeValidator(_check_schema, json_schema_input_type=Json | bool | str)]


class NamedSchema(Body):
    """Wraps a JSON schema, as `response_format.json_schema` does. Its `name` and `strict` are ignored."""

    value: Schema = Field(alias="schema")


class ResponseFormat(Body):
    """Asks for plain text, any JSON object, or JSON that matches a schema.

    The type `json_schema` needs a schema, in either `json_schema.schema` or `schema`. A schema that is given
    with the type `json_object` is enforced too.
    """

    unsupported: ClassVar[UnsupportedOptions] = dict.fromkeys(
        ("regex", "grammar", "choice", "structural_tag"), ("", [])
    )
    remedies: ClassVar[dict[str, str]] = dict.fromkeys(
        ("regex", "grammar", "choice"),
        "Give it in `structured_outputs` of a chat completion or a completion.",
    )
    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("value", "json", "response_schema"), "schema")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    value: Schema = Field(default=None, alias="schema")

    def to_format(self, param: str) -> OutputFormat | None:
        """Return the requested structured output format, or None for plain text.

        `param` is this object's path in the request, such as "response_format", for error messages. Raises
        RequestError for two different schemas, for the type `text` with a schema, and for the type
        `json_schema` without one.
        """
        schema = self.json_schema.value if self.json_schema else self.value
        if self.value not in (None, schema):
            raise RequestError(f"`{param}` has both `json_schema` and `schema`. Give one.", param=param)
        if self.type == "text":
            if schema:
                raise RequestError(
                    f"`{param}` has a schema, but the type text. Give the type json_schema.", param=param
                )
            return None
        if schema is None and self.type == "json_schema":
            raise RequestError(f"`{param}` has the type json_schema, but no `schema`. Give one.", param=param)
        return OutputFormat("json_object" if schema is None else "json_schema", schema, param)


class FormatHolder(Body):
    """Serves as the base class of request objects that ask for structured output in a `format` field.

    Rejects a schema that the client put beside `format` instead of inside it.
    """

    unsupported: ClassVar[UnsupportedOptions] = dict.fromkeys(
        ("schema", "json_schema", "response_format"), ({},)
    )
    remedies: ClassVar[dict[str, str]] = dict.fromkeys(unsupported, "Give it in `format`.")


class StructuredOutputs(Body):
    """Constrains the output to a schema, any JSON object, a regex, a list of texts or a grammar."""

    unsupported: ClassVar[UnsupportedOptions] = {
        **dict.fromkeys(("structural_tag", "whitespace_pattern"), ()),
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    }

    json_schema: Schema = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


# The keys that `structured_outputs` may have. The last four only choose vLLM's backend, and are ignored.
_STRUCTURED_KEYS = frozenset((
    *(field.alias or name for name, field in StructuredOutputs.model_fields.items()),
    *StructuredOutputs.unsupported, "backend", "_backend", "_backend_was_auto", "disable_fallback",
))  # fmt: skip


def _reject_unknown_constraints(values: object) -> object:
    """Return the raw `structured_outputs` object, or raise RequestError if it has an unknown key.

    Ignoring such a key would drop a constraint. One whose value is null or false is accepted.
    """
    if isinstance(values, dict) and len(values) <= MAX_KEYS:
        for name, value in values.items():
            if name not in _STRUCTURED_KEYS and value is not None and value is not False:
                raise unsupported_error(
                    f"structured_outputs.{well_formed(name[:40])}",
                    "Give `json`, `json_object`, `regex`, `choice` or `grammar`.",
                )
    return values


class FormatFields(Body):
    """Holds the structured output fields of a completion or a chat completion. At most one may be used."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Annotated[StructuredOutputs, BeforeValidator(_reject_unknown_constraints)] = (
        StructuredOutputs()
    )
    guided_json: Schema = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema = None
    grammar: str = ""

    def _output_format(self) -> OutputFormat | None:
        """Return the structured output format that the request asks for, or None if it asks for none.

        Raises RequestError if more than one field sets a format.
        """
        own = self.structured_outputs
        candidates: tuple[tuple[OutputKind, object, str], ...] = (
            ("json_schema", own.json_schema, "structured_outputs.json"),
            ("regex", own.regex, "structured_outputs.regex"),
            ("choice", own.choice, "structured_outputs.choice"),
            ("grammar", own.grammar, "structured_outputs.grammar"),
            ("json_schema", self.guided_json, "guided_json"),
            ("regex", self.guided_regex, "guided_regex"),
            ("choice", self.guided_choice, "guided_choice"),
            ("grammar", self.guided_grammar, "guided_grammar"),
            ("json_schema", self.json_schema, "json_schema"),
            ("grammar", self.grammar or None, "grammar"),
        )
        asked = [OutputFormat(kind, value, param) for kind, value, param in candidates if value is not None]
        if own.json_object:
            asked.append(OutputFormat("json_object", None, "structured_outputs.json_object"))
        if openai := self.response_format.to_format("response_format"):
            asked.append(openai)
        if len(asked) > 1:
            first, second = asked[0].param, asked[1].param
            raise RequestError(
                f"`{first}` and `{second}` both set the reply's format. Give one.", param=first
            )
        return asked[0] if asked else None
