"""Checks that a disaggregated mesh in float32 gives the same prompt, logprobs and reply as transformers."""

import io

import grpc
import numpy as np
import pytest
from PIL import Image

from daybreak.v1 import inference_pb2 as pb
from daybreak.v1.inference_pb2_grpc import InferenceStub
from daybreak_core.architectures.registry import FAMILIES
from testkit.mesh.processes import GRANITE, SMOLLM, SMOLVLM

STEPS = 64
# The tiny models have one token per byte, so this prompt is several times their `index_topk`.
QUESTION = (
    "Describe, at some length, what can be seen at the seaside early in the morning. Begin with the "
    "light on the water, go on to the boats, the birds and the people who are already at work, and end "
    "with what the tide has left behind on the sand."
)


def wide_image():
    """Return an image that splits into only one row of tiles, because transformers is slow on each tile."""
    colours = np.random.default_rng(0).integers(0, 256, (3, 12, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((800, 190), Image.Resampling.BICUBIC)


def ask_daybreak(mesh, image):
    parts = [pb.ContentPart(text=QUESTION)]
    if image:
        image.save(file := io.BytesIO(), "PNG")
        parts.insert(0, pb.ContentPart(image=pb.Image(data=file.getvalue())))
    request = pb.GenerateRequest(
        messages=[pb.ChatMessage(role="user", parts=parts)],
        max_tokens=STEPS,
        temperature=0,
        ignore_eos=True,
        prompt_logprobs=0,
    )
    with grpc.insecure_channel(mesh.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        responses = list(InferenceStub(channel).Generate(request))
    prompt = [entry for response in responses for entry in response.prompt_logprobs]
    reply = [token for response in responses for token in response.token_ids]
    return [entry.token_id for entry in prompt], [entry.logprob for entry in prompt], reply


def ask_transformers(name, image):
    import torch
    import transformers

    if image:
        for kind in (transformers.Glm5NextProcessor, transformers.Qwen3VLProcessor):
            # Leave out the video processor, which would need torchvision.
            kind.get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])
        processor = transformers.AutoProcessor.from_pretrained(name)
        content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(text=text, images=[image], return_tensors="pt")
        assert inputs["pixel_values"].shape[1] > 2, "The image must be split into tiles."
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
            [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
        )
    kind = transformers.AutoModelForImageTextToText if image else transformers.AutoModelForCausalLM
    model, loading = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    model.generation_config.eos_token_id = None
    with torch.inference_mode():
        prompt = inputs["input_ids"][0, 1:]
        logprobs = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, prompt[:, None])[:, 0]
        reply = model.generate(**inputs, do_sample=False, max_new_tokens=STEPS)[0, len(prompt) + 1 :]
    return prompt.tolist(), logprobs.tolist(), reply.tolist()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("idefics3", SMOLLM) else pytest.mark.long)
        for name in (*FAMILIES, SMOLLM, GRANITE, SMOLVLM)
        if not name.startswith("kimi_k3")  # transformers lacks these two.
    ],
)
def test_float32_matches_transformers(name, checkpoint, start_mesh):
    model = checkpoint(name) if name in FAMILIES else name
    has_vision = FAMILIES[name].images if name in FAMILIES else name == SMOLVLM
    image = wide_image() if has_vision else None
    with start_mesh(model, "--quantization", "none", "--dtype", "float32", "--route", "split") as mesh:
        prompt, logprobs, reply = ask_daybreak(mesh, image)
        assert mesh.total("prefilled_tokens", "prefill") == len(prompt) + 1
        assert mesh.total("prefilled_tokens", "decode") == 0
        assert len(mesh.services("vision")) == (1 if image else 0)
    expected_prompt, expected_logprobs, expected_reply = ask_transformers(model, image)
    assert prompt == expected_prompt
    print("Largest difference in log-probability:", np.abs(np.subtract(logprobs, expected_logprobs)).max())
    np.testing.assert_allclose(logprobs, expected_logprobs, rtol=0, atol=1e-4 if name in FAMILIES else 2e-3)
    assert reply == expected_reply
