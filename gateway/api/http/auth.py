"""Finds the API key in a request's headers, where either OpenAI's or Anthropic's clients put it."""

from collections.abc import Mapping

from gateway.admission.tenants import Caller, Keyring


def identify(keyring: Keyring, headers: Mapping[str, str]) -> Caller | None:
    """Return the caller whose key is in `Authorization` or `x-api-key`, or None if neither is valid.

    A gateway that has no API keys accepts a request without either header.
    """
    caller = keyring.identify(headers.get("authorization", "").encode("latin-1"))
    if caller is None and "x-api-key" in headers:
        return keyring.identify(b"Bearer " + headers["x-api-key"].encode("latin-1"))
    return caller
