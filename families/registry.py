"""From the settings to a described model."""

from collections.abc import Callable

from families import granitemoe, idefics3, llama
from families.config import Config, merged, read_json
from families.description import Architecture, Model
from families.source import locate
from mesh.errors import SetupError
from mesh.settings import Settings

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "granitemoe": granitemoe.describe,
    "idefics3": idefics3.describe,
    "llama": llama.describe,
}


def open_model(settings: Settings) -> Model:
    """Read and check the model's config. No weights are downloaded."""
    folder = locate(settings.model)
    values = merged(read_json(folder / "config.json"), settings.hf_overrides)
    config = Config(values)
    family = config.get("model_type", str)
    if family not in FAMILIES:
        raise SetupError(
            f"{settings.model} is of the family {family!r}, which Daybreak cannot serve. "
            f"Choose a model of one of these: {', '.join(FAMILIES)}."
        )
    for section in (config, config.section("text_config")):
        if "quantization_config" in section:
            method = section.section("quantization_config").get("quant_method", str, "an unnamed method")
            raise SetupError(
                f"{settings.model} is stored quantized by {method}, which Daybreak cannot read. "
                "Serve the float checkpoint, with --quantization."
            )
    architecture = FAMILIES[family](config)
    max_model_len = settings.max_model_len or architecture.max_positions
    if max_model_len > architecture.max_positions:
        raise SetupError(
            f"--max-model-len is {max_model_len}, but {settings.model} has only "
            f"{architecture.max_positions} positions. Lower it or leave it out."
        )
    name = settings.served_model_name or settings.model
    return Model(name, folder, family, values, architecture, max_model_len)
