"""Three hosts, made of network namespaces, that share only a switch and one Redis."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys

import pytest

from mesh.private_redis import find_server
from tests.e2e.processes import COMMAND, Server, daybreak, eventually

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="Needs root and iproute2."),
]

HOSTS = {"gateway": "10.77.0.2", "prefill": "10.77.0.3", "decode": "10.77.0.4"}
SWITCH = "10.77.0.1"
ASK = """
import httpx, sys
body = {"prompt": "x" * 1000, "max_tokens": 8, "ignore_eos": True}
print(httpx.post(sys.argv[1] + "/v1/completions", json=body, timeout=60, trust_env=False).text)
"""


@pytest.fixture
def inside():
    """The prefix that runs a command on a host. The switch is a namespace too."""
    names = {host: f"daybreak-{secrets.token_hex(3)}-{host}" for host in ("switch", *HOSTS)}

    def ip(host, command):
        subprocess.run(["ip", "-n", names[host], *command.split()], check=True)

    with contextlib.ExitStack() as stack:
        for host, name in names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
            ip(host, "link set lo up")
        ip("switch", "link add bridge0 up type bridge")
        ip("switch", f"address add {SWITCH}/24 dev bridge0")
        for host, address in HOSTS.items():
            ip("switch", f"link add to-{host} up master bridge0 type veth peer eth0 netns {names[host]}")
            ip(host, f"address add {address}/24 dev eth0")
            ip(host, "link set eth0 up")
        yield lambda host: ("ip", "netns", "exec", names[host])


def test_each_role_serves_from_its_own_host(inside, checkpoint, cache, tmp_path):
    url = f"http://{HOSTS['gateway']}:8000"
    shared = (
        checkpoint("granitemoe"),
        "--redis",
        f"redis://:password@{SWITCH}:6379",
        "--mesh-token",
        "token",
    )
    flags = {
        "decode": (*cache, "--listen", "0.0.0.0:7000"),
        "gateway": ("--host", "0.0.0.0"),
        "prefill": (*cache, "--listen", "0.0.0.0:7000", "--advertise", f"{HOSTS['prefill']}:7000"),
    }

    def services():
        result = daybreak("status", "--json", "--url", url, command=(*inside("switch"), *COMMAND))
        entries = json.loads(result.stdout)["services"]
        return {entry["role"]: entry for entry in entries if entry["state"] == "ready"}

    with contextlib.ExitStack() as stack:
        options = ("--bind", SWITCH, "--requirepass", "password", "--save", "")
        redis = subprocess.Popen(
            [*inside("switch"), find_server(), *options], cwd=tmp_path, stdout=subprocess.PIPE
        )
        stack.enter_context(redis)
        stack.callback(redis.kill)
        assert any(b"Ready to accept" in line for line in redis.stdout)
        for role, own in flags.items():
            server = Server(*shared, "--role", role, *own, command=(*inside(role), *COMMAND))
            stack.enter_context(server).wait_for("is ready")
        eventually(lambda: len(services()) == 3)

        reply = json.loads(subprocess.check_output([*inside("switch"), sys.executable, "-c", ASK, url]))
        assert reply["usage"]["completion_tokens"] == 8
        prefill, decode = (services()[role] for role in ("prefill", "decode"))
        assert (prefill["address"], decode["address"]) == ("10.77.0.3:7000", "10.77.0.4:7000")
        assert (prefill["prefilled_tokens"], decode["prefilled_tokens"]) == (1000, 0)
        assert decode["kv_bytes_received"] == prefill["kv_bytes_sent"] > 0
