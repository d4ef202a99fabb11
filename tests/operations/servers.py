"""Runs third-party servers on loopback: a Kubernetes API server and an S3 store."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
from unittest import mock

import s3fs

from daybreak_core.mesh.addresses import spare_port
from testkit.mesh.processes import eventually
from testkit.programs import find_program

HOST = "127.0.0.1"


@contextlib.contextmanager
def running(command, log, is_ready, **options):
    """Run a server for the duration of the block, which starts once `is_ready()` is true.

    The process is then killed, which is safe because none of these servers has data worth keeping.
    """
    with log.open("wb") as file:
        process = subprocess.Popen([*map(str, command)], stdout=file, stderr=file, cwd=log.parent, **options)

    def check():
        assert process.poll() is None, log.read_text()[-4000:]
        return is_ready()

    try:
        eventually(check, seconds=120)
        yield process
    finally:
        process.kill()
        process.wait()


def accepts(host, port):
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def spare_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(spare_port(HOST, "a test's port"))
    return list(ports)


@contextlib.contextmanager
def kubernetes_api(folder):
    """Run etcd and a Kubernetes API server, and yield the path of a kubeconfig.

    No controllers run, so objects are validated and stored, but no pods are created.
    """
    client, peer, port = spare_ports(3)
    etcd_url, peer_url, token = f"http://{HOST}:{client}", f"http://{HOST}:{peer}", secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key"], check=True, capture_output=True)
    cluster = {"server": f"https://{HOST}:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (kubeconfig := folder / "kubeconfig").write_text(
        json.dumps({"apiVersion": "v1", "kind": "Config"} | config)
    )
    etcd = [
        find_program("etcd"), "--listen-client-urls", etcd_url, "--advertise-client-urls", etcd_url,
        "--listen-peer-urls", peer_url,
    ]  # fmt: skip
    api = [
        find_program("kube-apiserver"), f"--etcd-servers={etcd_url}", f"--bind-address={HOST}",
        f"--advertise-address={HOST}", f"--secure-port={port}", "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}", "--token-auth-file=tokens.csv", "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key", "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24", "--authorization-mode=RBAC",
    ]  # fmt: skip
    ready = [find_program("kubectl"), "--kubeconfig", kubeconfig, "get", "--raw", "/readyz"]
    with (
        running(etcd, folder / "etcd.log", lambda: accepts(HOST, client)),
        running(
            api,
            folder / "api.log",
            lambda: accepts(HOST, port) and subprocess.run(ready, capture_output=True).returncode == 0,
        ),
    ):
        yield kubeconfig


@contextlib.contextmanager
def s3_store(folder):
    """Run an S3 store, and yield a client for it.

    During the block, the environment points every S3 client at this store and nowhere else.
    """
    key, secret = "daybreak", secrets.token_hex()
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, spare_ports(len(names)), strict=True))
    command = [
        find_program("weed"), "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.peers=none",
        "-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0",
        "-filer.localSocket=filer.sock", "-s3", f"-s3.ip.bind={HOST}", "-s3.config=s3.json",
        "-s3.port.iceberg=0", "-s3.localSocket=s3.sock",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]  # fmt: skip
    variables = {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{ports['s3.port']}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }
    others = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    others["AWS_EC2_METADATA_DISABLED"] = "true"  # This applies to the server as well as the clients.
    with (
        running(command, folder / "weed.log", lambda: accepts(HOST, ports["s3.port"]), env=others),
        mock.patch.dict(os.environ, others | variables, clear=True),
    ):
        yield s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
