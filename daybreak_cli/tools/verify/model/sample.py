"""Builds the input on which a model is compared with its reference: some text, and perhaps an image."""

from dataclasses import dataclass, field

from PIL import Image

from daybreak_cli.tools.sample_images import draw_colours
from daybreak_core.architectures.description import Model
from daybreak_core.architectures.registry import load_image_processor
from daybreak_core.tokenizer.tokenizer import load_tokenizer

# Written by a model for this file, in words that any trained model finds easy.
PASSAGE = (
    "The sun rises in the east and sets in the west. Early in the morning, before most people are awake, "
    "the fishermen leave the harbour and sail out to sea. They come back in the afternoon and sell their "
    "fish at the market in the centre of the town. The town is small, and everyone knows everyone else. "
    "There is a school, a church, a post office and a few shops. In the summer, many visitors come to swim "
    "in the sea and to walk along the beach. In the winter, the weather is cold and wet, and the streets "
    "are almost empty. The children go to school from Monday to Friday, and at the weekend they play "
    "football in the park or help their parents at home. When they grow up, many of them move to the city "
    "to look for work, but they always come back to see their families at the end of the year. "
)
TOKENS_AFTER_IMAGE = 24


@dataclass(frozen=True)
class Sample:
    """Holds the token ids of one input, and its image if it has one."""

    tokens: list[int]
    image: Image.Image | None = None  # Preprocessed with `detail` set to "low".
    placeholders: list[int] = field(default_factory=list)  # The positions of the image's placeholder tokens.

    @property
    def text(self) -> list[int]:
        """The tokens before the image, or all tokens if there is no image."""
        return self.tokens[: min(self.placeholders, default=None)]


def text_sample(model: Model, length: int) -> Sample:
    """Return a sample of `length` tokens of `PASSAGE`, which is repeated if necessary."""
    tokenizer = load_tokenizer(model)
    tokens = tokenizer.encode(PASSAGE, add_special_tokens=True)
    while len(tokens) < length:
        tokens += tokenizer.encode(PASSAGE)
    return Sample(tokens[:length])


def make_sample(model: Model, length: int) -> Sample:
    """Return a sample with `length` tokens of text, and for a vision model an image near its end.

    The image's tokens are in addition to `length`.
    """
    text, processor = text_sample(model, length).tokens, load_image_processor(model)
    if processor is None:
        return Sample(text)
    image = draw_colours(0)
    span = processor.tokens(processor.grid(image.size, "low"), load_tokenizer(model))
    tokens = [*text[:-TOKENS_AFTER_IMAGE], *span, *text[-TOKENS_AFTER_IMAGE:]]
    placeholder = model.architecture.image_token_id
    return Sample(tokens, image, [position for position, token in enumerate(tokens) if token == placeholder])
