"""Finds, downloads and verifies a model's files.

`source` is the entry point. It resolves a model's name to a local folder, through `huggingface` (with
`download`) or `object_store`; both make their network calls through `remote_calls`. `file_names` names the
files that matter, `hashes` checks them against a `manifest`, and `safetensors_headers` reads tensor
shapes without downloading the weights. `bundle` packs the small files for a gateway that has no copy of them.
"""
