"""Says how the tests treat each command in the README and the guides. A command with no rule fails a test."""

import re
from enum import Enum, auto

from tests.docs.pages import SHELLS, blocks, edited, shell_commands

README, ADD_A_MODEL, ADD_AN_OPERATOR = "README.md", "docs/add-a-model.md", "docs/add-an-operator.md"
FOLLOWED = (README, ADD_A_MODEL, ADD_AN_OPERATOR)


class Action(Enum):
    RUN = auto()  # Run it as written, except for the server's ports.
    RUN_IF_LONG = auto()  # Run it only in the long tests, because it takes minutes.
    ASSIGN = auto()  # Set a variable for the later commands.
    SERVE = auto()  # Start a server, and keep it running for the later commands.
    COMPILE = auto()  # Compile only the kernels. tests/e2e/test_installation.py tests a full install.


# A string value gives the reason why the command is not run.
RULES = {
    r"make run": Action.SERVE,
    r"make test": "It is what runs the tests.",
    r"make install-dev": Action.COMPILE,
    r"pytest -m long .+": Action.RUN_IF_LONG,
    r"pytest .+": Action.RUN,
    r"python -m testkit\.checkpoints .+": Action.RUN,
    r"[A-Z_]+=\S+": Action.ASSIGN,
    r"daybreak verify .*--release.*": Action.RUN_IF_LONG,
    r"daybreak (inspect|plan|verify) .+": Action.RUN,
}


def rule_for(command):
    return next((pattern for pattern in RULES if re.fullmatch(pattern, command)), None)


def commands_of(page):
    return [line for language, code in blocks(page) if language in SHELLS for line in shell_commands(code)]


def files_written_by(page, read):
    files = {}
    for language, code in blocks(page):
        files.update(edited(language, code, lambda path: files.get(path) or read(path)))
    return files
