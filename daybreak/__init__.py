"""Provides the Python client of a Daybreak server, which needs only grpcio and protobuf.

    with daybreak.Client() as client:
        print(client.chat("Why is the sky blue?", max_tokens=100).text)

`client` has `Client` and `AsyncClient`. `requests` defines their inputs, `replies` their results and `errors`
their exceptions. `retries` handles failover between gateways, and `v1` has the generated stubs.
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
from daybreak.replies import Choice, Delta, Model, Progress, Reply, TokenLogprobs, Usage
from daybreak.requests import Image, Message, Options, OutputFormat, ToolCall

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
    "Model",
    "Options",
    "OutputFormat",
    "OverloadedError",
    "Progress",
    "Reply",
    "TokenLogprobs",
    "ToolCall",
    "UnavailableError",
    "Usage",
]
