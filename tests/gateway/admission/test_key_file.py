"""Tests revoking keys, and who can read the key file."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from daybreak_core.errors import SetupError
from daybreak_core.key_file import hash_key, parse_key_file
from gateway.admission import tenants
from tests.gateway.admission.test_tenants import entry, make_key
from tests.gateway.scripted import ScriptedMesh

HEAD, ANN, BOB = "version = 1\n", entry("ann", "ann"), entry("bob", "bob")


def test_a_key_that_is_not_in_the_file_stops_working(folder, shared_redis, tmp_path, monkeypatch):
    def observe():
        answers = {
            key: mesh.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}) for key in keys
        }
        return [key for key in keys if answers[key].status_code == 200]

    monkeypatch.setattr(tenants, "RELOAD_SECONDS", 0)
    keys, path = ["ann", "bob"], tmp_path / "keys.toml"
    path.write_text(HEAD + ANN + BOB)
    commented = "".join(f"# {line}\n" for line in ANN.splitlines())
    with ScriptedMesh(folder, shared_redis, api_keys_file=path, api_key="operator") as mesh:
        for spoil, working in [
            (path.unlink, []),
            (lambda: path.write_text(""), []),
            (lambda: path.write_bytes(b"\xff\x00\xff"), []),
            (lambda: path.write_text("version =\n" + BOB), ["bob"]),
            (lambda: path.write_text(HEAD + commented + BOB + "\n[tenants.bob]\nshar = 1"), ["bob"]),
            (lambda: path.write_text(HEAD + ANN.replace("sha256", "sha") + BOB), ["bob"]),
        ]:
            spoil()
            assert observe() == working
            assert mesh.metric("api_keys_file_broken") == 1
            path.write_text(HEAD + ANN + BOB)
            assert mesh.metric("api_keys_file_broken") == 0
            assert observe() == keys


def test_the_hash_of_an_empty_key_is_refused(tmp_path):
    with pytest.raises(SetupError, match="empty key"):
        parse_key_file(HEAD + entry("", "ann"), tmp_path)


def test_a_new_key_file_is_private(tmp_path):
    make_key(path := tmp_path / "new" / "keys.toml")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.geteuid() != 0, reason="Needs root.")
def test_root_leaves_a_key_file_with_its_owner(tmp_path):
    make_key(path := tmp_path / "keys.toml")
    os.chown(path, 1000, 1001)
    path.chmod(0o640)
    make_key(path)
    assert (path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == (1000, 1001, 0o640)


# The script imports as root, since another user may be unable to read this checkout.
AS_USER_1000 = """
import encodings.utf_8_sig, os, pathlib, sys
from daybreak_cli.commands.key import key
os.setgroups([1001]), os.setgid(1000), os.setuid(1000)
key(pathlib.Path(sys.argv[1]))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="Needs root.")
@pytest.mark.parametrize("access", [(1002, 1001, 0o660), (1000, 1003, 0o640)], ids=["owner", "group"])
def test_a_user_adds_a_key_to_a_file_with_a_foreign_owner_or_group(access):
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 1000, 1000)
        (path := Path(folder) / "keys.toml").write_text(HEAD + ANN)
        os.chown(path, *access[:2])
        path.chmod(access[2])
        secret = subprocess.check_output([sys.executable, "-c", AS_USER_1000, path]).strip()
        assert path.read_text().startswith(HEAD + ANN) and hash_key(secret) in path.read_text()
        assert (path.stat().st_uid, path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == access
