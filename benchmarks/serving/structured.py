"""Measures the validity and the speed cost of structured output under JSON schemas.

    python -m benchmarks.serving.structured [--model MODEL] [--replies 200] [--together 8]

Replies of up to 128 tokens are sampled at temperature 1, --together at a time, under eight schemas. Those
that finish are checked with `jsonschema`. After each group, unconstrained replies with the same prompts and
lengths are timed. Both times include prefill, and the first includes compiling the grammars.

The run also times a mesh's first request with a grammar, and checks that a structured reply is unchanged when
its decode worker is killed half-way.
"""

import argparse
import json
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema

import daybreak
from daybreak.replies import join_deltas
from testkit.mesh.processes import GRANITE, Mesh
from testkit.schemas import SCHEMAS

QUESTIONS = {
    "person": "Invent a person.",
    "order": "Invent an order of clothes.",
    "tree": "Outline a short book.",
    "owner": "Invent a pet's owner.",
    "event": "Invent a concert.",
    "scores": "Invent four players' scores.",
    "colours": "Name some colours.",
    "object": "Describe a city briefly.",
}
MAX_TOKENS = 128


def question(name: str) -> list[daybreak.Message]:
    """Return a schema's chat. It is shorter than a block, so that no run gains from the prefix cache."""
    return [{"role": "system", "content": "Answer in JSON."}, {"role": "user", "content": QUESTIONS[name]}]


def is_valid(text: str, name: str) -> bool:
    validator = jsonschema.Draft202012Validator(SCHEMAS[name], format_checker=jsonschema.FormatChecker())
    try:
        return validator.is_valid(json.loads(text))
    except ValueError:
        return False


def compare(client: daybreak.Client, replies: int, together: int) -> None:
    """Time each group of structured replies, then free ones with the same prompts and lengths."""
    seconds, outcomes, tokens = Counter[str](), Counter[str](), 0

    def run(kind: str, group: list[tuple[str, dict[str, Any]]]) -> list[daybreak.Reply]:
        start = time.perf_counter()
        done = list(threads.map(lambda job: client.chat(question(job[0]), temperature=1, **job[1]), group))
        seconds[kind] += time.perf_counter() - start
        return done

    with ThreadPoolExecutor(together) as threads:
        for first in range(0, replies, together):
            seeds = range(first, min(first + together, replies))
            names = [list(SCHEMAS)[seed % len(SCHEMAS)] for seed in seeds]
            formats = [{"output_format": {"json_schema": SCHEMAS[name]}} for name in names]
            options = [
                each | {"seed": s, "max_tokens": MAX_TOKENS} for each, s in zip(formats, seeds, strict=True)
            ]
            structured = run("structured", list(zip(names, options, strict=True)))
            options = [
                {"seed": r.seed, "max_tokens": len(r.token_ids), "ignore_eos": True} for r in structured
            ]
            run("free", list(zip(names, options, strict=True)))
            for name, reply in zip(names, structured, strict=True):
                tokens += len(reply.token_ids)
                is_cut = reply.finish_reason == "length"
                outcomes["cut" if is_cut else "valid" if is_valid(reply.text, name) else "INVALID"] += 1
    structured_rate, free_rate = tokens / seconds["structured"], tokens / seconds["free"]
    print(
        f"{together} at a time: {dict(outcomes)}; {tokens} tokens at {structured_rate:.1f}/s structured and "
        f"{free_rate:.1f}/s free, a cost of {1 - structured_rate / free_rate:.1%}",
        flush=True,
    )


def survives_its_worker(mesh: Mesh, client: daybreak.Client) -> bool:
    """Kill the decode worker during a structured reply, and return whether the tokens are unchanged."""
    schema = {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": 20, "maxItems": 20}
    options: Any = {"output_format": {"json_schema": schema}, "temperature": 1, "seed": 0}
    expected, deltas = client.chat(question("colours"), **options), []
    (decode,), is_killed = mesh.services("decode"), False
    for delta in client.chat_stream(question("colours"), **options):
        deltas.append(delta)
        if not is_killed and delta.offset >= len(expected.token_ids) // 2:
            os.kill(decode["pid"], signal.SIGKILL)
            is_killed = True
    assert "was killed" in mesh.output
    return join_deltas(deltas).token_ids == expected.token_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--together", type=int, default=8)
    args = parser.parse_args()
    with Mesh(args.model, echo=False) as mesh, daybreak.Client(mesh.grpc_address) as client:
        start = time.perf_counter()
        client.chat(question("colours"), max_tokens=4, output_format={"regex": "[a-z ]+"})
        print(
            f"The first structured request, which loads the vocabulary: {time.perf_counter() - start:.1f} s"
        )
        client.chat(question("colours"), n=args.together, max_tokens=8)
        compare(client, args.replies, args.together)
        print(f"Unchanged when its decode worker is killed half-way: {survives_its_worker(mesh, client)}")


if __name__ == "__main__":
    main()
