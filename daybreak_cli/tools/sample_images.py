"""Generates the test images that `eval` and `verify` send, and grades replies about them."""

import base64
import io
import random
import re

import numpy as np
from PIL import Image, ImageDraw, ImageFont

COLOURS, SHAPES = ("red", "green", "blue", "yellow", "purple", "orange"), ("circle", "square", "triangle")
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
QUESTIONS = ("What color is the shape?", "What shape is this?", "What digit is written?")


def draw_shape(seed: int) -> tuple[Image.Image, tuple[str, str, str]]:
    """Return an image of a coloured shape above a digit, and the correct answers to `QUESTIONS`."""
    rng = random.Random(seed)
    colour, shape, digit = rng.choice(COLOURS), SHAPES[seed % len(SHAPES)], str(rng.randrange(10))
    pen = ImageDraw.Draw(image := Image.new("RGB", (512, 512), "white"))
    circle = rng.randrange(170, 340), rng.randrange(150, 190), rng.randrange(100, 145)
    pen.regular_polygon(circle, {"circle": 120, "square": 4, "triangle": 3}[shape], fill=colour)
    pen.text((rng.randrange(60, 380), 350), digit, "black", ImageFont.load_default(130))
    return image, (colour, shape, digit)


def is_right(reply: str, truth: str) -> bool:
    """Return whether a model's reply names the correct colour, shape or digit, which is `truth`.

    Only the first word of that kind counts: if `truth` is a colour, the first colour in the reply must match.
    """
    words = [str(DIGITS.index(w)) if w in DIGITS else w for w in re.findall(r"[a-z]+|\d+", reply.lower())]
    options = next((kind for kind in (COLOURS, SHAPES) if truth in kind), None)
    return next((word for word in words if (word in options if options else word.isdecimal())), None) == truth


def draw_colours(seed: int, size: tuple[int, int] = (168, 112)) -> Image.Image:
    """Return an image of smooth random colours, so that its patches differ. `size` is (width, height)."""
    colours = np.random.default_rng(seed).integers(0, 256, (16, 24, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def chat_about(image: Image.Image, question: str, detail: str = "low") -> list[dict[str, object]]:
    """Return the messages of an OpenAI chat that asks `question` about the image."""
    image.save(file := io.BytesIO(), "PNG")
    source = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", "detail": detail}
    parts = [{"type": "image_url", "image_url": source}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]
