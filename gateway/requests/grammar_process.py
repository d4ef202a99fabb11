"""Implements the subprocess in which `gateway.requests.grammars` compiles grammars with llguidance.

The first line on stdin holds the vocabulary. Each later line holds one grammar as JSON, and the process
prints one line of JSON with the result.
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
from daybreak_core.tokenizer.grammar_vocabulary import GrammarVocabulary, VocabularyData

# The whitespace allowed between two JSON tokens: one space, or one line break with its indentation.
WHITESPACE = r"[ \t]|\r?\n[ \t]{0,32}"
SEARCH_SECONDS = 1.0
# The process exits if one grammar takes this long. The gateway kills it sooner, unless the gateway has died.
ORPHAN_SECONDS = 30
MEMORY_BYTES = 2**31
# Smaller than a worker thread's stack, so that a grammar that would overflow a worker's stack fails here.
STACK_BYTES = 2**20


class GrammarChecker:
    """Compiles structured-output grammars with llguidance for one vocabulary, and explains any failure."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary

    def answer(self, lark: str, parts: list[tuple[str, Any]]) -> dict[str, object]:
        """Compile a structured-output grammar, and return {"grammar": text} or else {"error": reason}.

        `lark` is the top-level Lark grammar, and `parts` are the subgrammars that it refers to. Each part is
        a (kind, value) pair, such as ("json_schema", schema). If one part is at fault, the result also has
        that part's index under "part".
        """
        subgrammars = []
        for number, (kind, value) in enumerate(parts):
            try:
                subgrammars.append({"name": f"part{number}", **_subgrammar(kind, value)})
            except UnenforceableError as error:
                return {"error": str(error), "part": number}
            except Exception as error:  # The converter from GBNF raises nothing narrower.
                return {"error": f"it is neither Lark nor GBNF ({_brief(str(error))})", "part": number}
            # Check each part alone, since the whole grammar would hide a part that nothing can match.
            if error_text := self._error_of(subgrammars[-1:]):
                return {
                    "error": _brief(error_text) + self._locate(subgrammars[-1], error_text),
                    "part": number,
                }
        whole = [{"lark_grammar": lark}, *subgrammars]
        error_text = self._error_of(whole)
        return {"error": _brief(error_text)} if error_text else {"grammar": _text(whole)}

    def _error_of(self, grammars: list[dict[str, Any]]) -> str:
        return self._vocabulary.matcher(_text(grammars)).get_error()

    def _locate(self, subgrammar: dict[str, Any], error_text: str) -> str:
        """Find the piece of a JSON schema that fails to compile, and return a phrase to add to the error.

        llguidance seldom says where an error is, so the schema is shrunk in place, one key at a time, as long
        as it still fails with `error_text`. Returns "" if `subgrammar` is not a JSON schema, or if what
        remains is empty or too long to show.
        """
        if not isinstance(schema := subgrammar.get("json_schema"), dict):
            return ""
        deadline = time.monotonic() + SEARCH_SECONDS
        _prune(schema, lambda: self._error_of([subgrammar]) == error_text, deadline)
        schema.pop("x-guidance", None)
        text = json.dumps(schema, ensure_ascii=False)
        return f", in {text}" if schema and len(text) <= 400 else ""


def _prune(node: object, still_fails: Callable[[], bool], deadline: float) -> None:
    """Shrink the JSON value `node` in place to the keys that are needed to reproduce a failure.

    Removes each key in turn, and puts it back if `still_fails()` then returns False. Stops at `deadline`, a
    time on the monotonic clock.
    """
    if isinstance(node, dict):
        for key in list(node):
            if time.monotonic() > deadline:
                return
            value = node.pop(key)
            if not still_fails():
                node[key] = value
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _prune(child, still_fails, deadline)


def _subgrammar(kind: str, value: Any) -> dict[str, Any]:
    """Convert a JSON schema, regex, list of choices or grammar text to llguidance's format.

    A schema is normalized in place, which raises UnenforceableError if it cannot be enforced.
    """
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


def _brief(error_text: str) -> str:
    """Shorten an error message of llguidance for the client."""
    if error_text.startswith("NoExtension"):
        return "no text can match it"
    # The library's remedy is an option that would let invalid replies through.
    text = " ".join(re.sub(r"<non-verbose/>|Enable 'coerce_one_of'.*", "", error_text).split())
    return text[:300].rstrip(". ")


def _serve() -> None:
    known = json.loads(sys.stdin.buffer.readline())
    checker = GrammarChecker(
        GrammarVocabulary(VocabularyData(**known | {"tokens": list(map(bytes.fromhex, known["tokens"]))}))
    )
    print("null", flush=True)
    for line in sys.stdin.buffer:
        signal.alarm(ORPHAN_SECONDS)
        try:
            answer = checker.answer(*json.loads(line))
        except RecursionError:
            answer = {"error": "it is nested too deeply"}
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    for limit, value in ((resource.RLIMIT_DATA, MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (value, value))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
