"""Provides the prompts on which a rollout compares the canary's answers with the stable revision's.

The prompts are built in, or are read from the `--prompts` file.
"""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daybreak_core.errors import SetupError
from daybreak_core.text import read_text

QUESTIONS = (
    "What is the capital of France?",
    "Count from one to ten in words.",
    "Write a Python function that adds two numbers.",
    "Translate into Spanish: The cat sleeps on the chair.",
    "What is 12 times 12?",
    "Name the planets of the solar system in order.",
    "Explain in one sentence why the sky is blue.",
    "Correct the spelling: She recieved a beutiful letter yesturday.",
    "List the days of the week.",
    "Who wrote Romeo and Juliet?",
    "Write an SQL query that counts the rows of the table orders.",
    "Summarize: The meeting was moved from Monday to Thursday because the room had been booked twice.",
    "Anna has 3 apples and buys 4 more. How many apples does she have now?",
    "Give a JSON object with the keys name and age for Tom, who is 31.",
    "What are the three states of water?",
    "Wie heißt die Hauptstadt von Deutschland?",
    "请用一句话介绍北京。",
    "Is this review positive or negative? The soup was cold and the waiter was rude.",
    "Write the first line of a polite email that asks for a day off.",
    "What does the shell command `ls -l` do?",
    "Repeat this sentence exactly: Six small boats crossed the lake before sunrise.",
    "How do I boil an egg?",
    "What is the difference between a list and a tuple in Python?",
    "Read the note and answer. The museum opens at nine and closes at five, except on Fridays, when it stays "
    "open until eight. Tickets cost twelve euros, and children under six enter free. The cafe on the second "
    "floor closes an hour before the museum does. When does the museum close on Fridays?",
)
# Each image prompt is a shape, its colour, the background colour and a question.
IMAGES = (
    ("ellipse", "red", "white", "What colour is the circle?"),
    ("rectangle", "blue", "yellow", "Describe this image."),
    ("ellipse", "white", "black", "What is in this picture?"),
    ("rectangle", "green", "white", "What shape and colour is this?"),
)


@dataclass(frozen=True)
class FixedPrompt:
    """Holds one request that is sent to both the stable revision and the canary."""

    # What error messages call the prompt.
    name: str
    # The JSON body of a chat completion or a completion request.
    body: dict[str, Any]

    @property
    def is_chat(self) -> bool:
        return "messages" in self.body

    @property
    def is_first_turn(self) -> bool:
        """Return whether the prompt has no assistant message, and so counts as a new conversation."""
        return all(message.get("role") != "assistant" for message in self.body.get("messages", ()))

    @property
    def has_image(self) -> bool:
        return '"image_url"' in json.dumps(self.body.get("messages"))


def built_in_prompts(*, has_chat_template: bool, accepts_images: bool) -> list[FixedPrompt]:
    """Return the built-in prompts: chats if the model has a chat template, and otherwise plain completions.

    The image prompts are included only for a chat model that accepts images.
    """
    contents: list[Any] = [*QUESTIONS]
    if has_chat_template and accepts_images:
        contents += [[_image_part(*image), {"type": "text", "text": text}] for *image, text in IMAGES]
    return [
        FixedPrompt(f"built-in prompt {number}", _chat(content) if has_chat_template else {"prompt": content})
        for number, content in enumerate(contents, 1)
    ]


def read_prompts(path: Path) -> list[FixedPrompt]:
    """Read a file in which each line is either a user's message or a request's JSON body."""
    prompts = []
    for number, line in enumerate(read_text(path, "--prompts").split("\n"), 1):
        name = f"line {number} of {path}"
        if line := line.strip():
            prompts.append(FixedPrompt(name, _body(line, name) if line.startswith("{") else _chat(line)))
    if not prompts:
        raise SetupError(f"--prompts {path} is empty. Write one prompt on each line.")
    return prompts


def _body(line: str, name: str) -> dict[str, Any]:
    try:
        body: dict[str, Any] = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"In --prompts, {name} begins with {{ but is not JSON ({error}). Mend it.") from None
    if ("messages" in body) == ("prompt" in body):
        raise SetupError(f"In --prompts, {name} must have either `messages` or `prompt`. Mend it.")
    return body


def _chat(content: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}]}


def _image_part(shape: str, colour: str, background: str) -> dict[str, Any]:
    from PIL import Image, ImageDraw  # Slow to import, and needed only for a vision model.

    image, file = Image.new("RGB", (256, 256), background), io.BytesIO()
    getattr(ImageDraw.Draw(image), shape)((56, 56, 200, 200), fill=colour)
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
