"""Simulates hosts with network namespaces that share only a switch. It needs root and iproute2."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import tempfile

import pytest

from daybreak_cli.launcher.private_redis import find_server
from testkit.mesh.processes import COMMAND, Server

CLONE_NEWNET = 0x40000000
needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="Needs root and iproute2."
)


class Hosts(contextlib.ExitStack):
    """Creates the named hosts and one called "switch". On exit, it ends all that was started on them."""

    def __init__(self, *names):
        super().__init__()
        self.address = {name: f"10.77.0.{n}" for n, name in enumerate(("switch", *names), 1)}
        self._spaces = {name: f"daybreak-{secrets.token_hex(3)}-{name}" for name in self.address}

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            for name, space in self._spaces.items():
                subprocess.run(["ip", "netns", "add", space], check=True)
                undo.callback(subprocess.run, ["ip", "netns", "delete", space])
                self.run(name, "ip link set lo up")
                if name == "switch":
                    self.run(name, "ip link add eth0 up type bridge")
                else:
                    self.run("switch", f"ip link add to-{name} type veth peer eth0 netns {space}")
                    self.run("switch", f"ip link set to-{name} up master eth0")
                    self.run(name, "ip link set eth0 up")
                self.run(name, f"ip address add {self.address[name]}/24 dev eth0")
            self.push(undo.pop_all())
        return self

    def inside(self, name):
        """Return the command prefix that runs a command on a host."""
        return ("ip", "netns", "exec", self._spaces[name])

    def run(self, name, command):
        return subprocess.check_output([*self.inside(name), *command.split()], text=True)

    def serve(self, name, *arguments, **options):
        return self.enter_context(Server(*arguments, command=(*self.inside(name), *COMMAND), **options))

    def start_redis(self, name):
        """Start a Redis on a host, and return its URL."""
        options = ("--bind", self.address[name], "--requirepass", "password", "--save", "")
        folder = self.enter_context(tempfile.TemporaryDirectory())
        command = [*self.inside(name), find_server(), *options]
        redis = self.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
        self.callback(redis.kill)
        assert any(b"Ready to accept" in line for line in redis.stdout)
        return f"redis://:password@{self.address[name]}:6379"

    @contextlib.contextmanager
    def on_host(self, name):
        """Move this thread to a host during the block, with the sockets and threads that it then creates."""

        def enter(file):
            assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0

        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self._spaces[name]}") as host:
            enter(host)
            try:
                yield
            finally:
                enter(home)

    def limit(self, name, megabits):
        """Limit the bandwidth of a host's link, in both directions."""
        shape = f"root tbf rate {megabits}mbit burst {max(megabits, 32)}kb latency 50ms"
        self.run("switch", f"tc qdisc replace dev to-{name} {shape}")
        self.run(name, f"tc qdisc replace dev eth0 {shape}")

    def cut(self, name):
        """Disconnect a host silently: its packets are dropped, and neither end is told."""
        self.run("switch", f"ip link set to-{name} nomaster")

    def mend(self, name):
        self.run("switch", f"ip link set to-{name} master eth0")
