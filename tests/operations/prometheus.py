"""Runs a real Prometheus server that scrapes a test's services."""

import contextlib
import json
import subprocess

import httpx

from daybreak_core.mesh.addresses import spare_port
from testkit.mesh.processes import eventually
from testkit.programs import find_program


class Prometheus:
    def __init__(self, folder, targets, rule_files=()):
        """Write the configuration. Each target is HOST:PORT, or an entry of `static_configs`."""
        groups = [{"targets": [target]} if isinstance(target, str) else target for target in targets]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(path) for path in rule_files],
            "scrape_configs": [{"job_name": "daybreak", "static_configs": groups}],
        }
        self._folder = folder
        (folder / "prometheus.json").write_text(json.dumps(config))

    def __enter__(self):
        address = f"127.0.0.1:{spare_port('127.0.0.1', '--web.listen-address')}"
        command = [
            find_program("prometheus"),
            f"--config.file={self._folder / 'prometheus.json'}",
            f"--storage.tsdb.path={self._folder / 'prometheus'}",
            f"--web.listen-address={address}",
            "--log.level=warn",
        ]
        self._process = subprocess.Popen(command)
        self._http = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=30)
        try:
            eventually(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._http.close()
        self._process.kill()
        self._process.wait()

    def get(self, path, **parameters):
        response = self._http.get(f"/api/v1/{path}", params=parameters)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def query(self, expression):
        """Run an instant PromQL query, and return a list of (labels, value)."""
        return [
            (row["metric"], float(row["value"][1])) for row in self.get("query", query=expression)["result"]
        ]

    def _is_ready(self):
        assert self._process.poll() is None, "Prometheus has ended."
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/-/ready").status_code == 200
