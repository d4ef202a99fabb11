"""The tokens and the image on which a model is compared with its reference."""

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
AFTER_IMAGE = 24  # Tokens.


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    image: Image.Image | None = None  # It is read with `detail` "low".
    placeholders: list[int] = field(default_factory=list)  # The positions that its embeddings take.

    @property
    def text(self) -> list[int]:
        """What comes before the image."""
        return self.tokens[: min(self.placeholders, default=None)]


def text_sample(model: Model, length: int) -> Sample:
    tokenizer = load_tokenizer(model)
    tokens = tokenizer.encode(PASSAGE, add_special_tokens=True)
    while len(tokens) < length:
        tokens += tokenizer.encode(PASSAGE)
    return Sample(tokens[:length])


def make_sample(model: Model, length: int) -> Sample:
    """So many tokens of text, and near their end an image if the model takes any."""
    text, layout = text_sample(model, length).tokens, load_image_processor(model)
    if layout is None:
        return Sample(text)
    image = draw_colours(0)
    span = layout.tokens(layout.grid(image.size, "low"), load_tokenizer(model))
    tokens = [*text[:-AFTER_IMAGE], *span, *text[-AFTER_IMAGE:]]
    placeholder = model.architecture.image_token_id
    return Sample(tokens, image, [position for position, token in enumerate(tokens) if token == placeholder])
