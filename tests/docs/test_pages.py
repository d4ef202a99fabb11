"""Checks every docs page without running its commands. tests/operations/test_guides.py runs some."""

import ast
import re
import shlex
from urllib.parse import unquote, urlsplit

import pytest
import typer

from daybreak_cli.launcher.flags import FLAGS
from daybreak_cli.main import app
from daybreak_core.architectures.registry import FAMILIES
from tests.docs.commands import ADD_A_MODEL, FOLLOWED, RULES, commands_of, files_written_by, rule_for
from tests.docs.pages import PAGES, ROOT, SHELLS, anchors, blocks, inline, links, shell_commands

COMMAND = typer.main.get_command(app)
CHOICES = {flag.spelling: flag.choices for flag in FLAGS.values() if flag.choices}


def accepts_value(option, name, value):
    """Return whether an option accepts a value. Only choices and bounded numbers are checked.

    A placeholder in capitals, or a shell variable, always passes.
    """
    if not re.fullmatch(r"-?[a-z0-9_.]+", value) or value == "...":
        return True
    if option.metavar == "NAME" and name in CHOICES:
        return value in CHOICES[name]
    try:
        if option.min is not None:
            option.process_value(typer.Context(COMMAND), value)
    except typer.BadParameter:
        return False
    return True


def fault_in(words):
    """Return why the real command would refuse the words after `daybreak`, or None if it would not.

    Required arguments may be left out.
    """
    command, positionals, words = COMMAND, 0, iter(words)
    for word in words:
        options = {name: each for each in command.params for name in (*each.opts, *each.secondary_opts)}
        name, has_value, value = word.partition("=")
        if word == "--":  # The rest are arguments, whatever they look like.
            positionals += len(list(words))
        elif word.startswith("-") and word not in ("-", "--help"):
            if name not in options:
                return f"`{command.name}` has no option {name}"
            if not options[name].is_flag:
                value = value if has_value else next(words, "")
                if not all(accepts_value(options[name], name, each) for each in value.split("|")):
                    return f"{name} does not take {value}"
        elif subcommands := getattr(command, "commands", None):
            if word not in (*subcommands, "--help"):
                return f"there is no command {word}"
            command = subcommands.get(word, command)
        elif word != "--help":
            positionals += 1
    counts = [each.nargs for each in command.params if each.param_type_name == "argument"]
    return "it has too many arguments" if -1 not in counts and positionals > sum(counts) else None


def daybreak_lines(line):
    """Return the arguments of each `daybreak` command in a shell line, without placeholders like OPTIONS."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars="&;<>()")
    lexer.whitespace_split, commands = True, [[]]
    for word in lexer:
        if re.fullmatch(r"[&;<>()]+|\|\|?", word):
            commands.append([])
        elif commands[-1] or not re.match(r"\w+=", word):
            commands[-1].append(word.strip("[]"))
    is_options = re.compile(r"\.\.\.|\$flags|OPTIONS|FLAGS").fullmatch
    return [[w for w in words[1:] if not is_options(w)] for words in commands if words[:1] == ["daybreak"]]


@pytest.mark.parametrize("page", PAGES)
def test_each_command_line_has_real_options(page):
    mentions = [span.content for span in inline(page, "code_inline") if span.content.startswith("daybreak ")]
    calls = [words for line in commands_of(page) + mentions for words in daybreak_lines(line)]
    assert not {shlex.join(words): fault for words in calls if (fault := fault_in(words))}


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ("X=1 daybreak serve MODEL \\\n  --prot 1 &  # --port", "no option --prot"),
        ("true && daybreak serve --hf-overrides '{\n}' --decodes=2", "no option --decodes"),
        ("daybreak serve --device=gpu", "not take gpu"),
        ("daybreak plan MODEL --quantization w8a8|int8", "not take w8a8|int8"),
        ("daybreak verify MODEL --tokens 8", "not take 8"),
        ("daybreak stats | jq", "no command stats"),
        ("daybreak batch in.jsonl out.jsonl", "too many arguments"),
    ],
)
def test_a_wrong_command_line_is_noticed(script, fault):
    [line] = shell_commands(script)
    [words] = daybreak_lines(line)
    assert fault in fault_in(words)


@pytest.mark.parametrize("page", PAGES)
def test_each_relative_link_leads_somewhere(page):
    broken = []
    for link in (link for link in map(urlsplit, links(page)) if not link.scheme):
        target = ((ROOT / page).parent / unquote(link.path)).resolve() if link.path else ROOT / page
        is_section = link.fragment and target.suffix == ".md"
        if not target.exists() or (is_section and unquote(link.fragment) not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


@pytest.mark.parametrize("page", PAGES)
def test_each_source_file_that_is_named_exists(page):
    spans = [span.content for span in inline(page, "code_inline")]
    paths = [span for span in spans if re.fullmatch(r"(\w+/)+(\w+\.(py|h|cpp|proto|md))?", span)]
    assert not [path for path in paths if (ROOT / path.split("/")[0]).is_dir() and not (ROOT / path).exists()]


@pytest.mark.parametrize("page", PAGES)
def test_each_python_block_parses(page):
    for language, code in blocks(page):
        if language == "python":
            assert compile(code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def test_each_command_of_the_readme_and_the_guides_is_run_or_has_a_reason():
    rules = {command: rule_for(command) for page in FOLLOWED for command in commands_of(page)}
    assert not [command for command, rule in rules.items() if not rule], "Add them to tests/docs/commands.py."
    assert set(rules.values()) == set(RULES), "A rule is left over."
    known = (*SHELLS, "python", "diff", "text", "json", "yaml", "toml", "mermaid")
    for page in FOLLOWED:
        assert all(language in known for language, _ in blocks(page)), (
            f"Name each block's language in {page}."
        )


@pytest.mark.parametrize("guide", FOLLOWED[1:])
def test_a_guides_edits_fit_the_code(guide):
    files = files_written_by(guide, lambda path: (ROOT / path).read_text())
    assert all(compile(text, path, "exec") for path, text in files.items() if path.endswith(".py"))
    assert "daybreak_core/architectures/registry.py" in files


def test_the_table_of_models_has_each_family():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/models.md").read_text(), re.M)
    assert sorted(re.findall(r"\w+", " ".join(cells))) == sorted(FAMILIES)


# The `model_type` of each product name that the README may use. Similar names can differ in architecture.
MODEL_TYPES = {
    "Llama": "llama",
    "Granite MoE": "granitemoe",
    "SmolVLM": "idefics3",
    "Qwen2": "qwen2",
    "Qwen3": "qwen3",
    "Qwen3.5": "qwen3_5",
    "DeepSeek-V3": "deepseek_v3",
    "DeepSeek-V3.2": "deepseek_v32",
    "Kimi Linear": "kimi_linear",
    "Kimi K3": "kimi_k3",
    "Kimi K3.1": "kimi_k31",
    "GLM-5.3": "glm_moe_dsa",
    "GLM-5.3-Flash": "glm5_next",
}


def test_each_model_that_the_readme_names_is_served():
    [listed] = re.findall(r"It serves (.*?), with ", " ".join((ROOT / "README.md").read_text().split()))
    names = []
    for name in re.split(r",? and |, ", listed):
        if version := re.fullmatch(r"[A-Z]?([\d.]+)", name):  # As in "DeepSeek-V3 and V3.2".
            name = names[-1].rstrip("0123456789.") + version[1]
        names.append(name)
    assert set(names) <= MODEL_TYPES.keys(), "Add each new name's model_type to MODEL_TYPES."
    assert [name for name in names if MODEL_TYPES[name] not in FAMILIES] == []


def test_a_plain_decoder_takes_under_100_lines():
    def lines_before(path):
        return (ROOT / path).read_text().count("\n") if (ROOT / path).exists() else 0

    files = files_written_by(ADD_A_MODEL, lambda path: (ROOT / path).read_text())
    added = sum(text.count("\n") - lines_before(path) for path, text in files.items())
    print("Lines, blank ones included:", added)
    assert 0 < added < 100
