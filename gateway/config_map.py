"""Reads and writes one key of a Kubernetes ConfigMap, from inside a pod.

Reads come from a volume that the kubelet fills before the container starts, so a gateway can start while
the API server is out of its reach. Writes go to the API server.
"""

import os
import ssl
from pathlib import Path

import httpx

TIMEOUT_SECONDS = 10.0


class ConfigMapError(Exception):
    """The API server could not be reached, or refused a write."""


class ConfigMapEntry:
    """One key of the ConfigMap that is mounted at `folder`.

    The volume also holds a ServiceAccount's `token`, `ca.crt` and `namespace`, and the ConfigMap gives its
    own name under the key `name`.
    """

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key = folder, key

    def read(self) -> str:
        """Return the mounted value, or "" if there is none. The kubelet shows a write up to a minute late."""
        try:
            return self._mounted(self._key)
        except FileNotFoundError:
            return ""

    async def write(self, text: str) -> None:
        """Set the value, and leave the ConfigMap's other keys alone. Raises ConfigMapError."""
        try:
            url = httpx.URL(
                scheme="https",
                host=os.environ["KUBERNETES_SERVICE_HOST"],
                port=int(os.environ["KUBERNETES_SERVICE_PORT"]),
                path=f"/api/v1/namespaces/{self._mounted('namespace')}/configmaps/{self._mounted('name')}",
            )
            # The kubelet rotates the token and the authority, so each write reads them again.
            headers = {
                "authorization": f"Bearer {self._mounted('token')}",
                "content-type": "application/merge-patch+json",
            }
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.load_verify_locations(self._folder / "ca.crt")
            async with httpx.AsyncClient(verify=tls, trust_env=False, timeout=TIMEOUT_SECONDS) as client:
                response = await client.patch(url, headers=headers, json={"data": {self._key: text}})
        except KeyError as error:
            raise ConfigMapError(f"{error.args[0]} is not set") from None
        except (OSError, httpx.HTTPError) as error:
            raise ConfigMapError(str(error) or type(error).__name__) from error
        if not response.is_success:
            raise ConfigMapError(f"{url.path} gave {response.status_code} {response.reason_phrase}")

    def _mounted(self, name: str) -> str:
        return (self._folder / name).read_text(encoding="utf-8", errors="replace")
