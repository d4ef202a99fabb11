"""Measures a model's accuracy on GSM8K, and its difference from another run on the same questions.

    python -m benchmarks.quality.gsm8k MODEL QUESTIONS.jsonl ANSWERS.jsonl [--quantization none]
        [--against FLOAT.jsonl]

Each question is asked as a chat after three worked examples, and is answered greedily in at most 192 tokens.
The last number of a reply is its answer. The published figures use the first 300 test questions. --against
compares two runs question by question, and both results have a 95% confidence interval. Replies are appended
to ANSWERS as they finish, so a run that was stopped resumes from there.
"""

import argparse
import hashlib
import json
import re
import statistics
from pathlib import Path

from daybreak_core.architectures.generation import read_generation_defaults
from daybreak_core.architectures.registry import open_model
from daybreak_core.chat.messages import Chat, Message
from daybreak_core.chat.template import load_chat_format
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_core.text import read_text
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from daybreak_engine.engine import EngineCore
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.scheduler.request import EngineCoreRequest

MAX_TOKENS, CONTEXT, MAX_NUM_SEQS = 192, 768, 128
# Written by a model for this file. They keep replies short.
EXAMPLES = {
    "A shelf holds 14 jars. Mia takes 5 and then puts back 2. How many jars are on the shelf?": (
        "After Mia takes some there are 14 - 5 = 9 jars. Then there are 9 + 2 = 11. The answer is 11."
    ),
    "Pens cost $3 and a pad costs twice as much. What do 4 pens and 2 pads cost?": (
        "A pad costs 2 * 3 = $6. The pens cost 4 * 3 = $12. The pads cost 2 * 6 = $12. "
        "Together they cost 12 + 12 = $24. The answer is 24."
    ),
    "Omar reads a third of a 90-page book, and then 25 more pages. How many pages are left?": (
        "First he reads 90 / 3 = 30 pages. In all he reads 30 + 25 = 55. "
        "That leaves 90 - 55 = 35. The answer is 35."
    ),
}


def last_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


def read_replies(path: Path) -> dict:
    """Return the replies by question number. The key "run" identifies the model, scheme and questions."""
    return dict(map(json.loads, path.read_text().splitlines()))


def answer(settings: Settings, questions: dict[int, str], path: Path) -> None:
    model = open_model(settings)
    tokenizer = load_tokenizer(model)
    chat_format = load_chat_format(model, tokenizer)
    sampling = SamplingParams(
        MAX_TOKENS, stop_token_ids=read_generation_defaults(model, tokenizer).end_token_ids
    )
    engine = EngineCore(
        load_runner(settings, model),
        max_model_len=CONTEXT,
        max_num_seqs=MAX_NUM_SEQS,
        max_num_batched_tokens=512,
    )
    shots = [
        Message(role, (text,))
        for pair in EXAMPLES.items()
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    running = {}
    for number, question in questions.items():
        prompt = chat_format.encode(Chat([*shots, Message("user", (question,))])).token_ids
        sequence = engine.prepare(EngineCoreRequest(prompt, sampling))
        engine.add(sequence)
        running[sequence] = number, []
    while engine.has_work:
        for update in engine.step().by_request():
            number, tokens = running[update.request]
            tokens += update.token_ids
            if update.finish_reason:
                with path.open("a") as file:
                    print(json.dumps([number, tokenizer.decode(tokens)]), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--against", type=Path)
    args = parser.parse_args()
    problems = list(map(json.loads, read_text(args.questions, "the questions").splitlines()))
    run = [args.model, args.quantization, hashlib.sha256(args.questions.read_bytes()).hexdigest()]
    if not args.answers.exists():
        args.answers.write_text(json.dumps(["run", run]) + "\n")
    if (done := read_replies(args.answers)).get("run") != run:
        parser.error(f"{args.answers} is of another model, scheme or questions")
    if left := {n: problem["question"] for n, problem in enumerate(problems) if n not in done}:
        settings = Settings(
            model=args.model,
            quantization=args.quantization,
            threads=args.threads,
            max_model_len=CONTEXT,
            max_num_seqs=MAX_NUM_SEQS,
        )
        answer(settings, left, args.answers)

    def marks(path: Path) -> list[int]:
        replies = read_replies(path)
        return [int(last_number(replies[n]) == last_number(p["answer"])) for n, p in enumerate(problems)]

    def with_error(values: list[int]) -> str:
        return f"{statistics.mean(values):.1%} ± {1.96 * statistics.stdev(values) / len(values) ** 0.5:.1%}"

    ours = marks(args.answers)
    print(f"{sum(ours)} of {len(ours)} right: {with_error(ours)} at 95%")
    if args.against:
        changes = [a - b for a, b in zip(ours, marks(args.against), strict=True)]
        print(f"{changes.count(1)} gained and {changes.count(-1)} lost: {with_error(changes)}")


if __name__ == "__main__":
    main()
