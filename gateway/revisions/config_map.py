"""Reads and writes a Kubernetes ConfigMap from inside a pod.

Reads can use the copy that the kubelet mounts before the container starts, so a gateway can start while the
Kubernetes API server is unreachable. Writes go to the API server.
"""

import os
import ssl
from pathlib import Path
from typing import Any

import httpx

from daybreak_core.text import decode_text

TIMEOUT_SECONDS = 10.0


class ConfigMapError(Exception):
    """Reports that the Kubernetes API server could not be reached, or refused a request."""


class ConfigMap:
    """Reads and writes the Kubernetes ConfigMap that is mounted at `folder`.

    The ConfigMap must hold its own name under the key `name`. If the pod may call the API server, the volume
    also holds a ServiceAccount's `token`, `ca.crt` and `namespace`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.has_token = (folder / "token").exists()

    def read(self, key: str) -> str:
        """Return the key's value from the mounted copy, or "" if absent. That copy lags by about a minute."""
        try:
            return decode_text((self._folder / key).read_bytes(), "replace")
        except OSError:
            return ""

    async def fetch(self, key: str) -> str:
        """Return the key's current value from the Kubernetes API server, or "" if absent or unreachable."""
        try:
            return str((await self._request("GET")).json()["data"][key])
        except (ConfigMapError, ValueError, KeyError):
            return ""

    async def write(self, key: str, text: str) -> None:
        """Set one key's value through the Kubernetes API server, and leave the other keys alone.

        Raises ConfigMapError if the server cannot be reached or refuses. `read` sees the new value only once
        the mounted copy has caught up.
        """
        await self._request("PATCH", {"data": {key: text}})

    async def _request(self, method: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            url = httpx.URL(
                scheme="https",
                host=os.environ["KUBERNETES_SERVICE_HOST"],
                port=int(os.environ["KUBERNETES_SERVICE_PORT"]),
                path=f"/api/v1/namespaces/{self.read('namespace')}/configmaps/{self.read('name')}",
            )
            # The kubelet rotates the token and the CA certificate, so each request reads them again.
            headers = {
                "authorization": f"Bearer {self.read('token')}",
                "content-type": "application/merge-patch+json",
            }
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.load_verify_locations(self._folder / "ca.crt")
            async with httpx.AsyncClient(verify=tls, trust_env=False, timeout=TIMEOUT_SECONDS) as client:
                response = await client.request(method, url, headers=headers, json=body)
        except KeyError as error:
            raise ConfigMapError(f"{error.args[0]} is not set") from None
        except (OSError, httpx.HTTPError) as error:
            raise ConfigMapError(str(error) or type(error).__name__) from error
        if not response.is_success:
            raise ConfigMapError(f"{url.path} gave {response.status_code} {response.reason_phrase}")
        return response
