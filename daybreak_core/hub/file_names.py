"""Names the files of a model that Daybreak reads."""

from pathlib import Path

from daybreak_core.architectures.config import read_json
from daybreak_core.architectures.quantization import MODELOPT_FILE, MODELSLIM_FILE

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MODELSLIM_INDEX = "quant_model_weights.safetensors.index.json"
TIKTOKEN_FILE = "tiktoken.model"
TEMPLATES_FOLDER = "additional_chat_templates"
ADAPTER_FILE = "adapter_config.json"
# The files that Daybreak reads, apart from the weights, their index and their manifest.
SETTINGS_FILES = (
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", TIKTOKEN_FILE,
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json", "preprocessor_config.json",
    "processor_config.json", "added_tokens.json", f"{TEMPLATES_FOLDER}/default.jinja",
    f"{TEMPLATES_FOLDER}/tool_use.jinja", MODELOPT_FILE, MODELSLIM_FILE,
)  # fmt: skip
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def image_settings_file(folder: Path) -> Path:
    """Return the file that holds the model's image processor settings.

    Newer checkpoints have them under `image_processor` in processor_config.json, and older ones in
    preprocessor_config.json. The latter path is the fallback, and is returned even if there is no such file.
    """
    path = folder / "processor_config.json"
    is_there = path.exists() and read_json(path).get("image_processor") is not None
    return path if is_there else folder / "preprocessor_config.json"


def is_metadata_file(name: str) -> bool:
    """Return whether a file is a config, tokenizer or template file.

    `name` is a path within the model's folder. Any top-level .json or .jinja file counts, including the
    weights' index and the manifest. Whoever opens a model downloads these files, and only workers download
    the weights.
    """
    folder, _, base = name.rpartition("/")
    if folder:  # Other folders hold other formats, such as ONNX.
        return folder == TEMPLATES_FOLDER and base.endswith(".jinja")
    return name.endswith((".json", ".jinja")) or name == TIKTOKEN_FILE
