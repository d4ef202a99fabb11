"""Turns a shorthand for parallel sizes, such as "tp2 pp2 ep", into settings and flags."""

from daybreak_core.settings import Settings

NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "cp": "decode_context_parallel_size",
}


def parallel_sizes(kinds):
    """Return the `Settings` fields for a shorthand such as "tp2 ep"."""
    return {NAMES[kind[:2]]: int(kind[2:]) for kind in kinds.split() if kind != "ep"} | (
        {"enable_expert_parallel": True} if "ep" in kinds.split() else {}
    )


def flags(kinds):
    """Return the command-line flags for a shorthand such as "tp2 ep"."""
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in parallel_sizes(kinds).items()
    ]


def settings_for(folder, kinds="", **options):
    """Return settings for a checkpoint with these parallel sizes, in float32 unless quantized."""
    exact = {} if "quantization" in options else {"quantization": "none", "dtype": "float32"}
    common = {"cache_dir": folder.parent / "cache", "max_model_len": 1024, "threads": 1}
    return Settings(**{"model": str(folder)} | common | exact | parallel_sizes(kinds) | options)
