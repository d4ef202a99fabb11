"""The names under which OpenAI, vLLM and llama.cpp ask for structured output."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from daybreak_core.chat.messages import Json
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from gateway.api.http.body import MAX_KEYS, Body, Unbuilt, unsupported
from gateway.requests.limits import over_limit, size_limit
from gateway.requests.request import OutputFormat


def _check_schema(value: object) -> object:
    if not isinstance(value, dict | bool | str):
        raise ValueError("Input should be a JSON schema: an object, or its text")
    if not isinstance(value, bool) and len(value) > (limit := size_limit("schema", type(value))):
        raise ValueError(over_limit(type(value), limit))
    return value


# A JSON schema, or its text. A pydantic union would report one error for each of the three types.
Schema = Annotated[Any, BeforeValidator(_check_schema, json_schema_input_type=Json | bool | str)]


class NamedSchema(Body):
    value: Schema = Field(alias="schema")


class ResponseFormat(Body):
    """The type `json_schema` needs `json_schema`, or `schema` beside it."""

    unbuilt: ClassVar[Unbuilt] = dict.fromkeys(("regex", "grammar", "choice", "structural_tag"), ("", []))
    remedies: ClassVar[dict[str, str]] = dict.fromkeys(
        ("regex", "grammar", "choice"),
        "Give it in `structured_outputs` of a chat completion or a completion.",
    )
    other_names: ClassVar[dict[str, str]] = dict.fromkeys(("value", "json", "response_schema"), "schema")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    value: Schema = Field(default=None, alias="schema")

    def to_format(self, param: str) -> OutputFormat | None:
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
    """An object with a `format`, which refuses a schema that is given beside that field."""

    unbuilt: ClassVar[Unbuilt] = dict.fromkeys(("schema", "json_schema", "response_format"), ({},))
    remedies: ClassVar[dict[str, str]] = dict.fromkeys(unbuilt, "Give it in `format`.")


class StructuredOutputs(Body):
    unbuilt: ClassVar[Unbuilt] = {
        **dict.fromkeys(("structural_tag", "whitespace_pattern"), ()),
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    }

    json_schema: Schema = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


# The last of them only choose vLLM's backend.
_STRUCTURED_KEYS = frozenset((
    *(field.alias or name for name, field in StructuredOutputs.model_fields.items()),
    *StructuredOutputs.unbuilt, "backend", "_backend", "_backend_was_auto", "disable_fallback",
))  # fmt: skip


def _refuse_unknown_constraints(values: object) -> object:
    """Refuse an unknown key of `structured_outputs`, since to ignore it would leave the reply free."""
    if isinstance(values, dict) and len(values) <= MAX_KEYS:
        for name, value in values.items():
            if name not in _STRUCTURED_KEYS and value is not None and value is not False:
                raise unsupported(
                    f"structured_outputs.{well_formed(name[:40])}",
                    "Give `json`, `json_object`, `regex`, `choice` or `grammar`.",
                )
    return values


class FormatFields(Body):
    """At most one of them may ask for a format."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Annotated[StructuredOutputs, BeforeValidator(_refuse_unknown_constraints)] = (
        StructuredOutputs()
    )
    guided_json: Schema = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema = None
    grammar: str = ""

    def _output_format(self) -> OutputFormat | None:
        own = self.structured_outputs
        candidates = (
            OutputFormat("json_schema", own.json_schema, "structured_outputs.json"),
            OutputFormat("regex", own.regex, "structured_outputs.regex"),
            OutputFormat("choice", own.choice, "structured_outputs.choice"),
            OutputFormat("grammar", own.grammar, "structured_outputs.grammar"),
            OutputFormat("json_schema", self.guided_json, "guided_json"),
            OutputFormat("regex", self.guided_regex, "guided_regex"),
            OutputFormat("choice", self.guided_choice, "guided_choice"),
            OutputFormat("grammar", self.guided_grammar, "guided_grammar"),
            OutputFormat("json_schema", self.json_schema, "json_schema"),
            OutputFormat("grammar", self.grammar or None, "grammar"),
        )
        asked = [candidate for candidate in candidates if candidate.value is not None]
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
