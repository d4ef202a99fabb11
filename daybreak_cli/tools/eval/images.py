"""Questions about generated pictures, whose answers are known."""

import statistics
from dataclasses import dataclass

from daybreak_cli.endpoint import Endpoint
from daybreak_cli.tools.eval.run import Result, all_empty, ask, below, for_each
from daybreak_cli.tools.sample_images import QUESTIONS, chat_about, draw_shape, is_right


@dataclass(frozen=True)
class Outcome:
    picture: int
    question: str
    truth: str
    reply: str
    is_right: bool


async def measure_images(
    server: Endpoint, seeds: range, max_tokens: int, at_once: int, least: float | None
) -> Result:
    async def show(seed: int) -> list[Outcome]:
        picture, truths = draw_shape(seed)
        outcomes = []
        for question, truth in zip(QUESTIONS, truths, strict=True):
            reply = (await ask(server, chat_about(picture, question), max_tokens)).text
            outcomes.append(Outcome(seed, question, truth, reply, is_right(reply, truth)))
        return outcomes

    with server.explained("answer about a picture", "It needs a model that takes images"):
        outcomes = [outcome for each in await for_each(seeds, show, at_once) for outcome in each]
    shares = {q: statistics.fmean(o.is_right for o in outcomes if o.question == q) for q in QUESTIONS}
    accuracy = statistics.fmean(shares.values())
    rows = []
    for question, share in shares.items():
        wrong = next((o for o in outcomes if o.question == question and not o.is_right), None)
        rows.append(
            (question, f"{share:.0%}", f"{wrong.reply.strip()[:40]!r} for {wrong.truth}" if wrong else "")
        )
    return Result(
        f"{accuracy:.0%} of {len(outcomes)} answers are right",
        ("Question", ">Right", "A wrong answer"),
        rows,
        {"accuracy": accuracy, "by_question": shares, "answers": outcomes},
        all_empty(outcome.reply for outcome in outcomes) or below(accuracy, least),
    )
