"""A real Kubernetes API, shared by the tests of the chart."""

import os
import subprocess

import pytest
import yaml

from testkit.mesh.processes import eventually
from testkit.programs import find_program
from tests.operations.servers import kubernetes_api

CUSTOM_KINDS = {
    "LeaderWorkerSet": ("leaderworkerset.x-k8s.io", "v1"),
    "ScaledObject": ("keda.sh", "v1alpha1"),
    "PodMonitor": ("monitoring.coreos.com", "v1"),
    "PrometheusRule": ("monitoring.coreos.com", "v1"),
}


def stand_in(kind, group, version):
    """A definition that takes any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    with kubernetes_api(tmp_path_factory.mktemp("kubernetes")) as path:
        yield path


@pytest.fixture(scope="module")
def kubectl(kubeconfig):
    """CRD_FOLDER may name a folder with the projects' own definitions of the custom kinds."""

    def run(*arguments, objects=()):
        command = [find_program("kubectl"), "--kubeconfig", kubeconfig, "--cache-dir", kubeconfig.parent]
        text = yaml.safe_dump_all(objects)
        return subprocess.run([*command, *arguments], input=text, capture_output=True, text=True)

    stand_ins = [stand_in(kind, *place) for kind, place in CUSTOM_KINDS.items()]
    run("create", "-f", os.environ.get("CRD_FOLDER", "-"), objects=stand_ins).check_returncode()
    eventually(lambda: run("get", ",".join(CUSTOM_KINDS)).returncode == 0)
    run("create", "namespace", "serving").check_returncode()
    return run
