"""Decodes all of the project's text files, and makes input strings safe to encode as UTF-8."""

import re
from pathlib import Path

import webencodings

from daybreak_core.errors import SetupError

_SURROGATE = re.compile("[\ud800-\udfff]")


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode bytes as UTF-8, or as UTF-16 if they start with its byte-order mark. Any mark is dropped.

    This is the WHATWG Encoding standard's rule. `errors` is as for `bytes.decode`, so by default invalid
    bytes raise UnicodeDecodeError.
    """
    text: str = webencodings.decode(data, webencodings.UTF8, errors)[0]
    return text


def read_text(path: Path, flag: str, errors: str = "strict") -> str:
    """Read and decode a user's text file, or raise a SetupError that names the command-line option `flag`."""
    try:
        text = decode_text(path.read_bytes(), errors)
        if "\0" in text[:64]:  # NUL is valid UTF-8, so the decoder accepts some files that are not text.
            raise UnicodeError
        return text
    except OSError as error:
        raise SetupError(f"Cannot read {flag} {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise SetupError(f"{flag} {path} is not UTF-8, or UTF-16 with a BOM. Save it as UTF-8.") from error


def well_formed(text: str) -> str:
    """Replace each lone surrogate with U+FFFD. JSON can carry lone surrogates, and UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
