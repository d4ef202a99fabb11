"""Checks the `Host` header, to protect an HTTP port that has no authentication from DNS rebinding.

A web page can point its own domain at this host, and the browser then treats the port as the page's own
origin. Such a request still names the page's domain in `Host`.
"""

import ipaddress
import re

from daybreak_core.settings import Settings

LOCAL_NAMES = ("localhost", "host.docker.internal")
HOST_NOT_ALLOWED_MESSAGE = (
    "This port has no API key, so it answers only to IP addresses, localhost and the names in "
    "--allowed-hosts. Add the request's Host to --allowed-hosts."
)

_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::[0-9]*)?")


class AllowedHosts:
    """Holds the host names by which clients may call this service.

    These are localhost, host.docker.internal, those in --allowed-hosts, and the hosts of --host, --listen and
    --advertise. Any IP address is allowed as well.
    """

    def __init__(self, settings: Settings) -> None:
        addresses = (address.rpartition(":")[0] for address in (settings.listen, settings.advertise or ""))
        names = (*LOCAL_NAMES, settings.host, *addresses, *settings.allowed_hosts)
        self._names = {name.lower().removesuffix(".") for name in names if name}
        self._suffixes = tuple(name.removeprefix("*") for name in self._names if name.startswith("*"))

    def admits(self, header: str | None) -> bool:
        """Return whether a request with this `Host` header may be served.

        A missing or empty header is admitted, since browsers always send one.
        """
        if not header:  # Browsers always send one.
            return True
        if not (match := _HOST_HEADER.fullmatch(header.lower())):
            return False
        name = (match["ipv6"] or match["name"]).removesuffix(".")
        return name in self._names or name.endswith(self._suffixes) or _is_ip_address(name)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
