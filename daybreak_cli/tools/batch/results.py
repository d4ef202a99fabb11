"""Reads and writes the output file of `daybreak batch`, from which an interrupted batch also resumes.

Each result is appended as it arrives. A result's `id` holds the format's version and a hash of the request.
Any other change replaces the whole file atomically, so a kill can at worst truncate the last line.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from daybreak_cli.http import Json
from daybreak_cli.tools.batch.records import BatchRecord
from daybreak_core.errors import SetupError
from daybreak_core.host.private_files import private_opener

ID_PREFIX = "batch_req_v1_"
_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()
# A power cut can leave zeros where the last bytes were to be.
_PADDING = b"\0 \r\n"


class ResultFile:
    """Appends a batch's results to its output file, and tracks which requests already have a result.

    The file is locked against other runs for as long as it is open.
    """

    def __init__(self, path: Path, records: Sequence[BatchRecord]) -> None:
        """Open and lock the output file, and load the results that an earlier run wrote for `records`.

        The file is created if it is missing, and is rewritten in input order without its failed results, so
        that their requests are sent again. Raises SetupError if another run holds the lock, or if the file
        has a line that is not of this batch.
        """
        self._path, self._records = path.resolve(), records
        if path.exists() and not path.is_file():
            raise SetupError(f"--out {path} is not a plain file. Name one, so that the batch can continue.")
        with self._explain_os_errors():
            self._file = self._open_locked(self._path)
            try:
                self._offsets = dict(self._scan_successes())  # File offsets by record digest.
                self.rewrite_in_order()
            except BaseException:
                self.close()  # Releases the lock.
                raise

    def __contains__(self, record: BatchRecord) -> bool:
        return record.digest in self._offsets

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Each write was flushed, so any failure was reported then.
            self._file.close()

    def add(self, record: BatchRecord, response: Json | None, error: Json | None) -> None:
        """Append a record's result and flush it. `record in self` is then true, even for a failure."""
        result = {
            "id": ID_PREFIX + record.digest,
            "custom_id": record.custom_id,
            "line": record.line,
            "response": response,
            "error": error,
        }
        with self._explain_os_errors():
            self._offsets[record.digest] = _append(self._file, result)

    def rewrite_in_order(self) -> None:
        """Atomically rewrite the output file so that the results are in the order of the input file.

        Each result's `line` field is updated to the request's current line number.
        """
        temporary = self._path.with_name(f".{self._path.name}.new")
        with self._explain_os_errors():
            file = self._open_locked(temporary)
            try:
                file.truncate(0)
                shutil.copymode(self._path, temporary)
                for record in filter(self.__contains__, self._records):
                    self._file.seek(self._offsets[record.digest])
                    result = json.loads(self._file.readline().strip(_PADDING)) | {"line": record.line}
                    self._offsets[record.digest] = _append(file, result)
                os.fsync(file.fileno())
                temporary.replace(self._path)
            finally:
                temporary.unlink(missing_ok=True)
            self._file.close()
            self._file = file

    def _scan_successes(self) -> Iterator[tuple[str, int]]:
        """Yield (the request's hash, the line's byte offset) for each successful result in the output file.

        A truncated last line is skipped. A line in another format, or a success for a request that the input
        lacks, raises a SetupError.
        """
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
                    raise self._foreign_line_error(number, "is not a batch's result") from None
            else:
                digest = name.removeprefix(ID_PREFIX)
                if digest == name:
                    raise self._foreign_line_error(number, "was written by another program or release")
                if not failed and digest not in wanted:
                    raise self._foreign_line_error(number, "answers a request that the input does not have")
                if not failed:
                    yield digest, offset
            offset += len(line)

    def _foreign_line_error(self, number: int, reason: str) -> SetupError:
        return SetupError(f"Line {number} of {self._path} {reason}. Give another --out, or delete that line.")

    def _open_locked(self, path: Path) -> BinaryIO:
        """Create or open `path` to read and append, and lock it. Raise if another batch holds the lock."""
        file = open(path, "a+b", opener=private_opener)  # noqa: SIM115 (the caller closes it)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # Else another run replaced it.
                return file
        file.close()
        raise SetupError(f"Another batch is writing {self._path}. Wait for it, or give another --out.")

    @contextlib.contextmanager
    def _explain_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"Cannot write --out {self._path}: {error.strerror}. Mend that, and run the command again."
            ) from error


def _append(file: BinaryIO, result: Json) -> int:
    """Append one result as a line, and return the offset at which the line begins."""
    offset = file.seek(0, os.SEEK_END)
    file.write(json.dumps(result).encode() + b"\n")
    file.flush()
    return offset
