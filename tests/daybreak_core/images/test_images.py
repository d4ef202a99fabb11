"""Checks image decoding against what a viewer shows, and Idefics3's processor against transformers."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from daybreak_core.architectures.registry import load_image_processor, open_model
from daybreak_core.chat.messages import Chat, ImagePart, Message
from daybreak_core.errors import RequestError
from daybreak_core.images.base import FORMATS, decode_image
from daybreak_core.images.pixels import on_white
from daybreak_core.settings import DEFAULT_MODEL, Settings
from gateway.requests.prompts import PromptBuilder

WHITE, RED, GREY = (255, 255, 255), (255, 0, 0), (128, 128, 128)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


SHOWN = {
    **{kind: (saved(flat("RGB", RED), kind), RED) for kind in FORMATS},
    "alpha": (saved(flat("RGBA", (0, 0, 0, 127))), GREY),
    "grey with alpha": (saved(flat("LA", (0, 0))), WHITE),
    "colour key": (saved(flat("RGB", RED), transparency=RED), WHITE),
    "palette": (saved(flat("P", RED)), RED),
    "transparent palette": (saved(flat("P", RED), "GIF", transparency=0), WHITE),
    "one bit": (saved(flat("1", 1)), WHITE),
    "grey": (saved(flat("L", 128)), GREY),
    "16 bits": (saved(flat("I;16", 0x8080)), GREY),
    "16 bits, big-endian": (saved(flat("I;16B", 0x8080), "TIFF"), GREY),
    "16 bits with a key": (saved(flat("I;16", 7), transparency=7), WHITE),
    "float": (saved(flat("F", 0.5), "TIFF"), GREY),
    "CMYK": (saved(flat("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "first frame": (saved(flat("RGB", RED), "GIF", save_all=True, append_images=[flat("RGB", GREY)]), RED),
    "broken EXIF": (saved(flat("RGB", RED), exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize(("data", "colour"), SHOWN.values(), ids=SHOWN)
def test_decoding_gives_what_a_viewer_shows(data, colour):
    image = on_white(decode_image(data))
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_exif_orientation(kind):
    image, exif = Image.new("RGB", (64, 32), WHITE), Image.Exif()
    image.paste(RED, (0, 0, 32, 32))
    exif[0x0112] = 6  # Turn a quarter clockwise, so the left half becomes the top.
    upright = decode_image(saved(image, kind, exif=exif))
    assert upright.size == (32, 64)
    assert upright.getpixel((16, 8)) == pytest.approx(RED, abs=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_cut_file_is_refused(kind):
    data = saved(noise(64, 64), kind)
    for length in (0, 5, 30, len(data) // 2):
        with pytest.raises(RequestError, match=r"cut short|not an image"):
            decode_image(data[:length])


@pytest.mark.parametrize("side", [9_000, 40_000])
def test_a_small_file_that_declares_a_huge_image(side):
    data = saved(flat("RGB", RED))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(RequestError, match="67,108,864 pixels"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.fixture(scope="module")
def model():
    return open_model(Settings(model=DEFAULT_MODEL))


@pytest.fixture(scope="module")
def builder(model):
    return PromptBuilder(model)


@pytest.fixture(scope="module")
def processor(model):
    tokenizer = AutoTokenizer.from_pretrained(model.folder)
    images = Idefics3ImageProcessorPil.from_pretrained(model.folder)
    return Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=tokenizer.chat_template)


@pytest.mark.parametrize(
    ("size", "detail"),
    [((1, 1), "auto"), ((641, 479), "high"), ((300, 1111), "auto"), ((5000, 3), "auto"), ((641, 479), "low")],
)
async def test_tokens_and_pixels_equal_those_of_transformers(model, builder, processor, size, detail):
    image = noise(*size)
    parts = [{"type": "text", "text": "Look: "}, {"type": "image"}, {"type": "text", "text": "\nWhat is it?"}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    expected = processor(text=text, images=[image], do_image_splitting=detail != "low")

    message = Message("user", ("Look: ", ImagePart(saved(image), detail), "\nWhat is it?"))
    (prompt,) = await builder.build([Chat([message])])
    assert prompt.token_ids == expected["input_ids"][0]
    pixels = load_image_processor(model).pixels(image, detail)
    assert np.array_equal(pixels, expected["pixel_values"][0])
    (span,) = prompt.images
    within = prompt.token_ids[span.offset : span.offset + span.length]
    assert within.count(model.architecture.image_token_id) == 64 * len(pixels)


def test_grids_equal_those_of_transformers(model, processor):
    layout, draw = load_image_processor(model), random.Random(0)
    for _ in range(2000):
        width, height = draw.randint(1, 5000), draw.randint(1, 5000)
        _, *grid = processor.image_processor.get_number_of_image_patches(height, width)
        assert layout.grid((width, height), "auto") == tuple(grid)


def test_the_digest_covers_pixels_shape_and_detail(model):
    layout, image = load_image_processor(model), Image.new("RGB", (60, 40))
    dotted = image.copy()
    dotted.putpixel((59, 39), (0, 0, 1))
    variants = [(image, "auto"), (image, "low"), (dotted, "auto"), (Image.new("RGB", (40, 60)), "low")]
    assert len({layout.digest(*variant) for variant in variants}) == 4
    assert layout.digest(decode_image(saved(image, "BMP")), "high") == layout.digest(image, "auto")
