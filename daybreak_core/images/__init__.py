"""Decodes images and preprocesses them for vision encoders, without torch.

`base` decodes image files and defines the `ImageProcessor` interface. `idefics3` implements it with tiles,
and `qwen`, `glm5_next` and `kimi` on top of `patch_grid`. `pixels` holds the steps that they share, and
`processor_config` reads their settings from a model's files.
"""
