"""The names under which OpenAI, vLLM and llama.cpp ask for structured output."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from families.chat import Json
from gateway.limits import over_limit, size_limit
from gateway.request import OutputFormat
from gateway.rest.body import Body, Unbuilt
from mesh.errors import RequestError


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

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    value: Schema = Field(default=None, alias="schema")

    def to_format(self, param: str) -> OutputFormat | None:
        schema = self.json_schema.value if self.json_schema else self.value
        if self.type == "text":
            return None
        if schema is None and self.type == "json_schema":
            raise RequestError(f"`{param}` has the type json_schema, but no `schema`. Give one.", param=param)
        return OutputFormat("json_object" if schema is None else "json_schema", schema, param)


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


class FormatFields(Body):
    """At most one of them may ask for a format."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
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
