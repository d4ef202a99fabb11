"""Measures the decode speed-up of n-gram speculative decoding, with its default settings.

    python -m benchmarks.serving.speculation TEXT_FILE [--model MODEL] [--rounds 5] [--only TASK]

TEXT_FILE is WikiText-2's test text. The tasks differ in how much they quote their prompts: `editing` renames
a function, `quoting` repeats a passage, `retelling` repeats a passage with words missing, which the model
paraphrases, and `writing` is free text on a topic.

Two meshes, with and without speculation, answer each prompt greedily in up to 192 tokens, in alternating
order, and their replies must be identical. The output gives the median ratio of their decode speeds, the
accepted draft tokens, and the share of the reply's words that are quoted from the prompt.
"""

import argparse
import difflib
import inspect
import re
import statistics
import textwrap
from pathlib import Path

from benchmarks.servers import timed
from daybreak_core.text import read_text
from testkit.mesh.processes import GRANITE, Mesh

TOPICS = (
    "a lighthouse keeper",
    "how tides work",
    "the history of bread",
    "a walk in winter",
    "why birds migrate",
)


# Any short, self-contained functions would do.
FUNCTIONS = (
    statistics.median_low,
    statistics.median_high,
    textwrap.shorten,
    statistics.median,
    textwrap.wrap,
)


def as_printed(line: str) -> str:
    """Remove WikiText's spaces around punctuation, which a model would correct and not copy."""
    line = re.sub(r" @(.)@ ", r"\1", line.strip())
    return re.sub(r'" (.*?) "', r'"\1"', re.sub(r" ([,.;:!?)]|'s)", r"\1", line).replace("( ", "("))


def quoted_share(prompt: str, reply: str) -> float:
    """Return the share of the reply's words that are in runs of four or more that the prompt has too."""
    matcher = difflib.SequenceMatcher(None, prompt.split(), reply.split(), autojunk=False)
    return sum(run.size for run in matcher.get_matching_blocks() if run.size >= 4) / len(reply.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rounds", type=int, default=len(TOPICS), choices=range(1, len(TOPICS) + 1))
    parser.add_argument("--only", choices=["quoting", "editing", "retelling", "writing"])
    args = parser.parse_args()
    lines = read_text(args.text, "the text").splitlines()
    whole = [as_printed(line) for line in lines if 500 < len(line) < 900 and "<unk>" not in line]
    damaged = [
        line for line in (line.replace(" <unk>", "").strip() for line in lines) if 700 < len(line) < 900
    ]
    tasks = {
        "quoting": [f"Repeat this passage word for word.\n\n{passage}" for passage in whole[: args.rounds]],
        "editing": [
            f"Rename this function to `renamed`, and give all of it back otherwise unchanged.\n\n{source}"
            for source in map(inspect.getsource, FUNCTIONS[: args.rounds])
        ],
        "retelling": [
            f"Repeat this passage word for word.\n\n{passage}" for passage in damaged[: args.rounds]
        ],
        "writing": [f"Write a few paragraphs about {topic}." for topic in TOPICS[: args.rounds]],
    }
    if args.only:
        tasks = {args.only: tasks[args.only]}
    with (
        Mesh(args.model, echo=False) as plain,
        Mesh(args.model, "--speculative-config", '{"method": "ngram"}', echo=False) as speculative,
    ):
        for name, prompts in {"warming up": ["Count from one to ten, four times over."], **tasks}.items():
            ratios, quoted, counts = (
                [],
                [],
                [speculative.total(f"{kind}_tokens") for kind in ("confirmed", "guessed")],
            )
            for prompt in prompts:
                body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 192}
                # The order alternates, so that a drift in the host's speed favours neither.
                order = (plain, speculative)[:: -1 if len(ratios) % 2 else 1]
                timings = {mesh: timed(mesh.http, **body) for mesh in order}
                without, with_drafts = timings[plain], timings[speculative]
                assert without.text == with_drafts.text
                quoted.append(quoted_share(prompt, without.text))
                ratios.append(with_drafts.decode_rate / without.decode_rate)
            accepted, drafted = (
                speculative.total(f"{kind}_tokens") - count
                for kind, count in zip(("confirmed", "guessed"), counts, strict=True)
            )
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(
                f"{name:10} {statistics.median(ratios):.2f}x ({each}), "
                f"{accepted} of {drafted} draft tokens accepted, "
                f"{statistics.mean(quoted):.0%} of words quoted",
                flush=True,
            )


if __name__ == "__main__":
    main()
