"""Where a model's files are: a folder, or the Hugging Face cache."""

from pathlib import Path


def locate(model: str) -> Path:
    """The folder with the model's config and tokenizer, downloading them if `model` is a hub name."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja"]))


def fetch_weights(model: str) -> None:
    """Make sure that the folder from `locate` holds the safetensors files too."""
    if not Path(model).is_dir():
        from huggingface_hub import snapshot_download

        snapshot_download(model, allow_patterns=["*.safetensors"])
