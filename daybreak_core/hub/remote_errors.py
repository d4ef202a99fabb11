"""What may be shown of an error from the hub's or an object store's client."""

import os
import re

_SECRET_VARIABLE = re.compile("SECRET|TOKEN|PASSWORD|_KEY")
_SHORTEST_SECRET = 8  # A shorter value is a setting, and may be part of any word.


def without_credentials(text: str) -> str:
    """Clients quote the URL that they asked for, with its login and signature, or a header that is wrong."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(secret := value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(secret, f"${name}")
    text = re.sub(r"(?<=://)\S*@|[^\s:/]*:(?!//)\S*@", "", text)  # A mistyped endpoint may lack its scheme.
    return re.sub(r"""(://[^\s?]*)\?[^\s"']*""", r"\1", text)


def reason_of(error: Exception) -> str:
    return without_credentials(str(error)).strip().partition("\n")[0] or type(error).__name__
