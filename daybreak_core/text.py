"""Text files as people save them: UTF-8 with or without a byte-order mark, or UTF-16 with one."""

import codecs
from pathlib import Path

from daybreak_core.errors import SetupError


def read_text(path: Path, flag: str, errors: str = "strict") -> str:
    """`flag` spells the option that named the file."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
        if "\0" in text[:64]:  # UTF-16 without its mark, or UTF-32.
            raise UnicodeError
        return text
    except OSError as error:
        raise SetupError(f"Cannot read {flag} {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise SetupError(f"{flag} {path} is not UTF-8, or UTF-16 with a BOM. Save it as UTF-8.") from error
