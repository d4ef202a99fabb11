"""Tests how flags, the environment and the config file become `Settings`."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
from typer.testing import CliRunner

from daybreak_cli.launcher.configuration import resolve
from daybreak_cli.launcher.flags import FLAGS
from daybreak_cli.main import app
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings, Speculation
from daybreak_core.settings.serialization import decode_settings, encode_settings
from scripts.generate_settings import generated_files

CONFIG = (
    'served-model-name = "modèle"\n\nmax_num_seqs = 3\nenforce-eager = true\n[hf-overrides]\nrope_theta = 5\n'
)
REDIS = {"redis": "redis://redis.invalid"}


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "daybreak.toml").write_bytes(text.encode(encoding))
        return str(tmp_path / "daybreak.toml")

    return write


def test_every_setting_has_a_flag_and_every_public_flag_is_documented():
    assert {field.name for field in fields(Settings)} == set(FLAGS)
    page = (Path(__file__).parents[3] / "docs" / "configuration.md").read_text()
    assert [
        flag.spelling for flag in FLAGS.values() if not flag.hidden and f"`{flag.spelling}" not in page
    ] == []


def test_the_reference_tables_and_the_helm_schema_are_up_to_date():
    assert not [path for path, text in generated_files().items() if path.read_text() != text], (
        "Run `make settings`."
    )


def test_the_help_has_every_public_flag_and_no_markdown():
    text = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "300"}).output
    shown = set(re.findall(r"^\W+?(--[a-z-]+) ", text, re.MULTILINE)) - {"--config", "--help"}
    assert shown | {"MODEL"} == {flag.spelling for flag in FLAGS.values() if not flag.hidden}
    assert ".md" not in text and "`" not in text


def test_settings_built_in_code_ignore_the_environment(monkeypatch):
    monkeypatch.setenv("DAYBREAK_PORT", "1")
    assert Settings("owner/name") == Settings(model="owner/name", port=8000)


def test_secrets_stay_out_of_the_repr():
    names = ("api_key", "launcher_key", "redis", "mesh_token")
    assert "hunter2" not in repr(Settings(**dict.fromkeys(names, "hunter2")))


def test_flags_beat_the_environment_which_beats_the_file(config):
    path = config("port = 1\nthreads = 1\ndecode = 7")
    environment = {"DAYBREAK_PORT": "2", "DAYBREAK_THREADS": "2", "DAYBREAK_CONFIG": path}
    assert resolve({"port": "3", "threads": None}, None, environment) == Settings(port=3, threads=2, decode=7)


@pytest.mark.parametrize(
    ("flags", "variable", "expected"),
    [
        ([], "", None),
        ([], "true", True),
        ([], "false", False),
        (["--async-scheduling"], "false", True),
        (["--no-async-scheduling"], "true", False),
    ],
)
def test_a_switch_with_no_fixed_default_can_be_turned_on_and_off(monkeypatch, flags, variable, expected):
    started = []
    monkeypatch.setattr("daybreak_cli.launcher.startup.start", started.append)
    monkeypatch.setattr("daybreak_cli.commands.serve.signal.signal", lambda *_: None)
    monkeypatch.setattr("daybreak_cli.commands.serve.configure_logging", lambda *_: None)
    CliRunner().invoke(app, ["serve", *flags], env={"DAYBREAK_ASYNC_SCHEDULING": variable})
    assert [settings.async_scheduling for settings in started] == [expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_however_it_was_saved(config, encoding, newline):
    assert resolve({}, config(CONFIG.replace("\n", newline), encoding), {}) == Settings(
        served_model_name="modèle", max_num_seqs=3, enforce_eager=True, hf_overrides={"rope_theta": 5}
    )


def test_paths_in_a_file_are_relative_to_it(config, tmp_path):
    (tmp_path / "weights").mkdir()
    settings = resolve({}, config('model = "weights"\ncache-dir = "cache"'), {})
    assert (settings.model, settings.cache_dir) == (str(tmp_path / "weights"), tmp_path / "cache")
    assert resolve({}, config('model = "owner/name"'), {}).model == "owner/name"


def test_what_kubernetes_puts_in_the_environment_does_no_harm():
    environment = {
        "DAYBREAK_PORT": "tcp://10.0.0.1:8000",
        "DAYBREAK_GRPC_PORT": "tcp://10.0.0.1:50051",
        "DAYBREAK_SERVICE_HOST": "10.0.0.1",
        "DAYBREAK_THREADS": "",
        "DAYBREAK_API_KEY": "key\n",
        "DAYBREAK_INSECURE": "false",
    }
    assert resolve({}, None, environment) == Settings(api_key="key")


def test_sizes_take_vllms_suffixes():
    settings = resolve({"max_model_len": "2k", "kv_cache_memory_bytes": "1.5G"}, None, {})
    assert (settings.max_model_len, settings.kv_cache_memory_bytes) == (2000, 3 << 29)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"port": "http"}, "--port is 'http': it must be a valid integer"),
        ({"port": "65536"}, "less than or equal to 65535"),
        ({"decode": "0"}, "--decode is '0'"),
        ({"threads": "-1"}, "--threads is '-1'"),
        ({"quantization": "awq"}, "'w8a8', 'w4a16', 'w4a8', 'none' or 'ascend'"),
        ({"kv_cache_dtype": "fp8"}, "it must be 'auto' or 'int8'"),
        ({"kv_replicas": "2"}, "--kv-replicas is for one service"),
        ({"role": "decode"}, "--role needs --redis"),
        ({"hf_overrides": "[1]"}, "JSON object"),
        ({"hf_overrides": "{rope"}, "JSON object"),
        ({"chat_template": "absent.jinja"}, "no such file"),
        ({"cache_dir": f"{__file__}/cache"}, "a file is in the way"),
        ({"api_key": ""}, "--api-key is empty"),
        ({"api_key": "two words"}, "--api-key is not valid"),
        ({"listen": "127.0.0.1:7000"}, "--listen is for one service"),
    ],
)
def test_a_bad_flag_is_named(options, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        resolve(options, None, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quantisation = 'none'", "Did you mean quantization"),
        ("[serve]\nport = 1", "outside any"),
        ("port = true", r"port in .*daybreak.toml is True"),
        ("port: 8000", "not valid TOML.*line 1"),
        ("grpc-port = 1\ngrpc_port = 2", "twice"),
    ],
)
def test_a_bad_file_is_explained(config, text, message):
    with pytest.raises(SetupError, match=message):
        resolve({}, config(text), {})


def test_flags_with_no_effect_get_a_notice(caplog):
    options = REDIS | {
        "role": "decode",
        "port": "1",
        "trust_remote_code": True,
        "enable_auto_tool_choice": True,
    }
    resolve(options, None, {"DAYBREAK_API_KEY": "shared"})
    assert [message.split()[0] for message in caplog.messages] == [
        "--port",
        "--trust-remote-code",
        "--enable-auto-tool-choice",
    ]


@pytest.mark.parametrize(
    "settings",
    [
        Settings(chat_template=Path("/a\nb"), hf_overrides={"x": {"y": [1.5]}}, mesh_token="é", port=1),
        Settings(speculative_config=Speculation(4, 1, 3), allowed_hosts=("a", "b"), mesh_token=""),
        Settings(model="/not-utf-8-\udcff", cache_dir=Path("/not-utf-8-\udcff")),
    ],
)
def test_settings_reach_a_child_unchanged(settings):
    [line] = encode_settings(settings).splitlines()
    assert decode_settings(line) == settings
