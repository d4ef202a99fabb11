"""Holds the logic behind each command but `serve`, in a module or package named for the command.

`batch`, `chat`, `drain`, `rollout` and `status` call a running gateway, and `bench` and `eval` call any
OpenAI-compatible server, all through `daybreak_cli.http`. `doctor`, `inspect`, `key`, `plan` and `quantize`
work on this host. `verify` does both. `sample_images` generates the images that `eval` and `verify` send.
"""
