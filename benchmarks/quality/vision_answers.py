"""Checks whether quantized versions of a vision model give the same answers as the float model.

    python -m benchmarks.quality.vision_answers MODEL FOLDER... [--pictures 12]

Each FOLDER holds a quantized MODEL. Each generated image is one tile with a coloured shape and a digit, and
three questions are asked about it. Replies are greedy. They are checked against the truth, and compared with
the float model's as text.
"""

import argparse
from dataclasses import replace

import numpy as np
from PIL import Image

from daybreak_cli.tools.sample_images import QUESTIONS, draw_shape, is_right
from daybreak_core.architectures.generation import read_generation_defaults
from daybreak_core.architectures.registry import load_image_processor, open_model
from daybreak_core.chat.messages import Chat, ImagePart, Message
from daybreak_core.chat.template import load_chat_format
from daybreak_core.sampling_params import SamplingParams
from daybreak_core.settings import Settings
from daybreak_core.tokenizer.tokenizer import load_tokenizer
from daybreak_engine.engine import EngineCore
from daybreak_engine.runner.model_runner import load_runner
from daybreak_engine.runner.vision_encoder import load_encoder
from daybreak_engine.scheduler.request import EngineCoreRequest
from daybreak_engine.scheduler.request import ImageInput as EncodedImage
from kvstore.keys import ImageSpan


def replies(settings: Settings, images: list[Image.Image]) -> list[str]:
    model = open_model(settings := replace(settings, max_model_len=512))
    tokenizer, processor, encoder = (
        load_tokenizer(model),
        load_image_processor(model),
        load_encoder(settings, model),
    )
    chat_format, placeholder = load_chat_format(model, tokenizer), model.architecture.image_token_id
    sampling = SamplingParams(12, stop_token_ids=read_generation_defaults(model, tokenizer).end_token_ids)
    requests = []
    for image in images:
        pixels, grid = processor.pixels(image, "low"), processor.grid(image.size, "low")
        *_, rows = encoder.encode(pixels.reshape(-1, *pixels.shape[-3:]))
        span = chat_format.wrap_image_tokens(processor.tokens(grid, tokenizer), image.size)
        for question in QUESTIONS:
            ids = chat_format.encode(Chat([Message("user", (ImagePart(b""), question))])).token_ids
            place = ids.index(placeholder)
            ids[place : place + 1] = span
            where = ImageSpan(digest=processor.digest(image, "low"), offset=place, length=len(span))
            encoded = EncodedImage(where, np.flatnonzero(np.array(ids) == placeholder), np.concatenate(rows))
            requests.append(EngineCoreRequest(ids, sampling, images=[encoded]))
    engine = EngineCore(
        load_runner(settings, model), max_model_len=512, max_num_seqs=64, max_num_batched_tokens=512
    )
    return [tokenizer.decode(reply.token_ids).lower() for reply in engine.generate(requests)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--pictures", type=int, default=12)
    args = parser.parse_args()
    images, facts = zip(*map(draw_shape, range(args.pictures)), strict=True)
    truths = [fact for each in facts for fact in each]
    exact = replies(Settings(model=args.model, quantization="none"), list(images))
    for name in (args.model, *args.folders):
        texts = exact if name == args.model else replies(Settings(model=name), list(images))
        right = sum(is_right(text, truth) for truth, text in zip(truths, texts, strict=True))
        different = [pair for pair in zip(exact, texts, strict=True) if pair[0] != pair[1]]
        print(f"{name}: of {len(texts)} replies, {right} are right and {len(different)} differ from float")
        for pair in different:
            print("  {!r} became {!r}".format(*pair))


if __name__ == "__main__":
    main()
