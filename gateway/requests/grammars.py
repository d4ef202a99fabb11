"""Tries each new grammar out in another process, before any worker sees it.

A thread could not be stopped at a time limit, and would take the gateway along if its stack overflowed.
"""

import asyncio
import contextlib
import hashlib
import json
import sys
from asyncio.subprocess import PIPE, Process
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from daybreak_core.chat.parsers.grammar import MAX_GRAMMAR_BYTES, ReplyGrammar
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.grammar_vocabulary import Tokens
from gateway.errors import UnavailableError

COMPILE_SECONDS = 5.0
START_SECONDS = 60.0
CACHE_BYTES = 32 * 2**20
# One more than a tenant may use at once.
PROCESSES = 3


class Question:
    """A grammar as the process reads it. A large one is best made on a thread."""

    def __init__(self, grammar: ReplyGrammar) -> None:
        self.grammar, parts = grammar, [[part.kind, part.value] for part in grammar.parts]
        try:
            text = json.dumps([grammar.lark, parts], ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            raise _refusal(grammar, "it is nested too deeply, or has a number that is not finite") from None
        self.line = well_formed(text).encode()
        self.key = hashlib.sha256(self.line).digest()


class Grammars:
    def __init__(self, list_tokens: Callable[[], Tokens]) -> None:
        self._list_tokens = list_tokens
        self._turns = asyncio.Semaphore(PROCESSES)
        self._idle: list[Process] = []
        self._passed: OrderedDict[bytes, str] = OrderedDict()
        self._passed_bytes = 0

    async def compile(self, question: Question, tenant_limit: asyncio.Semaphore) -> str:
        """Return the text for `Sampling.grammar`. `tenant_limit` is held while the grammar is compiled."""
        if (key := question.key) not in self._passed:
            async with tenant_limit, self._turns:
                if key not in self._passed:  # Many requests bring the same one at once.
                    self._remember(key, await self._ask(question))
        self._passed.move_to_end(key)
        return self._passed[key]

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _ask(self, question: Question) -> str:
        self._idle = [process for process in self._idle if process.returncode is None]
        process = self._idle.pop() if self._idle else await self._start()
        try:
            answer = await _exchange(process, question.line, COMPILE_SECONDS)
        except TimeoutError:
            reason = f"it takes over {COMPILE_SECONDS:.0f} seconds to compile"
            answer = {"error": reason + ", as many `allOf` or `anyOf` together or a large `pattern` can"}
        except EOFError:
            answer = {"error": "it is too large, or its `$ref`s or rules are nested too deeply"}
        else:
            self._idle.append(process)
        if "error" in answer:
            raise _refusal(question.grammar, answer["error"], answer.get("part"))
        return str(answer["grammar"])

    async def _start(self) -> Process:
        def describe() -> bytes:
            tokens = self._list_tokens()
            return json.dumps(vars(tokens) | {"tokens": [data.hex() for data in tokens.tokens]}).encode()

        vocabulary = await asyncio.to_thread(describe)
        try:
            # In a session of its own, it hears no Ctrl-C. It ends when its input does.
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", "gateway.requests.grammar_process",
                stdin=PIPE, stdout=PIPE, limit=16 * MAX_GRAMMAR_BYTES, start_new_session=True,
            )  # fmt: skip
            await _exchange(process, vocabulary, START_SECONDS)
        except (OSError, EOFError) as error:
            raise UnavailableError("The gateway cannot start its grammar compiler. See its log.") from error
        return process

    def _remember(self, key: bytes, text: str) -> None:
        if key not in self._passed:
            self._passed[key] = text
            self._passed_bytes += len(text)
        while self._passed_bytes > CACHE_BYTES:
            self._passed_bytes -= len(self._passed.popitem(last=False)[1])


def _refusal(grammar: ReplyGrammar, reason: str, part: int | None = None) -> RequestError:
    params = {each.param for each in (grammar.parts if part is None else [grammar.parts[part]])}
    param = params.pop() if len(params) == 1 else "tools"
    return RequestError(f"`{param}` cannot be enforced: {reason}. Correct or simplify it.", param=param)


async def _exchange(process: Process, line: bytes, seconds: float) -> Any:
    """Unless it answers, the process is ended."""
    assert process.stdin and process.stdout
    try:
        async with asyncio.timeout(seconds):
            process.stdin.write(line + b"\n")
            return json.loads(await process.stdout.readuntil())
    except EOFError:
        await process.wait()
        raise
    except BaseException as error:
        await _end(process)
        if isinstance(error, asyncio.LimitOverrunError):
            raise EOFError from error
        raise


async def _end(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
