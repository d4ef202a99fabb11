"""Measures a vision model's accuracy on questions about generated images, whose answers are known."""

import statistics
from dataclasses import dataclass

from daybreak_cli.http import HttpClient
from daybreak_cli.tools.eval.run import (
    EvalResult,
    accuracy_shortfall,
    ask,
    empty_shortfall,
    map_with_progress,
)
from daybreak_cli.tools.sample_images import QUESTIONS, chat_about, draw_shape, is_right


@dataclass(frozen=True)
class ImageAnswer:
    """Holds the model's reply to one question about one image, and the correct answer."""

    picture: int  # The image's seed. The name is a key of the JSON report.
    question: str
    truth: str
    reply: str
    is_right: bool


async def measure_images(
    client: HttpClient, seeds: range, max_tokens: int, max_concurrency: int, min_accuracy: float | None
) -> EvalResult:
    """Measure how often the model names the colour, the shape and the digit in generated images.

    One image is generated for each of `seeds`. The result fails if the accuracy is below `min_accuracy` (None
    sets no limit), or if every reply is empty.
    """

    async def show(seed: int) -> list[ImageAnswer]:
        image, truths = draw_shape(seed)
        outcomes = []
        for question, truth in zip(QUESTIONS, truths, strict=True):
            reply = (await ask(client, chat_about(image, question), max_tokens)).text
            outcomes.append(ImageAnswer(seed, question, truth, reply, is_right(reply, truth)))
        return outcomes

    with client.explain_errors("answer about an image", "It needs a model that takes images"):
        outcomes = [
            outcome for each in await map_with_progress(seeds, show, max_concurrency) for outcome in each
        ]
    shares = {q: statistics.fmean(o.is_right for o in outcomes if o.question == q) for q in QUESTIONS}
    accuracy = statistics.fmean(shares.values())
    rows = []
    for question, share in shares.items():
        wrong = next((o for o in outcomes if o.question == question and not o.is_right), None)
        rows.append(
            (question, f"{share:.0%}", f"{wrong.reply.strip()[:40]!r} for {wrong.truth}" if wrong else "")
        )
    return EvalResult(
        f"{accuracy:.0%} of {len(outcomes)} answers are right",
        ("Question", ">Right", "A wrong answer"),
        rows,
        {"accuracy": accuracy, "by_question": shares, "answers": outcomes},
        empty_shortfall(outcome.reply for outcome in outcomes) or accuracy_shortfall(accuracy, min_accuracy),
    )
