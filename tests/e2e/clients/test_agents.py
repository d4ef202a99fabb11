"""Runs popular clients, agent frameworks and evaluation tools, unmodified, against Granite MoE."""

import json
from pathlib import Path

import anthropic
import openai
import pytest
from pydantic import BaseModel

from testkit.mesh.processes import GRANITE
from tests.e2e.third_party import programs_of, run, run_example, write_tasks

pytestmark = pytest.mark.long

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
HOME = [{"role": "user", "content": "I live in Paris, France. Give my city and country in JSON."}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The current weather in a city."}
RESULT = "17 degrees and cloudy"


class Place(BaseModel):
    city: str
    country: str


@pytest.fixture(scope="module")
def mesh(start_mesh):
    with start_mesh(GRANITE) as mesh:
        yield mesh
        assert "Traceback" not in mesh.output


@pytest.fixture
def client(mesh):
    with openai.OpenAI(base_url=f"{mesh.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_openai_chat_completions(client):
    options = {"model": GRANITE, "temperature": 0, "max_completion_tokens": 96}
    tools = [{"type": "function", "function": {**WEATHER, "parameters": SCHEMA}}]

    def turn(*messages):
        with client.chat.completions.stream(messages=messages, tools=tools, **options) as stream:
            return stream.get_final_completion().choices[0]

    first = turn(QUESTION)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    last = turn(QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT})
    assert (last.finish_reason, "17" in last.message.content) == ("stop", True)
    typed = client.chat.completions.parse(messages=HOME, response_format=Place, **options)
    assert typed.choices[0].message.parsed == Place(city="Paris", country="France")


def test_openai_responses(client):
    options = {"model": GRANITE, "temperature": 0, "max_output_tokens": 96}
    tools = [{"type": "function", **WEATHER, "parameters": SCHEMA}]

    def turn(*items):
        with client.responses.stream(input=list(items), tools=tools, **options) as stream:
            return stream.get_final_response()

    (call,) = turn(QUESTION).output
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in turn(QUESTION, call, result).output_text
    typed = client.responses.parse(input=HOME, text_format=Place, **options)
    assert typed.output_parsed == Place(city="Paris", country="France")


def test_anthropic_messages(mesh):
    options = {"model": GRANITE, "max_tokens": 96, "extra_body": {"temperature": 0}}
    tools = [{**WEATHER, "input_schema": SCHEMA}]
    with anthropic.Anthropic(base_url=mesh.url, api_key="unused", max_retries=0) as client:

        def turn(*messages):
            with client.messages.stream(messages=messages, tools=tools, **options) as stream:
                return stream.get_final_message()

        first = turn(QUESTION)
        (call,) = first.content
        assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        last = turn(
            QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
        )
        assert (last.stop_reason, "17" in last.content[0].text) == ("end_turn", True)
        typed = client.messages.parse(messages=HOME, output_format=Place, **options)
        assert typed.parsed_output == Place(city="Paris", country="France")


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_pydantic_ai(mesh, api):
    script = Path(__file__).with_name("pydantic_agent.py")
    report = json.loads(run(programs_of("agents") / "python", "-P", script, api, mesh.url, "unused", GRANITE))
    assert report["asked"] == ["Paris"]
    assert len(report["pieces"]) > 1 and "17" in "".join(report["pieces"])
    assert report["typed"] == {"city": "Paris", "country": "France"}


def test_the_examples(mesh):
    answer, typed = run_example("chat.py", mesh.grpc_address).splitlines()
    assert "Paris" in answer and typed == "{'name': 'Paris', 'is_capital': True}"
    call, answer = run_example("tool_loop.py", mesh.grpc_address).splitlines()
    assert call.startswith("get_weather(") and "17" in answer


def test_guidellm(mesh, tmp_path):
    run(
        programs_of("evals") / "guidellm", "run",
        "--backend", f"kind=openai_http,target={mesh.url}",
        "--profile", "kind=concurrent,streams=4",
        "--constraint", "kind=max_requests,count=8",
        "--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        cwd=tmp_path,
    )  # fmt: skip
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"]) == (8, [])
    assert {request["output_tokens"] for request in requests["successful"]} == {8}


def test_lm_eval(mesh, tmp_path):
    run(
        programs_of("evals") / "lm_eval", "run", "--model", "local-completions",
        "--model_args", f"model={GRANITE},base_url={mesh.url}/v1/completions",
        "--include_path", tmp_path, "--tasks", write_tasks(tmp_path),
        "--batch_size", 4, "--output_path", tmp_path,
        cwd=tmp_path, env={"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")},
    )  # fmt: skip
    (report,) = tmp_path.rglob("results*.json")
    results = json.loads(report.read_text())["results"]
    assert (results["choose"]["acc,none"], results["write"]["exact_match,none"]) == (1, 1)
