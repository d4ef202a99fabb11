"""Maps each supported `model_type` to the code that implements it, and reads a model's config."""

import difflib
import logging
from collections.abc import Callable
from typing import NamedTuple

from daybreak_core.architectures.common_keys import check_common_keys
from daybreak_core.architectures.config import Config, dotted_keys, read_json
from daybreak_core.architectures.description import Architecture, Model
from daybreak_core.architectures.families import (
    deepseek,
    glm5_next,
    granitemoe,
    idefics3,
    kimi_k3,
    kimi_linear,
    llama,
    qwen,
    qwen3_5,
)
from daybreak_core.architectures.generation_keys import (
    REFUSED_KEYS,
    read_generation_keys,
    with_generation_overrides,
)
from daybreak_core.architectures.quantization import MODELSLIM_FILE, read_quantization
from daybreak_core.architectures.rope import apply_overrides
from daybreak_core.errors import SetupError
from daybreak_core.hub.source import is_on_hub, locate
from daybreak_core.images import glm5_next as glm5_next_images
from daybreak_core.images import idefics3 as idefics3_images
from daybreak_core.images import kimi as kimi_images
from daybreak_core.images import qwen as qwen_images
from daybreak_core.images.base import ImageProcessor
from daybreak_core.settings import Settings

log = logging.getLogger(__name__)


class Family(NamedTuple):
    """Holds the code for one `model_type` of config.json: its config reader, model class and image processor.

    A text-only model type has no image processor.
    """

    describe: Callable[[Config], Architecture]
    # "module.Class" in `daybreak_engine.models`. It is a string because importing it imports torch.
    network: str
    images: Callable[[Model], ImageProcessor] | None = None


# Keyed by `model_type` in config.json. This is the only list of the families.
FAMILIES = {
    "deepseek_v3": Family(deepseek.describe_v3, "decoder.DecoderModel"),
    "deepseek_v32": Family(deepseek.describe_v32, "decoder.DecoderModel"),
    "glm5_next": Family(glm5_next.describe, "glm5_next.Glm5NextModel", glm5_next_images.load_processor),
    "granitemoe": Family(granitemoe.describe, "granitemoe.GraniteMoeModel"),
    "idefics3": Family(idefics3.describe, "idefics3.Idefics3Model", idefics3_images.load_processor),
    "kimi_k3": Family(kimi_k3.describe, "kimi_k3.KimiK3Model", kimi_images.load_processor),
    "kimi_k31": Family(kimi_k3.describe, "kimi_k3.KimiK3Model", kimi_images.load_processor),
    "kimi_linear": Family(kimi_linear.describe, "kimi_linear.KimiLinearModel"),
    "llama": Family(llama.describe, "decoder.DecoderModel"),
    "qwen2": Family(qwen.describe_qwen2, "decoder.DecoderModel"),
    "qwen3": Family(qwen.describe_qwen3, "decoder.DecoderModel"),
    "qwen3_5": Family(qwen3_5.describe, "qwen3_5.Qwen35Model", qwen_images.load_processor),
    "qwen3_5_moe": Family(qwen3_5.describe, "qwen3_5.Qwen35Model", qwen_images.load_processor),
    "qwen3_5_moe_text": Family(qwen3_5.describe_text, "qwen3_5.Qwen35Model"),
    "qwen3_5_text": Family(qwen3_5.describe_text, "qwen3_5.Qwen35Model"),
    "qwen3_moe": Family(qwen.describe_qwen3_moe, "decoder.DecoderModel"),
}
READ_ELSEWHERE = {"dtype", "torch_dtype", "eos_token_id", "text_config.eos_token_id"}


def open_model(settings: Settings) -> Model:
    """Read and validate the model's config, and return its description. No weights are downloaded.

    The config and tokenizer files of a remote model are fetched if necessary, and --hf-overrides is applied.
    Raises a SetupError if Daybreak cannot serve the model with these settings.
    """
    folder = locate(settings.model, settings.revision)
    values = apply_overrides(read_json(folder / "config.json"), settings.hf_overrides)
    values = with_generation_overrides(values, settings.hf_overrides)
    config = Config(values)
    family = config.get("model_type", str)
    if family not in FAMILIES:
        raise SetupError(
            f"{settings.model} is of the family {family!r}, which Daybreak cannot serve. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}. `daybreak inspect` names the nearest."
        )
    quantization = read_quantization(folder, config)
    if settings.quantization == "ascend" and quantization.get("quant_method") != "ascend":
        raise SetupError(
            f"--quantization ascend is for ModelSlim checkpoints, and {settings.model} has no "
            f"{MODELSLIM_FILE}. Leave it out, or choose a scheme such as w8a8."
        )
    architecture = FAMILIES[family].describe(config)
    max_model_len = settings.max_model_len or architecture.max_positions
    check_common_keys(config, architecture, min(max_model_len, architecture.max_positions))
    # Only to reject unsupported keys before any download. A gateway reads the values later.
    read_generation_keys(folder, values)
    _check_overrides(settings, config)
    if max_model_len > architecture.max_positions:
        raise SetupError(
            f"--max-model-len is {max_model_len}, but {settings.model} has only "
            f"{architecture.max_positions} positions. Lower it or leave it out."
        )
    name = settings.served_model_name or settings.model
    if commit := folder.name if is_on_hub(settings.model) else None:
        log.info("Using %s at commit %s", settings.model, commit)
    return Model(name, folder, family, values, architecture, max_model_len, quantization, commit)


def load_image_processor(model: Model) -> ImageProcessor | None:
    """Return the model's image processor, or None for a text-only model."""
    read = None if model.architecture.image_token_id is None else FAMILIES[model.family].images
    return read(model) if read else None


def _check_overrides(settings: Settings, config: Config) -> None:
    """Raise if --hf-overrides sets a key that nothing reads for this model, and suggest a similar key.

    Keys inside `quantization_config` are not checked.
    """
    known = config.asked | READ_ELSEWHERE | REFUSED_KEYS
    for key in dotted_keys(settings.hf_overrides):
        if key not in known and "quantization_config." not in key:
            nested = [name for name in known if name.endswith(f".{key}")]
            close = sorted(nested, key=len) or difflib.get_close_matches(key, known, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else "Leave it out."
            raise SetupError(f"--hf-overrides sets `{key}`, which has no effect on this model. {remedy}")
