"""Decode speed with and without n-gram speculation, on tasks that do and do not quote their prompts.

python -m bench.speculation TEXT_FILE [--model MODEL] [--rounds 3]
"""

import argparse
import statistics
from pathlib import Path

from bench.servers import timed
from tests.e2e.processes import GRANITE, Mesh

TOPICS = (
    "a lighthouse keeper",
    "how tides work",
    "the history of bread",
    "a walk in winter",
    "why birds migrate",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rounds", type=int, default=len(TOPICS), choices=range(1, len(TOPICS) + 1))
    args = parser.parse_args()
    passages = [
        line.strip()
        for line in args.text.read_text().replace(" <unk>", "").splitlines()
        if 700 < len(line) < 900
    ]
    tasks = {
        "quoting": [
            f"Repeat this passage word for word.\n\n{passage}" for passage in passages[: args.rounds]
        ],
        "writing": [f"Write a few paragraphs about {topic}." for topic in TOPICS[: args.rounds]],
    }
    with (
        Mesh(args.model, echo=False) as plain,
        Mesh(args.model, "--speculative-config", '{"method": "ngram"}', echo=False) as guessing,
    ):
        for name, prompts in {"warming up": ["Count from one to ten, four times over."], **tasks}.items():
            ratios, counts = [], [guessing.total(f"{kind}_tokens") for kind in ("confirmed", "guessed")]
            for prompt in prompts:
                body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 192}
                without, with_guesses = timed(plain.http, **body), timed(guessing.http, **body)
                assert without.text == with_guesses.text
                ratios.append(with_guesses.decode_rate / without.decode_rate)
            right, made = (
                guessing.total(f"{kind}_tokens") - count
                for kind, count in zip(("confirmed", "guessed"), counts, strict=True)
            )
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(
                f"{name:10} {statistics.median(ratios):.2f}x ({each}), {right} of {made} guesses right",
                flush=True,
            )


if __name__ == "__main__":
    main()
