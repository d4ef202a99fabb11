"""Lists the options of other servers and APIs that Daybreak rejects instead of ignoring.

Ignoring one of these would silently give a different reply from the one that the client asked for. Each table
maps an option's name to its neutral values, which are accepted because they change nothing.
"""

from collections.abc import Mapping

from gateway.api.http.body import UnsupportedOptions

UNSUPPORTED_IN_CHATS: UnsupportedOptions = {
    "documents": ([],),
    "chat_template": (),
    "mm_processor_kwargs": ({},),
}
# The fields in which other APIs take media, next to a message's content or next to the prompt.
MEDIA_FIELDS: UnsupportedOptions = dict.fromkeys(
    (
        "image", "images", "image_url", "image_urls", "image_data", "audio_data", "video", "videos",
        "video_data", "multi_modal_data", "experimental_attachments",
    ),
    ("", [], {}),
)  # fmt: skip
# Other servers' names for a prompt, or for a part of one.
PROMPT_FIELDS: UnsupportedOptions = {
    **MEDIA_FIELDS,
    **dict.fromkeys(("system_prompt", "prompt_token_ids", "input_ids"), ("", [])),
}
REASONING_BUDGETS = ("thinking_budget", "thinking_budget_tokens", "reasoning_budget", "max_reasoning_tokens")
# Fields that change a reply on vLLM, SGLang, llama.cpp, Ollama, transformers or a hosted API.
UNSUPPORTED_IN_GENERATION: UnsupportedOptions = {
    **PROMPT_FIELDS,
    # Search and sampling.
    **dict.fromkeys(("best_of", "num_beams", "num_return_sequences", "n_cmpl"), (1,)),
    **dict.fromkeys(("length_penalty", "typical_p", "typ_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("sequence_bias", "begin_suppress_tokens", "force_words_ids"), ([], {})),
    **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "top_a"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), (0, -1)),
    **dict.fromkeys(("bad_words", "bad_words_ids", "suppress_tokens", "logits_processors"), ([],)),
    **dict.fromkeys(("allowed_token_ids", "custom_logit_processor", "repetition_detection"), ()),
    "use_beam_search": (False,),
    # Stop conditions.
    **dict.fromkeys(("n_predict", "num_predict"), (-1,)),
    **dict.fromkeys(("min_length", "n_indent"), (0,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("end_id", "forced_eos_token_id", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("stop_regex", "eos_token_id"), ([],)),
    # The form of the output.
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_hidden_states"), (False,)),
    **dict.fromkeys(("prompt_logprobs", "logprob_token_ids"), ()),
    "n_probs": (0,),
    "separate_reasoning": (True,),
    "reasoning_format": ("auto", "deepseek", "parsed"),
    # Structured output and reasoning.
    **dict.fromkeys(("guided_whitespace_pattern", "structural_tag", "regex", "ebnf", "format"), ()),
    **dict.fromkeys(("guided_decoding", "response_schema"), ({},)),
    **dict.fromkeys(REASONING_BUDGETS, (-1,)),
    "grammar_lazy": (False,),
    "enable_search": (False,),
    # Adapters.
    **dict.fromkeys(("lora", "lora_path", "lora_request", "adapter_id"), ("", [])),
    # Objects that hold more options.
    **dict.fromkeys(("extra_body", "options", "sampling_params", "generation_config", "vllm_xargs"), ({},)),
    **dict.fromkeys(("nvext", "parameters", "custom_params"), ({},)),
}
REMEDIES = {
    **dict.fromkeys(
        ("extra_body", "options", "sampling_params", "parameters"), "Put its fields in the body itself."
    ),
    **dict.fromkeys(MEDIA_FIELDS, "Give each image as a part of a message's `content`."),
    **dict.fromkeys(("eos_token_id", "end_id"), "Give `stop_token_ids`."),
    "sequence_bias": "Give `logit_bias`.",
    **dict.fromkeys(("n_predict", "num_predict"), "Give `max_tokens`."),
    **dict.fromkeys(
        ("lora", "lora_path", "lora_request", "adapter_id"), "Serve a model with the adapter merged in."
    ),
    "repeat_penalty": "Give `repetition_penalty`.",
}
# Options that only some of the four REST APIs have. An API with no field of that name rejects the option.
OPTIONS_OF_OTHER_APIS: UnsupportedOptions = {
    **dict.fromkeys(("prompt", "messages", "input", "instructions", "system"), ("", [])),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema"), ()),
    **dict.fromkeys(
        ("reasoning_effort", "thinking_token_budget", "output_format", "enable_thinking", "think"), ()
    ),
    **dict.fromkeys(("structured_outputs", "output_config", "text", "reasoning", "thinking"), ({},)),
    **dict.fromkeys(("tools", "stop", "stop_sequences", "include"), ([],)),
    **dict.fromkeys(("resumable", "return_token_ids", "logprobs", "echo", "store"), (False,)),
    **dict.fromkeys(("add_special_tokens", "continue_final_message"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning", "parallel_tool_calls"), (True,)),
    "chat_template_kwargs": ({},),
    "grammar": ("",),
    "n": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
}


def other_names_of_options(names: Mapping[str, str]) -> dict[str, str]:
    """Map other servers' option names, such as `max_new_tokens`, to the names that one REST API expects.

    The result serves as `Body.other_names`, which rejects those options with an error that suggests the right
    name. `names` maps the gateway's field names to that API's names, where the two differ.
    """
    others = {
        **dict.fromkeys(("random_seed", "sampling_seed"), "seed"),
        **dict.fromkeys(("max_new_tokens", "max_length", "max_gen_len"), "max_tokens"),
        "min_new_tokens": "min_tokens",
        **dict.fromkeys(("stop_words", "stop_strings", "stopping_strings", "stop_sequence"), "stop"),
        "chat_template_args": "chat_template_kwargs",
    }
    return {other: names.get(field, field) for other, field in others.items()}
