"""Runs each example's pods as local processes: on the CPU, with a tiny model, and with fewer replicas."""

import json
import math
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from testkit.mesh.processes import daybreak, eventually
from testkit.programs import find_program
from tests.certificates import certify
from tests.e2e.models.test_kimi import image_question
from tests.operations.chart import NAMESPACE, helm, render
from tests.operations.pods import Cluster
from tests.operations.prometheus import Prometheus

pytestmark = pytest.mark.operations

ON_CPU = {"device": "cpu", "threads": 1, "max-model-len": 2048}


def tiny(folder):
    volume = {"persistentVolumeClaim": {"claimName": "models"}}
    return {"source": f"/models/{folder.name}", "name": "tiny", "volume": volume}


@pytest.fixture
def own_secrets(redis_url, tmp_path):
    """Return the Secrets that the examples with an external Redis refer to."""
    files = zip(("ca.crt", "tls.crt", "tls.key"), certify(tmp_path / "authority"), strict=True)
    return {
        "daybreak-mesh": {"mesh-token": b"token", "api-key": b"key\n", "redis-url": redis_url.encode()},
        "daybreak-mesh-tls": {key: path.read_bytes() for key, path in files},
    }


def client(cluster, release, key):
    cluster.wait_until_ready()
    url = f"http://{cluster.pods[f'{release}-gateway'][0].endpoint('http')}"
    headers = {"authorization": f"Bearer {key}"}
    return cluster.enter_context(httpx.Client(base_url=url, headers=headers, timeout=200, trust_env=False))


def services(http):
    return http.get("/admin/status").raise_for_status().json()["services"]


def stream(http, length, on_first=lambda: None):
    body = {"prompt": "Hello", "max_tokens": length, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    tokens = []
    with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        for line in filter(None, response.raise_for_status().iter_lines()):
            if line != "data: [DONE]":
                if not tokens:
                    on_first()
                tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
    assert (line, len(tokens)) == ("data: [DONE]", length)
    return tokens


def ask_about_an_image(http):
    response = http.post("/v1/chat/completions", json={"messages": image_question(), "max_tokens": 4})
    assert response.status_code == 200, response.text
    assert response.headers["x-daybreak-route"] == "split"


def watch(cluster, folder):
    """Return a Prometheus that scrapes the pods, and labels series as the chart's PodMonitor does."""
    targets = [
        {
            "targets": [pod.endpoint("metrics")],
            "labels": {"namespace": NAMESPACE, "daybreak_workload": pod.labels["daybreak/workload"]},
        }
        for pods in cluster.pods.values()
        for pod in pods
    ]
    return Prometheus(folder, targets)


def measure(prometheus, trigger):
    """Return the single number that a KEDA trigger's query gives, or -1 if it gives no series."""
    [(_, value)] = prometheus.query(trigger["metadata"]["query"]) or [({}, -1)]
    assert math.isfinite(value)
    return value


def test_the_cluster_example_with_a_worker_on_two_hosts(checkpoint, own_secrets, tmp_path):
    folder = checkpoint("kimi_k31")
    key = daybreak("key", tmp_path / "keys.toml", "--admin").stdout.strip()
    own_secrets["daybreak-keys"] = {"keys.toml": (tmp_path / "keys.toml").read_bytes()}
    parallelism = "--tensor-parallel-size=2", "--enable-expert-parallel"
    packed = tmp_path / "node" / "daybreak"
    daybreak(
        "serve", folder, "--prepare-only", "--role=decode", "--cache-dir", packed, *parallelism
    ).check_returncode()

    alone = dict.fromkeys(("nnodes", "tensor-parallel-size", "pipeline-parallel-size"), 1)
    both = {"autoscaling": {"queue": 1, "latency": 1}}
    values = {
        "model": tiny(folder),
        "options": ON_CPU,
        "pods": {"cache": {"hostPath": {"path": "/node"}}},
        "gateway": {"options": {"route": "split"}},
        "vision": both,
        "prefill": {"options": alone | {"enable-expert-parallel": False, "max-num-batched-tokens": 512}}
        | both,
        "decode": {"options": {"nnodes": 2, "tensor-parallel-size": 2, "data-parallel-size": 1}} | both,
        "kvstore": {
            "options": {"kv-store-memory-bytes": "64M", "kv-disk-bytes": "64M"},
            "autoscaling": {"maxReplicas": 4, "queue": 1},
        },
    }
    objects = render("ascend-cluster", values)
    triggers = [trigger for each in objects.values() for trigger in each.get("spec", {}).get("triggers", ())]
    assert len(triggers) == 8
    with Cluster(tmp_path, own_secrets, {"models": folder.parent}) as cluster:
        cluster.apply(objects)
        prometheus = cluster.enter_context(watch(cluster, tmp_path))
        http = client(cluster, "db", key)
        eventually(lambda: [each["state"] for each in services(http)] == ["ready"] * 5)
        group = cluster.pods["db-decode"]
        assert ["Quantizing" in pod.output for pod in (*cluster.pods["db-prefill"], *group)] == [
            True,
            False,
            False,
        ]

        eventually(lambda: len(prometheus.query("daybreak_ready == 1")) == 5)
        eventually(lambda: prometheus.query("rate(daybreak_request_queue_time_seconds_count[2m]) == 0"))
        assert all(measure(prometheus, trigger) <= 0 for trigger in triggers)
        ask_about_an_image(http)
        expected = stream(http, 60)
        eventually(lambda: all(measure(prometheus, trigger) >= 0 for trigger in triggers))

        # LeaderWorkerSet may delete a group's pods all at once, and in any order.
        assert stream(http, 60, on_first=lambda: [pod.delete() for pod in reversed(group)]) == expected
        assert [pod.process.wait(60) for pod in group] == [0, 0]


@pytest.mark.long
def test_the_edge_and_cloud_examples_form_one_mesh(checkpoint, own_secrets, tmp_path):
    folder = checkpoint("kimi_k31")
    values = {"model": tiny(folder), "options": ON_CPU}
    with Cluster(tmp_path, own_secrets, {"models": folder.parent}) as cluster:
        cluster.apply(render("cloud", values, "cloud"))
        cluster.apply(render("edge", values | {"gateway": {"options": {"route": "split"}}}, "shop"))
        assert cluster.pods.keys() == {"cloud-vision", "cloud-prefill", "shop-gateway", "shop-decode"}
        http = client(cluster, "shop", "key")
        eventually(lambda: [each["state"] for each in services(http)] == ["ready"] * 4)
        ask_about_an_image(http)
        assert services(http)[-1]["kv_bytes_received"] > 0


@pytest.fixture(scope="module")
def one_server(checkpoint, tmp_path_factory):
    """Run the one-server example, and yield its values, the cluster and an HTTP client."""
    folder = checkpoint("llama")
    values = {
        "model": tiny(folder),
        "options": ON_CPU,
        "decode": {"options": {"max-num-seqs": 2}, "autoscaling": {"maxReplicas": 2, "queue": 3}},
        "monitoring": {"prometheusUrl": "http://prometheus:9090"},
    }
    with Cluster(tmp_path_factory.mktemp("node"), claims={"models": folder.parent}) as cluster:
        cluster.apply(render("one-server", values))
        yield values, cluster, client(cluster, "db", cluster.secrets["db"]["api-key"].decode())


def test_a_burst_triggers_scaling_and_the_new_worker_takes_load_and_drains(one_server, tmp_path):
    (values, cluster, http), clients, length = one_server, 6, 1000
    (trigger,) = render("one-server", values)["ScaledObject", "db-decode"]["spec"]["triggers"]
    threshold, done = float(trigger["metadata"]["threshold"]), threading.Event()

    def keep_asking(_):
        replies = []
        while not done.is_set():
            replies.append(stream(http, length))
        return replies

    def is_busy(pod):
        found = [each for each in services(http) if each["pid"] == pod.process.pid]
        return found and found[0].get("running") and found[0].get("decoded_tokens", 0) > length

    with watch(cluster, tmp_path) as prometheus, ThreadPoolExecutor(clients) as threads:
        expected = stream(http, length)
        eventually(lambda: measure(prometheus, trigger) == 0)
        try:
            replies = threads.map(keep_asking, range(clients))
            # The worker runs only two requests at once, so the rest wait at the gateway.
            load = eventually(lambda: (value := measure(prometheus, trigger)) > threshold and value)
            (added,) = cluster.add_replica("db-decode")
            added.wait_until_ready()
            eventually(lambda: is_busy(added), seconds=120)
            added.delete()
            assert added.process.wait(120) == 0
        finally:
            done.set()
        replies = [reply for each in replies for reply in each]
        assert len(replies) >= clients
        assert all(reply == expected for reply in replies)
        eventually(lambda: measure(prometheus, trigger) == 0)
        assert prometheus.query('sum(daybreak_failovers_total{reason!="turned_away"})') == [({}, 0)]
        [(_, moved)] = prometheus.query("daybreak_migrations_total")
        print(f"The query gave {load} against {threshold}. Of {len(replies)} streams, {moved} moved.")


def revision(http):
    response = http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1})
    return response.raise_for_status().headers["x-daybreak-revision"]


def test_a_promotion_outlasts_every_pod_until_helm_rolls_it_back(checkpoint, kubectl, kubeconfig, tmp_path):
    folder = checkpoint("llama")
    second = {"name": "v2", "options": {"quantization": "w4a16"}}
    values = {"model": tiny(folder), "options": ON_CPU, "prefill": {"replicas": 0}}
    with_second = values | {"revisions": [{"name": "default"}, second]}
    release = "--kubeconfig", kubeconfig, "--namespace", NAMESPACE, "db"

    def new_pods(name):
        """Return a fresh cluster, in which Redis and every emptyDir start empty."""
        (tmp_path / name).mkdir()
        return Cluster(tmp_path / name, claims={"models": folder.parent}, kubectl=kubectl)

    def connect(cluster):
        key = cluster.secrets["db"]["api-key"].decode()
        return client(cluster, "db", key), key

    def saved():
        return kubectl("get", "configmap", "db-promotions", "--namespace", NAMESPACE, "-o", "yaml").stdout

    helm("install", *release, values=values)
    helm("upgrade", *release, values=with_second)
    with new_pods("first") as cluster:
        cluster.apply(render(values=with_second))
        http, key = connect(cluster)
        eventually(lambda: [each["state"] for each in services(http)] == ["ready"] * 3)
        assert revision(http) == "default"
        rollout = daybreak("rollout", "v2", "--force", "--url", http.base_url, "--api-key", key)
        assert rollout.returncode == 0, rollout.stderr
        assert revision(http) == "v2"
        eventually(lambda: '"stable":"v2"' in saved())
    helm("upgrade", *release, values=with_second)
    with new_pods("second") as cluster:
        cluster.apply(render(values=with_second))
        http, _ = connect(cluster)
        assert revision(http) == "v2"
        # No volume is updated here, so the gateway can learn of this only from the API server.
        subprocess.run([find_program("helm"), "rollback", *release, "1"], check=True)
        cluster.pods["db-decode-v2"][0].delete()
        eventually(lambda: '"stable":"default"' in saved())
        assert revision(http) == "default"
