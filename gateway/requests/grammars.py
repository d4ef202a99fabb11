"""Compiles each new structured-output grammar in a subprocess, so that no worker ever sees a bad one.

A subprocess is used because a thread could not be stopped at a time limit, and would crash the gateway if its
stack overflowed.
"""

import asyncio
import hashlib
import json
import socket
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from daybreak_core.chat.parsers.grammar import MAX_GRAMMAR_BYTES, OutputGrammar
from daybreak_core.errors import RequestError
from daybreak_core.text import well_formed
from daybreak_core.tokenizer.grammar_vocabulary import VocabularyData
from gateway.errors import UnavailableError

COMPILE_SECONDS = 5.0
START_SECONDS = 60.0
CACHE_BYTES = 32 * 2**20
# One more than a tenant may use at once, so that no tenant can occupy them all.
PROCESSES = 3


class CompileRequest:
    """Holds a structured-output grammar, serialized for the compiler subprocess, and its cache key.

    Serializing a large grammar is slow, so construct this object in a thread.
    """

    def __init__(self, grammar: OutputGrammar) -> None:
        self.grammar, parts = grammar, [[part.kind, part.value] for part in grammar.constraints]
        try:
            text = json.dumps([grammar.lark, parts], ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            raise _grammar_error(
                grammar, "it is nested too deeply, or has a number that is not finite"
            ) from None
        self.line = well_formed(text).encode()
        self.key = hashlib.sha256(self.line).digest()


class GrammarCompiler:
    """Compiles structured-output grammars for one model's vocabulary in subprocesses, and caches them."""

    def __init__(self, list_tokens: Callable[[], VocabularyData]) -> None:
        self._list_tokens = list_tokens
        self._process_limit = asyncio.Semaphore(PROCESSES)
        self._idle: list[_Subprocess] = []
        self._compiled: OrderedDict[bytes, str] = OrderedDict()
        self._compiled_bytes = 0

    async def compile(self, request: CompileRequest, tenant_limit: asyncio.Semaphore) -> str:
        """Compile a grammar, and return the llguidance text that workers receive in `Sampling.grammar`.

        Raises RequestError if the grammar is invalid or too costly, and UnavailableError if no subprocess can
        be started. `tenant_limit` caps how many grammars one tenant compiles at once. A cached grammar does
        not wait for it.
        """
        if (key := request.key) not in self._compiled:
            async with tenant_limit, self._process_limit:
                if key not in self._compiled:  # Another request may have compiled it meanwhile.
                    self._remember(key, await self._compile_in_process(request))
        self._compiled.move_to_end(key)
        return self._compiled[key]

    async def close(self) -> None:
        """End the idle subprocesses."""
        while self._idle:
            await self._idle.pop().kill()

    async def _compile_in_process(self, request: CompileRequest) -> str:
        while self._idle and self._idle[-1].has_ended:
            await self._idle.pop().kill()
        process = self._idle.pop() if self._idle else await self._start()
        try:
            answer = await process.exchange(request.line, COMPILE_SECONDS)
        except TimeoutError:
            reason = f"it takes over {COMPILE_SECONDS:.0f} seconds to compile"
            answer = {"error": reason + ", as many `allOf` or `anyOf` together or a large `pattern` can"}
        except EOFError:
            answer = {"error": "it is too large, or its `$ref`s or rules are nested too deeply"}
        else:
            self._idle.append(process)
        if "error" in answer:
            raise _grammar_error(request.grammar, answer["error"], answer.get("part"))
        return str(answer["grammar"])

    async def _start(self) -> "_Subprocess":
        def describe() -> bytes:
            tokens = self._list_tokens()
            return json.dumps(vars(tokens) | {"tokens": [data.hex() for data in tokens.tokens]}).encode()

        vocabulary = await asyncio.to_thread(describe)
        try:
            process = await _Subprocess.start()
            await process.exchange(vocabulary, START_SECONDS)
        except (OSError, EOFError) as error:
            raise UnavailableError("The gateway cannot start its grammar compiler. See its log.") from error
        return process

    def _remember(self, key: bytes, text: str) -> None:
        if key not in self._compiled:
            self._compiled[key] = text
            self._compiled_bytes += len(text)
        while self._compiled_bytes > CACHE_BYTES:
            self._compiled_bytes -= len(self._compiled.popitem(last=False)[1])


def _grammar_error(grammar: OutputGrammar, reason: str, part: int | None = None) -> RequestError:
    params = {each.param for each in (grammar.constraints if part is None else [grammar.constraints[part]])}
    param = params.pop() if len(params) == 1 else "tools"
    return RequestError(f"`{param}` cannot be enforced: {reason}. Correct or simplify it.", param=param)


@dataclass
class _Subprocess:
    """Holds one grammar compiler subprocess, and the socket that is its standard input and output."""

    process: subprocess.Popen[bytes]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def start(cls) -> Self:
        """Start a subprocess. It exits by itself when the gateway's end of the socket is closed."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=16 * MAX_GRAMMAR_BYTES)
            command = sys.executable, "-P", "-m", "gateway.requests.grammar_process"
            try:
                # uvloop's own subprocesses begin with a fork, which is unsafe beside gRPC's threads. A
                # session of its own keeps Ctrl-C from the process.
                process = subprocess.Popen(  # noqa: ASYNC220
                    command, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True
                )
            except OSError:
                writer.close()
                raise
        return cls(process, reader, writer)

    @property
    def has_ended(self) -> bool:
        return self.writer.is_closing() or self.process.poll() is not None

    async def exchange(self, line: bytes, seconds: float) -> Any:
        """Send one line to the subprocess, and return the parsed JSON line that it prints.

        Raises TimeoutError if no answer arrives within `seconds`, and EOFError if the process exits or its
        answer is too long. After any error or a cancellation, the process has been ended.
        """
        try:
            async with asyncio.timeout(seconds):
                self.writer.write(line + b"\n")
                return json.loads(await self.reader.readuntil())
        except BaseException as error:
            await self.kill()
            if isinstance(error, asyncio.LimitOverrunError | ConnectionError):
                raise EOFError from error
            raise

    async def kill(self) -> None:
        self.process.kill()
        self.writer.close()
        await asyncio.to_thread(self.process.wait)
