"""Pictures that commands make up, and questions about them."""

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
    """A coloured shape over a digit, and the answers to `QUESTIONS`."""
    choice = random.Random(seed)
    colour, shape, digit = choice.choice(COLOURS), SHAPES[seed % len(SHAPES)], str(choice.randrange(10))
    pen = ImageDraw.Draw(picture := Image.new("RGB", (512, 512), "white"))
    circle = choice.randrange(170, 340), choice.randrange(150, 190), choice.randrange(100, 145)
    pen.regular_polygon(circle, {"circle": 120, "square": 4, "triangle": 3}[shape], fill=colour)
    pen.text((choice.randrange(60, 380), 350), digit, "black", ImageFont.load_default(130))
    return picture, (colour, shape, digit)


def is_right(reply: str, truth: str) -> bool:
    """Of the possible answers, the reply must name this one first."""
    words = [str(DIGITS.index(w)) if w in DIGITS else w for w in re.findall(r"[a-z]+|\d+", reply.lower())]
    options = next((kind for kind in (COLOURS, SHAPES) if truth in kind), None)
    return next((word for word in words if (word in options if options else word.isdecimal())), None) == truth


def draw_colours(seed: int, size: tuple[int, int] = (168, 112)) -> Image.Image:
    """Smooth colours, in which no two patches are alike."""
    colours = np.random.default_rng(seed).integers(0, 256, (16, 24, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def chat_about(picture: Image.Image, question: str, detail: str = "low") -> list[dict[str, object]]:
    """In OpenAI's form."""
    picture.save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}", "detail": detail}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]
