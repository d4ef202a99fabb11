"""The output file, which is also all that a later run needs in order to continue.

A result is appended as it comes, and its `id` holds the format's version and its request's digest. Any
other change replaces the whole file at once, so a kill can at worst cut the last line short.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from daybreak_cli.tools.batch.records import Json, Record
from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import private_opener

ID_PREFIX = "batch_req_v1_"
_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()
# A power cut can leave zeros where the last bytes were to be.
_PADDING = b"\0 \r\n"


class Results:
    def __init__(self, path: Path, records: Sequence[Record]) -> None:
        """Keeps the file's answers. Its failures are dropped, so that they are tried again."""
        self._path, self._records = path.resolve(), records
        if path.exists() and not path.is_file():
            raise SetupError(f"--out {path} is not a plain file. Name one, so that the batch can continue.")
        with self._reporting():
            self._file = self._locked(self._path)
            self._offsets = dict(self._answers())  # By digest.
            self.put_in_order()

    def __contains__(self, record: Record) -> bool:
        return record.digest in self._offsets

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Each write was flushed, and has reported its own failure.
            self._file.close()

    def add(self, record: Record, response: Json | None, error: Json | None) -> None:
        result = {
            "id": ID_PREFIX + record.digest,
            "custom_id": record.custom_id,
            "line": record.line,
            "response": response,
            "error": error,
        }
        with self._reporting():
            self._offsets[record.digest] = _append(self._file, result)

    def put_in_order(self) -> None:
        """Leave only the known results, in the input's order and with its line numbers."""
        spare = self._path.with_name(f".{self._path.name}.new")
        with self._reporting():
            file = self._locked(spare)
            try:
                file.truncate(0)
                shutil.copymode(self._path, spare)
                for record in filter(self.__contains__, self._records):
                    self._file.seek(self._offsets[record.digest])
                    result = json.loads(self._file.readline().strip(_PADDING)) | {"line": record.line}
                    self._offsets[record.digest] = _append(file, result)
                os.fsync(file.fileno())
                spare.replace(self._path)
            finally:
                spare.unlink(missing_ok=True)
            self._file.close()
            self._file = file

    def _answers(self) -> Iterator[tuple[str, int]]:
        wanted, offset = {record.digest for record in self._records}, 0
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            text = line.strip(_PADDING)
            try:
                result = json.loads(text)
                name, failed = str(result["id"]), result["error"]
            except (ValueError, LookupError, TypeError):
                is_cut = not line.endswith(b"\n") and _LINE_START.startswith(text[: len(_LINE_START)])
                if text and not is_cut:
                    raise self._foreign(number, "is not a batch's result") from None
            else:
                digest = name.removeprefix(ID_PREFIX)
                if digest == name:
                    raise self._foreign(number, "was written by another program or release")
                if not failed and digest not in wanted:
                    raise self._foreign(number, "answers a request that the input does not have")
                if not failed:
                    yield digest, offset
            offset += len(line)

    def _foreign(self, number: int, reason: str) -> SetupError:
        return SetupError(f"Line {number} of {self._path} {reason}. Give another --out, or delete that line.")

    def _locked(self, path: Path) -> BinaryIO:
        file = open(path, "a+b", opener=private_opener)  # noqa: SIM115 (the caller closes it)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # Or another run has replaced it.
                return file
        file.close()
        raise SetupError(f"Another batch is writing {self._path}. Wait for it, or give another --out.")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot write --out {self._path}: {error.strerror}. Mend that, and run the command again."
            ) from error


def _append(file: BinaryIO, result: Json) -> int:
    """Returns where its line begins."""
    offset = file.seek(0, os.SEEK_END)
    file.write(json.dumps(result).encode() + b"\n")
    file.flush()
    return offset
