"""Runs a chart's pods as local processes, standing in for the kubelet, the DNS and LeaderWorkerSet.

Each pod has a loopback address of its own, so its ports are the rendered ones. Its arguments and variables
are the rendered ones too, except that a mount path becomes a local folder, a Service's name becomes its pod's
address, and 0.0.0.0 becomes the pod's own address.
"""

import base64
import contextlib
import itertools
import json
import random
import re
import signal
import subprocess

import httpx

from daybreak_cli.launcher.private_redis import find_server
from testkit.mesh.processes import Server, eventually
from tests.operations.chart import NAMESPACE, pod_templates
from tests.operations.servers import accepts, running


def expand(text, variables):
    """Expand variables in `text` as the kubelet does: $(NAME) is an earlier variable, and $$ is $."""
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text
    )


def loopback_addresses():
    """Return loopback addresses from a random range, since another run may use the same ports."""
    network = f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(256)}"
    return (f"{network}.{host}" for host in itertools.count(1))


class Pod(Server):
    """Runs one pod's container as a `daybreak serve` process, with the pod's probes and preStop hook."""

    def __init__(self, template, address, arguments, variables):
        assert arguments[0] == "serve"
        super().__init__(*arguments[1:], **variables)
        self.labels, self.address = template["metadata"]["labels"], address
        (self._container,) = template["spec"]["containers"]

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)  # SIGINT skips the drain, which no client needs.
        super().__exit__()

    def endpoint(self, name):
        (port,) = (port["containerPort"] for port in self._container["ports"] if port["name"] == name)
        return f"{self.address}:{port}"

    def passes(self, probe):
        assert self.process.poll() is None, self.output
        check = self._container[probe]["httpGet"]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(
                f"http://{self.endpoint(check['port'])}{check['path']}", trust_env=False
            ).is_success
        return False

    def wait_until_ready(self):
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            eventually(lambda probe=probe: self.passes(probe), seconds=200)

    def delete(self):
        if hook := self._container.get("lifecycle", {}).get("preStop"):
            subprocess.run(hook["exec"]["command"], check=True)
        self.process.terminate()


class Cluster(contextlib.ExitStack):
    """Runs rendered workloads as local processes, and stops them on exit.

    `secrets` holds each Secret's bytes by key, and `claims` each PersistentVolumeClaim's folder.

    With `kubectl`, projected volumes are filled from its API server, and pods are given that server's
    address. Without it they stay empty, so no pod has a token.
    """

    def __init__(self, folder, secrets=None, claims=None, kubectl=None):
        super().__init__()
        self._kubectl = kubectl
        self.secrets, self._claims, self._folder = dict(secrets or {}), claims or {}, folder
        self.pods = {}  # By workload.
        self._workloads, self._names, self._addresses = {}, {}, loopback_addresses()

    def apply(self, objects):
        """Start one replica of each workload that is new, whatever number it asks for."""
        for (kind, name), each in objects.items():
            if kind == "Secret":
                self.secrets.setdefault(
                    name, {key: base64.b64decode(data) for key, data in each["data"].items()}
                )
        new = {name: each for (_, name), each in objects.items() if pod_templates(each)}
        new = {name: each for name, each in new.items() if name not in self._workloads}
        self._workloads |= new
        for name in sorted(new, key=lambda name: not name.endswith("-redis")):
            if name.endswith("-redis"):
                self._start_redis(*pod_templates(new[name]), objects["Service", name])
            else:
                self.add_replica(name)

    def add_replica(self, name):
        templates = pod_templates(self._workloads[name])
        addresses = [next(self._addresses) for _ in templates]
        pods = []
        for index, (template, address) in enumerate(zip(templates, addresses, strict=True)):
            injected = {"LWS_LEADER_ADDRESS": addresses[0], "LWS_WORKER_INDEX": str(index)}
            arguments, variables = self._resolve(template, address, injected if len(templates) > 1 else {})
            pods.append(self.enter_context(Pod(template, address, arguments, variables)))
        self.pods.setdefault(name, []).extend(pods)
        return pods

    def wait_until_ready(self):
        for pod in itertools.chain(*self.pods.values()):
            pod.wait_until_ready()

    def _start_redis(self, template, service):
        assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
        assert template["spec"]["containers"][0]["command"] == ["redis-server"]
        address = self._names[service["metadata"]["name"]] = next(self._addresses)
        command = [find_server(), *self._resolve(template, address, {})[0]]
        port = service["spec"]["ports"][0]["port"]
        self.enter_context(running(command, self._folder / f"{address}.log", lambda: accepts(address, port)))

    def _resolve(self, template, address, variables):
        """Create a pod's volumes, and return its arguments and variables with local paths and addresses."""
        (container,) = template["spec"]["containers"]
        volumes = {volume["name"]: volume for volume in template["spec"].get("volumes", ())}
        mounts = {
            mount["mountPath"]: self._volume(volumes.get(mount["name"], {}), f"{address}-{mount['name']}")
            for mount in container.get("volumeMounts", ())
        }
        for mount in container.get("volumeMounts", ()):
            if self._kubectl and (projected := volumes.get(mount["name"], {}).get("projected")):
                variables |= self._project(projected, template["spec"], mounts[mount["mountPath"]])

        def local(text):
            text = re.sub(r"(?<=@)[\w-]+(?=:)", lambda name: self._names.get(name[0], name[0]), text)
            for path, folder in mounts.items():
                text, count = re.subn(rf"(^|=){path}(?=/|$)", rf"\g<1>{folder}", text)
                if count:
                    break
            return text.replace("0.0.0.0", address)

        for entry in container["env"]:
            match entry:
                case {"value": text}:
                    value = expand(text, variables)
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    value = address
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    value = self.secrets[name][key].decode()
                case _:
                    raise NotImplementedError(entry)
            variables[entry["name"]] = value
        arguments = [local(expand(argument, variables)) for argument in container["args"]]
        return arguments, {name: local(value) for name, value in variables.items()}

    def _project(self, volume, pod_spec, folder):
        """Fill a projected volume, and return the variables by which a pod finds the API server."""

        def ask(*arguments):
            result = self._kubectl(*arguments, "--namespace", NAMESPACE)
            assert result.returncode == 0, result.stderr
            return result.stdout

        (api,) = json.loads(ask("config", "view", "--flatten", "-o", "json"))["clusters"]
        authority = base64.b64decode(api["cluster"]["certificate-authority-data"]).decode()
        for source in volume["sources"]:
            match source:
                case {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": path}]}}:
                    files = {path: authority}
                case {"configMap": {"name": name}}:
                    files = json.loads(ask("get", "configmap", name, "-o", "json"))["data"]
                case {"serviceAccountToken": {"path": path}}:
                    files = {path: ask("create", "token", pod_spec["serviceAccountName"]).strip()}
                case {"downwardAPI": {"items": [{"path": path, "fieldRef": field}]}}:
                    files = {path: {"metadata.namespace": NAMESPACE}[field["fieldPath"]]}
                case _:
                    raise NotImplementedError(source)
            for path, text in files.items():
                (folder / path).write_text(text)
        url = httpx.URL(api["cluster"]["server"])
        return {"KUBERNETES_SERVICE_HOST": url.host, "KUBERNETES_SERVICE_PORT": str(url.port)}

    def _volume(self, volume, own_name):
        if claim := volume.get("persistentVolumeClaim"):
            return self._claims[claim["claimName"]]
        folder = self._folder / (volume["hostPath"]["path"].lstrip("/") if "hostPath" in volume else own_name)
        folder.mkdir(parents=True, exist_ok=True)
        if secret := volume.get("secret"):
            for key, data in self.secrets[secret["secretName"]].items():
                (folder / key).write_bytes(data)
        return folder
