"""Whose key a request's headers hold, in OpenAI's manner or Anthropic's."""

from collections.abc import Mapping

from gateway.admission.tenants import Caller, Keyring


def identify(keyring: Keyring, headers: Mapping[str, str]) -> Caller | None:
    caller = keyring.identify(headers.get("authorization", "").encode("latin-1"))
    if caller is None and "x-api-key" in headers:
        return keyring.identify(b"Bearer " + headers["x-api-key"].encode("latin-1"))
    return caller
