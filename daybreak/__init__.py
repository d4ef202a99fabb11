"""The Python client of a Daybreak server.

with daybreak.Client() as client:
    print(client.chat("Why is the sky blue?", max_tokens=100).text)
"""

from daybreak.client import AsyncClient, Client
from daybreak.errors import (
    AuthenticationError,
    DaybreakError,
    DeadlineError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from daybreak.replies import Choice, Delta, Progress, Reply, TokenLogprobs, Usage
from daybreak.requests import Image, Message, Options

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Choice",
    "Client",
    "DaybreakError",
    "DeadlineError",
    "Delta",
    "Image",
    "InvalidRequestError",
    "Message",
    "Options",
    "OverloadedError",
    "Progress",
    "Reply",
    "TokenLogprobs",
    "UnavailableError",
    "Usage",
]
