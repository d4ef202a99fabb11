"""Parses the Compose file with Docker Compose, and runs its containers' commands as local processes."""

import contextlib
import json
import subprocess

import httpx
import pytest

from daybreak_cli.launcher.private_redis import find_server
from testkit.mesh.processes import Server, environment, eventually
from testkit.programs import find_program
from tests.operations.chart import DEPLOY
from tests.operations.pods import loopback_addresses
from tests.operations.servers import accepts, running

pytestmark = pytest.mark.operations

SECRETS = {"DAYBREAK_MESH_TOKEN": "token", "REDIS_PASSWORD": "password", "DAYBREAK_API_KEY": "key"}


def read_compose(**variables):
    command = [find_program("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format=json"]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)


def test_the_compose_file_requires_each_secret():
    for name in SECRETS:
        assert name in read_compose(**SECRETS | {name: ""}).stderr


def test_the_compose_services_form_a_mesh(checkpoint, tmp_path):
    services = json.loads(read_compose(**SECRETS, DAYBREAK_MODEL=str(checkpoint("llama"))).stdout)["services"]
    del services["vision"]
    hosts = dict(zip(services, loopback_addresses(), strict=False))

    def local(name, text):
        return text.replace("0.0.0.0", hosts[name]).replace("@redis:", f"@{hosts['redis']}:")

    with contextlib.ExitStack() as stack:
        redis = [find_server(), *(local("redis", word) for word in services.pop("redis")["command"])]
        stack.enter_context(running(redis, tmp_path / "redis.log", lambda: accepts(hosts["redis"], 6379)))
        servers = []
        for name, service in services.items():
            _, *arguments = (local(name, word) for word in service["command"])
            variables = {key: local(name, text) for key, text in service["environment"].items() if text}
            servers.append(stack.enter_context(Server(*arguments, **variables, XDG_CACHE_HOME=str(tmp_path))))
        for server in servers:
            server.wait_for("is ready")
        for name, service in services.items():
            check = [word.replace("127.0.0.1", hosts[name]) for word in service["healthcheck"]["test"][1:]]
            eventually(
                lambda check=check: subprocess.run(check, env=environment(no_proxy="*")).returncode == 0
            )
        response = httpx.post(
            f"http://{hosts['gateway']}:{services['gateway']['ports'][0]['target']}/v1/completions",
            json={"prompt": "Hello", "max_tokens": 4, "ignore_eos": True},
            headers={"authorization": "Bearer key"},
            timeout=120,
            trust_env=False,
        )
        assert response.json()["usage"]["completion_tokens"] == 4
