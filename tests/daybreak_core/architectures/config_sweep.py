"""Varies each config key that transformers reads, and compares Daybreak's logits with transformers'."""

import copy
import inspect
import json
import re
import shutil
from contextlib import contextmanager
from functools import reduce
from unittest import mock

import numpy as np
import torch
import transformers
from PIL.Image import fromarray
from transformers.modeling_rope_utils import RopeParameters

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.mrope import ImageGrid
from daybreak_core.architectures.registry import FAMILIES, load_image_processor, open_model
from daybreak_core.errors import SetupError
from daybreak_core.settings import Settings
from daybreak_engine.scheduler.step import ImageEmbeddings
from testkit.checkpoints import TOKEN_ID
from testkit.engine import all_logits, embeddings_of, make_runner, random_tokens

ABSENT = "<absent>"
EXACT = {"backend": "reference", "quantization": "none", "dtype": "float32"}
IMAGE = TOKEN_ID["<image>"]
NEW_TOKENS = 3
TOLERANCE = 1e-4
# These keys say how transformers runs a model, not what it computes. Daybreak has flags for the dtypes.
NOT_THE_MODEL = re.compile(r"_.*|(torch_)?dtype|model_type|quantization_config|(attn|experts)_implementation")
ROPE_TYPES = ["default", *transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS]
LAYER_TYPES = ["full_attention", "sliding_attention", "chunked_attention", "linear_attention"]


def changed(config, changes):
    """Return the config with the changes applied. Each change is a path of keys and a value."""
    config = copy.deepcopy(config)
    for (*parents, key), value in changes:
        section = config
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        if value is ABSENT:
            section.pop(key, None)
        else:
            section[key] = copy.deepcopy(value)
    return config


def other_values(key, value, layers):
    """Return values to try in place of `value`, which is None if the key's type is unknown."""
    if key in ("rope_type", "type"):
        return ROPE_TYPES
    if key.endswith("layer_types") and not key.startswith(("mlp", "mtp")):
        return [[kind] * layers for kind in LAYER_TYPES] + ([value[::-1]] if value else [])
    if key == "per_layer_config":
        return [{"1": {"sliding_window": 5}}, {"1": {"rms_norm_eps": 0.1, "hidden_act": "relu"}}]
    if key == "kv_sharing_modes":
        return [["full"] * (layers - 1) + ["reuse"]]
    match value:
        case bool():
            return [not value]
        case int():
            return [value * 2 or 1, value // 2]
        case float():
            return [0.05 if value < 0.001 and value >= 0 else value / 2]
        case str():
            return ["relu"]
        case [_, *_]:
            return [value[::-1], value[1:]]
        case dict():
            return [{}]
    return [True, False, 5, 0.5]


@contextmanager
def recorded_reads():
    """Record the attributes that are looked up on each config object, including those that it lacks."""
    reads, usual = {}, transformers.PreTrainedConfig.__getattribute__

    def record(config, name):
        reads.setdefault(type(config), set()).add(name)
        return usual(config, name)

    with mock.patch.object(transformers.PreTrainedConfig, "__getattribute__", record):
        yield reads


class Sweep:
    """Runs a copy of one checkpoint in both transformers and Daybreak, under many changes to its config."""

    def __init__(self, source, folder, base_changes=()):
        self.folder = shutil.copytree(source, folder)
        self.config = changed(json.loads((source / "config.json").read_text()), base_changes)
        self.write([])
        self.model = open_model(Settings(model=str(folder)))
        # With seed 0, two of GLM's router scores tie exactly under one change, and either expert is right.
        self.prompt, self.inputs, self.image = random_tokens(90, seed=1), {}, None
        if self.model.architecture.vision:
            self.add_image()
        with recorded_reads() as self.reads:
            self.expected = self.run_transformers([])
        assert self.expected, "transformers cannot run the unchanged model"
        torch.testing.assert_close(
            self.run_daybreak([], self.expected[0]), self.expected[1], atol=TOLERANCE, rtol=0
        )

    def add_image(self):
        self.image = fromarray(np.random.default_rng(0).integers(0, 256, (5, 5, 3), np.uint8))
        self.image = self.image.resize((112, 84))
        if self.model.family == "idefics3":
            pixels = load_image_processor(self.model).pixels(self.image, "auto")
            self.inputs = {"pixel_values": torch.tensor(pixels[None])}
        else:
            name = "Glm5Next" if self.model.family == "glm5_next" else "Qwen2VL"
            processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(self.folder)
            self.inputs = dict(processor(self.image, return_tensors="pt"))
        self.prompt[10:10] = [IMAGE + 1, *[IMAGE] * len(self.embeddings(self.model)), IMAGE + 2]
        if "image_grid_thw" in self.inputs:
            self.inputs["mm_token_type_ids"] = (torch.tensor([self.prompt]) == IMAGE).int()

    def embeddings(self, model):
        return embeddings_of(self.folder, load_image_processor(model).pixels(self.image, "auto"), **EXACT)

    def write(self, changes):
        (self.folder / "config.json").write_text(json.dumps(changed(self.config, changes)))

    def keys(self):
        """Yield the path and current value of each key that transformers defines or either side reads."""
        self.write([])
        whole = transformers.AutoConfig.from_pretrained(self.folder)
        FAMILIES[self.model.family].describe(ours := Config(self.config))
        for place in [(), *((name,) for name in whole.sub_configs)]:
            config, stored = reduce(getattr, place, whole), reduce(dict.get, place, self.config)
            kind, values = type(config), config.to_dict() | stored
            # Keys that a constructor takes out of its keyword arguments never become attributes.
            source = inspect.getsource(kind) + inspect.getsource(transformers.PreTrainedConfig.__post_init__)
            names = {*re.findall(r'kwargs\.(?:get|pop|setdefault)\(\s*"(\w+)"', source), *kind.attribute_map}
            names |= {name for name in self.reads[kind] if not callable(getattr(kind, name, None))}
            # Daybreak must not act on a key that transformers ignores, either.
            names |= {key.split(".")[-1] for key in ours.asked if tuple(key.split(".")[:-1]) == place}
            for name in sorted((names | values.keys()) - whole.sub_configs.keys()):
                value = values.get(name, values.get(kind.attribute_map.get(name)))
                yield (*place, name), value
                inner = value if name in stored and isinstance(value, dict) else {}
                if name in ("rope_scaling", "rope_parameters") and values.get("rope_parameters"):
                    rope_names = [
                        *RopeParameters.__annotations__,
                        "type",
                        "mscale",
                        "mscale_all_dim",
                        "truncate",
                    ]
                    inner = dict.fromkeys(rope_names) | values["rope_parameters"]
                yield from (((*place, name, key), each) for key, each in inner.items())

    def changes(self):
        """Yield each (path, value) change to try, including setting a key to null and removing it."""
        layers = self.config.get("text_config", self.config)["num_hidden_layers"]
        for path, value in self.keys():
            if not NOT_THE_MODEL.fullmatch(path[-1]):
                for other in [*other_values(path[-1], value, layers), None, ABSENT]:
                    if changed(self.config, [(path, other)]) != self.config:
                        yield path, other

    def run_transformers(self, changes):
        """Return the tokens and logits of a short reply, or None if transformers cannot run the config."""
        self.write(changes)
        kind = transformers.AutoModelForImageTextToText if self.image else transformers.AutoModelForCausalLM
        try:
            network, report = kind.from_pretrained(self.folder, dtype=torch.float32, output_loading_info=True)
            reply = network.generate(
                torch.tensor([self.prompt]), **self.inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None,
                output_logits=True, return_dict_in_generate=True,
            )  # fmt: skip
        except Exception:
            return None
        if report["missing_keys"]:  # transformers has initialized some weights at random.
            return None
        return reply.sequences[0, :-1].tolist(), torch.cat(reply.logits)

    def describe(self, changes):
        """Return Daybreak's description of the changed model, or None if it refuses the config."""
        self.write(changes)
        try:
            return open_model(Settings(model=str(self.folder)))
        except SetupError:
            return None

    def run_daybreak(self, changes, tokens):
        model, images, grids = self.describe(changes), [], []
        runner = make_runner(self.folder, **EXACT)
        if model.architecture.vision:
            images = [ImageEmbeddings(np.flatnonzero(np.array(tokens) == IMAGE), self.embeddings(model))]
            if model.architecture.mrope:
                grids = [ImageGrid(11, load_image_processor(model).grid(self.image.size, "auto"))]
        elif self.image or model.max_model_len < len(tokens):
            raise SetupError("The gateway would refuse this prompt.")
        return all_logits(runner, tokens, images=images, grids=grids)[-NEW_TOKENS:]

    def faults(self, quick=False):
        """Return the changes that both implementations accept, but for which their logits differ.

        `quick` skips the changes that each need their own run: RoPE settings, and keys that Daybreak acts on.
        """
        ignored, faults = [], []
        for change in list(self.changes()):
            if (quick and is_rope(change[0])) or not (model := self.describe([change])):
                continue
            if model.architecture == self.model.architecture:
                ignored.append(change)
            elif not quick and self.differs(change):
                faults.append(change)
        # Most ignored changes do nothing in transformers either, so try them in groups, one value per key.
        rounds = []
        for change in filter(self.transformers_parses, ignored):
            free = (group for group in rounds if not any(overlap(path, change[0]) for path, _ in group))
            if (group := next(free, None)) is None:
                rounds.append(group := [])
            group.append(change)
        return faults + [change for group in rounds for change in self.effective(group)]

    def differs(self, change):
        """Return whether both implementations accept `change` and then give different logits."""
        try:
            ours = self.run_daybreak([change], self.expected[0])  # This refuses any change of shape.
        except SetupError:
            return False
        result = self.run_transformers([change])
        if result and result[0] != self.expected[0]:
            ours = self.run_daybreak([change], result[0])
        return result is not None and not torch.allclose(ours, result[1], atol=TOLERANCE, rtol=0)

    def transformers_parses(self, change):
        try:
            transformers.CONFIG_MAPPING[self.model.family].from_dict(changed(self.config, [change]))
        except Exception:
            return False
        return True

    def effective(self, changes):
        """Return the changes that affect transformers' result, found by bisection."""
        result = self.run_transformers(changes)
        if result and torch.allclose(result[1], self.expected[1], atol=TOLERANCE, rtol=0):
            return []
        if len(changes) == 1:
            return changes if result else []
        half = len(changes) // 2
        return self.effective(changes[:half]) + self.effective(changes[half:])


def is_rope(path):
    return any(key in ("rope_scaling", "rope_parameters", "rope_theta") for key in path)


def overlap(path, other):
    """Return whether one change could hide the other. Nested rope settings hide top-level ones."""
    is_nested = path[: len(other)] == other[: len(path)]
    are_siblings = path[:-1] == other[:-1] and is_rope(path[:-1]) and "type" not in path[-1] + other[-1]
    return is_nested or (is_rope(path) and is_rope(other) and not are_siblings)
