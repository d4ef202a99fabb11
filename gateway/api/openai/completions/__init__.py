"""OpenAI's chat completions and completions, and vLLM's tokenizer routes."""
