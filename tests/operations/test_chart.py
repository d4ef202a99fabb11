"""Checks what the chart renders, and that a real Kubernetes API server accepts it."""

import json

import pytest
import yaml

from daybreak_cli.launcher.flags import FLAGS
from testkit.mesh.processes import daybreak, eventually
from tests.operations.chart import CHART, DEPLOY, EXAMPLES, HelmError, helm, pod_templates, render
from tests.operations.pods import expand

pytestmark = pytest.mark.operations

DECIDED_BY_THE_CHART = {
    "MODEL", "--served-model-name", "--revision-name", "--role", "--prefill", "--decode", "--prepare-only",
    "--listen", "--advertise", "--port", "--grpc-port", "--metrics-port", "--node-rank", "--master-addr",
    "--redis", "--mesh-token", "--mesh-ca", "--mesh-certfile", "--mesh-keyfile", "--revision",
    "--api-key", "--api-keys-file", "--ssl-certfile", "--ssl-keyfile", "--join",
}  # fmt: skip
CANARY = {
    "model": {"name": "granite"},
    "revisions": [
        {"name": "default"},
        {"name": "v2", "model": {"source": "s3://b/v2"}, "prefill": {"replicas": 0}},
    ],
}


def dry_run(kubectl, objects):
    """Have the API server validate the objects without creating them, and return kubectl's result.

    A LeaderWorkerSet's pod templates are also sent by themselves, since its custom definition checks less.
    """
    pods = [
        {
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "metadata": {"generateName": "pod-"},
            "template": template,
        }
        for each in objects.values()
        if each["kind"] == "LeaderWorkerSet"
        for template in pod_templates(each)[:2]
    ]
    arguments = "create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"
    return kubectl(*arguments, objects=[*objects.values(), *pods])


def container(objects, kind, name):
    return pod_templates(objects[kind, name])[0]["spec"]["containers"][0]


def variables(container):
    return {entry["name"]: expand(entry["value"], {}) for entry in container["env"] if "value" in entry}


@pytest.mark.parametrize("example", [None, *EXAMPLES])
def test_the_api_server_accepts_each_example(kubectl, kubeconfig, example):
    result = dry_run(kubectl, render(example))
    assert result.returncode == 0, result.stderr
    helm("install", "--kubeconfig", kubeconfig, example or "plain", example=example)


def test_the_api_server_accepts_what_daybreak_plan_writes(kubectl, checkpoint, tmp_path):
    flags = "--hardware=ascend-a2", "--request-rate=10", "--images=1", "--helm-values", tmp_path / "plan.yaml"
    plan = daybreak("plan", checkpoint("idefics3"), *flags)
    assert plan.returncode == 0, plan.stderr
    values = yaml.safe_load((tmp_path / "plan.yaml").read_text())
    values["model"]["volume"] = {"persistentVolumeClaim": {"claimName": "models"}}
    objects = render(values=values)
    assert dry_run(kubectl, objects).returncode == 0
    assert container(objects, "Deployment", "db-vision")["resources"]["limits"]["huawei.com/Ascend910"] == 1


def test_a_gateway_pod_can_have_several_api_servers():
    objects = render(values={"gateway": {"options": {"api-server-count": 4}}})
    assert "--api-server-count=4" in container(objects, "Deployment", "db-gateway")["args"]
    with pytest.raises(HelmError, match="api-server-count"):
        render(values={"gateway": {"options": {"api-server-count": 0}}})


def test_the_api_server_refuses_a_misspelt_field(kubectl):
    objects = render("ascend-cluster")
    container(objects, "LeaderWorkerSet", "db-decode")["readynessProbe"] = {}
    assert "readynessProbe" in dry_run(kubectl, objects).stderr


def test_the_default_pods_meet_the_restricted_standard(kubectl, kubeconfig):
    kubectl("create", "namespace", "strict").check_returncode()
    kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted").check_returncode()

    def warnings(example):
        objects = [
            each | {"metadata": each["metadata"] | {"namespace": "strict"}}
            for each in render(example).values()
        ]
        return kubectl("create", "--dry-run=server", "-f", "-", objects=objects).stderr

    assert warnings(None) == ""
    assert "hostPath" in warnings("one-server")


def test_adding_a_revision_keeps_the_secrets_and_restarts_nothing(kubectl, kubeconfig):
    def stored():
        found = kubectl("get", "secrets,deployments", "-l", "app.kubernetes.io/instance=up", "-o", "json")
        items = json.loads(found.stdout)["items"]
        return {each["metadata"]["name"]: each.get("data") or each["spec"] for each in items}

    helm("install", "--kubeconfig", kubeconfig, "up", values={"model": CANARY["model"]})
    before = stored()
    helm("upgrade", "--kubeconfig", kubeconfig, "up", values=CANARY)
    after = stored()
    canary = after.pop("up-decode-v2")["template"]["spec"]["containers"][0]
    assert after == before
    assert len(set(before["up"].values())) == 3
    assert "--revision-name=v2" in canary["args"]
    assert (variables(canary)["DAYBREAK_MODEL"], variables(canary)["DAYBREAK_SERVED_MODEL_NAME"]) == (
        "s3://b/v2",
        "granite",
    )


def test_only_gateways_have_a_token_and_it_patches_only_their_config_map(kubectl, kubeconfig):
    def may(account, *action):
        user = f"system:serviceaccount:default:{account}"
        return kubectl("auth", "can-i", *action, "--as", user).stdout.strip() == "yes"

    helm("install", "--kubeconfig", kubeconfig, "roles")
    eventually(lambda: may("roles-gateway", "patch", "configmap/roles-promotions"))
    assert not may("default", "patch", "configmap/roles-promotions")
    assert not may("roles-gateway", "patch", "configmap/other")
    assert not may("roles-gateway", "get", "configmap/other")
    assert not may("roles-gateway", "get", "secret/roles")
    for values, with_token in (({}, ["db-gateway"]), ({"promotions": {"enabled": False}}, [])):
        pods = {name: pod for (_, name), each in render(values=values).items() for pod in pod_templates(each)}
        assert [name for name, pod in pods.items() if "serviceAccountToken" in json.dumps(pod)] == with_token
        assert not any(pod["spec"]["automountServiceAccountToken"] for pod in pods.values())


def test_an_upgrade_may_reuse_the_values_of_0_1_0():
    """`--reuse-values` keeps the old chart's defaults. Nulls imitate that by removing the newer ones."""
    values = {"secrets": {"existing": "mesh"}}
    added = {"promotions": None, "model": {"revision": None}}
    assert render(values=values | added) == render(values=values)


@pytest.mark.parametrize("may_write", [True, False])
def test_gateways_are_told_the_revisions_of_each_model(may_write):
    name = 'a "b" <é>'
    entries = [{"name": "v2"}, {"name": "small", "model": {"name": name}}, {"name": "v1"}]
    values = {"model": {"source": "a/b"}, "revisions": entries, "promotions": {"enabled": may_write}}
    objects = render(values=values)
    listed = json.loads(objects["ConfigMap", "db-promotions"]["data"]["revisions.json"])
    assert listed == {"a/b": ["v2", "v1"], name: ["small"]}
    assert "--promotions-config-map=/promotions" in container(objects, "Deployment", "db-gateway")["args"]
    assert bool({"Role", "RoleBinding", "ServiceAccount"} & {kind for kind, _ in objects}) == may_write


def test_the_role_goes_to_a_given_service_account():
    objects = render(values={"serviceAccountName": "bucket-reader"})
    assert objects["RoleBinding", "db-promotions"]["subjects"][0]["name"] == "bucket-reader"
    assert (
        pod_templates(objects["Deployment", "db-gateway"])[0]["spec"]["serviceAccountName"] == "bucket-reader"
    )
    assert "ServiceAccount" not in {kind for kind, _ in objects}


def test_an_upgrade_keeps_the_replica_count_of_an_autoscaled_role(kubectl, kubeconfig):
    values = {"decode": {"replicas": 3}, "monitoring": {"prometheusUrl": "http://prometheus"}}
    helm("install", "--kubeconfig", kubeconfig, "auto", values=values)
    values["decode"]["autoscaling"] = {"maxReplicas": 8, "queue": 1}

    def upgraded():
        helm("upgrade", "--kubeconfig", kubeconfig, "auto", values=values)
        return kubectl("get", "deployment/auto-decode", "-o", "jsonpath={.spec.replicas}").stdout

    assert [upgraded(), upgraded()] == ["3", "3"]
    kubectl("scale", "deployment/auto-decode", "--replicas=6").check_returncode()
    assert upgraded() == "6"


def test_layers_add_to_lists_and_replace_the_cache(kubectl):
    team, spot = ({"key": key, "operator": "Exists"} for key in ("team", "spot"))
    authority = {
        "volumes": [{"name": "authority", "configMap": {"name": "authority"}}],
        "volumeMounts": [{"name": "authority", "mountPath": "/authority"}],
    }
    values = {
        "pods": {"tolerations": [team], "labels": {"team": "ai"}, **authority},
        "vision": {"options": {"device": "cuda"}, "tolerations": [team, spot]},
        "decode": {"cache": {"emptyDir": {}}},
        "redis": {"enabled": True, "tolerations": [spot]},
    }
    objects = render("ascend-cluster", values)
    assert dry_run(kubectl, objects).returncode == 0
    (vision,), (redis,) = (pod_templates(objects["Deployment", name]) for name in ("db-vision", "db-redis"))
    assert [each["key"] for each in vision["spec"]["tolerations"]] == ["team", "nvidia.com/gpu", "spot"]
    assert (redis["spec"]["tolerations"], redis["metadata"]["labels"]["team"]) == ([team, spot], "ai")
    decode = pod_templates(objects["LeaderWorkerSet", "db-decode"])[0]["spec"]
    volumes = {volume.pop("name"): volume for volume in decode["volumes"]}
    assert volumes["cache"] == {"emptyDir": {}}
    assert volumes["models"] == {"persistentVolumeClaim": {"claimName": "models", "readOnly": True}}
    assert {"authority", "hccn"} <= volumes.keys()


def test_a_hub_revision_is_pinned_for_its_own_source_only():
    entries = [
        {"name": "default"},
        {"name": "newer", "model": {"revision": "def456"}},
        {"name": "bucket", "model": {"source": "s3://b/v2"}},
    ]
    objects = render(values={"model": {"name": "chat", "revision": "abc123"}, "revisions": entries})
    assert [
        variables(container(objects, "Deployment", f"db-{name}")).get("DAYBREAK_REVISION")
        for name in ("gateway", "prefill", "decode", "decode-newer", "decode-bucket")
    ] == ["abc123", "abc123", "abc123", "def456", None]


def test_a_store_node_is_not_given_a_file_of_the_models_volume():
    objects = render("ascend-cluster", {"options": {"chat-template": "/models/chat.jinja"}})
    assert "DAYBREAK_CHAT_TEMPLATE" in variables(container(objects, "Deployment", "db-gateway"))
    assert "/models" not in json.dumps(objects["StatefulSet", "db-kvstore"])


def test_each_role_gets_its_own_kind_of_node():
    values = {
        "vision": {"options": {"device": "cuda"}},
        "devices": {"cuda": {"nodeSelector": {"pool": "gpu"}}},
    }
    objects = render("ascend-cluster", values)
    for kind, role, suffix, limits, node in (
        ("Deployment", "gateway", "cpu", None, "general"),
        ("StatefulSet", "kvstore", "cpu", None, "general"),
        ("Deployment", "vision", "cuda", {"nvidia.com/gpu": 1}, "gpu"),
        ("LeaderWorkerSet", "decode", "ascend", {"huawei.com/Ascend910": 8}, "dls-worker-node"),
    ):
        spec = pod_templates(objects[kind, f"db-{role}"])[-1]["spec"]
        assert spec["containers"][0]["image"] == f"registry.example.com/ai/daybreak:0.2.0-{suffix}"
        assert spec["containers"][0]["resources"].get("limits") == limits
        assert (list(spec["nodeSelector"].values()), spec["imagePullSecrets"]) == (
            [node],
            [{"name": "registry"}],
        )
        assert ("PodDisruptionBudget", f"db-{role}") in objects


def test_the_alert_rules_and_the_dashboard_are_shipped_as_they_are():
    objects, folder = render("ascend-cluster"), DEPLOY / "monitoring"
    assert objects["PrometheusRule", "db"]["spec"] == yaml.safe_load((folder / "alerts.yaml").read_text())
    assert objects["ConfigMap", "db-dashboard"]["data"] == {
        "daybreak.json": (folder / "dashboard.json").read_text()
    }


def test_only_a_workers_own_pods_reach_its_collectives():
    rules = render("ascend-cluster")["NetworkPolicy", "db-decode"]["spec"]["ingress"]
    assert rules[0]["ports"] == [{"port": 7500, "endPort": 7515}]  # Eight replicas, and a pod's eight ranks.
    assert [rule["from"] for rule in rules if "ports" not in rule] == [
        [{"podSelector": {"matchLabels": {"daybreak/workload": "db-decode"}}}]
    ]


def test_special_characters_in_values_are_not_interpreted(kubectl):
    text = 'a: "b" # {{ .Release.Name }} $(DAYBREAK_MESH_TOKEN) $$ \'\\\n---\n- <é> 🙂'
    values = {
        "model": {"source": text, "name": text},
        "options": {"hf-overrides": {"key": text}, "max-model-len": 10_000_000, "enforce-eager": True},
        "decode": {
            "options": {"zone": text, "insecure": True, "enforce-eager": False},
            "env": {"NOTE": text},
        },
        "pods": {"annotations": {"note": text}},
    }
    objects = render(values=values)
    assert dry_run(kubectl, objects).returncode == 0
    decode = container(objects, "Deployment", "db-decode")
    found = variables(decode)
    assert [found[name] for name in ("DAYBREAK_MODEL", "DAYBREAK_SERVED_MODEL_NAME", "NOTE")] == [text] * 3
    assert json.loads(found["DAYBREAK_HF_OVERRIDES"]) == {"key": text}
    assert found["DAYBREAK_MAX_MODEL_LEN"] == "10000000"
    assert expand(decode["args"][-1], {"DAYBREAK_MESH_TOKEN": "secret"}) == f"--zone={text}"
    assert ("eager" in json.dumps(decode["args"]), found["DAYBREAK_ENFORCE_EAGER"]) == (False, "false")
    assert variables(container(objects, "Deployment", "db-prefill"))["DAYBREAK_ENFORCE_EAGER"] == "true"
    assert pod_templates(objects["Deployment", "db-decode"])[0]["metadata"]["annotations"]["note"] == text


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"decoder": {}}, "decoder"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"options": {"max-num-seq": 2}}, "max-num-seq"),
        ({"options": {"api-key": "secret"}}, "api-key"),
        ({"options": {"quantization": "awq"}}, "quantization"),
        ({"options": {"max-num-seqs": 0}}, "max-num-seqs"),
        ({"options": {"nnodes": "two"}}, "nnodes"),
        ({"options": {"device": ""}}, "device"),
        ({"decode": {"options": {"nnodes": 2}}}, "does not divide"),
        ({"decode": {"autoscaling": {"maxReplicas": 2, "queue": 1}}}, "prometheusUrl"),
        ({"vision": {"autoscaling": {"maxReplicas": 2, "queue": 1}}}, "0 replicas"),
        ({"redis": {"enabled": False}}, "redis-url"),
        ({"pods": {"hostNetwork": True}}, "networkPolicy.peers"),
        ({"pods": {"labels": {"app.kubernetes.io/name": "mine"}}}, "labels/app.kubernetes.io"),
        ({"model": {"source": "/models/x"}}, "model.volume"),
        ({"model": {"source": "s3://key:secret@bucket/x"}}, "secrets.model"),
        ({"options": {"zone": "edge-shop"}}, "secrets.meshTls"),
        ({"options": {"zone": "eu"}}, "needs TLS to Redis"),
        ({"options": {"kv-transport": "mooncake"}}, "options.insecure"),
        ({"revisions": [{"name": "a"}, {"name": "a"}]}, "Two revisions"),
        ({"revisions": [{"name": 'a"}'}]}, "pattern"),
        ({"revisions": [{"name": "a" * 40}]}, "too long"),
        ({"revisions": CANARY["revisions"]}, "model.name"),
    ],
)
def test_a_mistake_stops_the_installation(values, message):
    with pytest.raises(HelmError, match=message):
        render(values=values)


def test_each_flag_is_an_option_unless_the_chart_decides_it():
    schema = json.loads((CHART / "values.schema.json").read_text())
    options = {f"--{name}" for name in schema["definitions"]["flags"]["properties"]}
    assert options == {flag.spelling for flag in FLAGS.values() if not flag.hidden} - DECIDED_BY_THE_CHART
