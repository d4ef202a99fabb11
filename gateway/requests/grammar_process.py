"""The process behind `gateway.requests.grammars`. It reads a vocabulary, then answers each line of JSON
with one.
"""

import json
import re
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from daybreak_core.chat.parsers.schema_dialects import UnenforceableError, normalize
from daybreak_core.tokenizer.grammar_vocabulary import GrammarVocabulary, Tokens

# Between two pieces of JSON: one space, or one line break with its indentation.
WHITESPACE = r"[ \t]|\r?\n[ \t]{0,32}"
SEARCH_SECONDS = 1.0
# The gateway ends a slow trial sooner. This is for when the gateway has died.
ORPHAN_SECONDS = 30
MEMORY_BYTES = 2**31
# Less than a worker's threads have, so that a grammar that would overflow theirs fails here.
STACK_BYTES = 2**20


class Trial:
    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary

    def answer(self, lark: str, parts: list[tuple[str, Any]]) -> dict[str, object]:
        sides = []
        for number, (kind, value) in enumerate(parts):
            try:
                sides.append({"name": f"part{number}", **_side(kind, value)})
            except UnenforceableError as error:
                return {"error": str(error), "part": number}
            except Exception as error:  # The converter from GBNF raises nothing narrower.
                return {"error": f"it is neither Lark nor GBNF ({_brief(str(error))})", "part": number}
            # By itself, since the whole would hide a part that can never begin.
            if fault := self._fault(sides[-1:]):
                return {"error": _brief(fault) + self._whereabouts(sides[-1], fault), "part": number}
        whole = [{"lark_grammar": lark}, *sides]
        fault = self._fault(whole)
        return {"error": _brief(fault)} if fault else {"grammar": _text(whole)}

    def _fault(self, grammars: list[dict[str, Any]]) -> str:
        return self._vocabulary.matcher(_text(grammars)).get_error()

    def _whereabouts(self, side: dict[str, Any], fault: str) -> str:
        """The library seldom says where a fault is, so cut from the schema all that the fault survives."""
        if not isinstance(schema := side.get("json_schema"), dict):
            return ""
        deadline = time.monotonic() + SEARCH_SECONDS
        _prune(schema, lambda: self._fault([side]) == fault, deadline)
        schema.pop("x-guidance", None)
        text = json.dumps(schema, ensure_ascii=False)
        return f", in {text}" if schema and len(text) <= 400 else ""


def _prune(node: object, still_fails: Callable[[], bool], deadline: float) -> None:
    if isinstance(node, dict):
        for key in list(node):
            if time.monotonic() > deadline:
                return
            value = node.pop(key)
            if not still_fails():
                node[key] = value
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _prune(child, still_fails, deadline)


def _side(kind: str, value: Any) -> dict[str, Any]:
    if kind == "json_schema":
        if isinstance(value, dict):
            normalize(value)
        options = {"x-guidance": {"whitespace_pattern": WHITESPACE}}
        return {"json_schema": value | options if isinstance(value, dict) else value}
    if kind == "regex":
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(value, 'd')}/"}
    if kind == "choice":  # As one lexeme, since a rule may have only so many branches.
        literals = (json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") for text in value)
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(literals)}
    return {"lark_grammar": any_to_lark(value)}


def _text(grammars: list[dict[str, Any]]) -> str:
    return json.dumps({"grammars": grammars}, ensure_ascii=False)


def _brief(fault: str) -> str:
    if fault.startswith("NoExtension"):
        return "no text can match it"
    # The library's remedy is an option that would let invalid replies through.
    text = " ".join(re.sub(r"<non-verbose/>|Enable 'coerce_one_of'.*", "", fault).split())
    return text[:300].rstrip(". ")


def _serve() -> None:
    known = json.loads(sys.stdin.buffer.readline())
    trial = Trial(GrammarVocabulary(Tokens(**known | {"tokens": list(map(bytes.fromhex, known["tokens"]))})))
    print("null", flush=True)
    for line in sys.stdin.buffer:
        signal.alarm(ORPHAN_SECONDS)
        try:
            answer = trial.answer(*json.loads(line))
        except RecursionError:
            answer = {"error": "it is nested too deeply"}
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_DATA, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (most, most))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
