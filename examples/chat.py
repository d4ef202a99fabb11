"""Streams an answer, then asks for a second one as JSON that matches a schema.

python examples/chat.py [ADDRESS]
"""

import json
import sys

import daybreak

CITY = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "is_capital": {"type": "boolean"}},
    "required": ["name", "is_capital"],
    "additionalProperties": False,
}

with daybreak.Client(*sys.argv[1:]) as client:
    chat: list[daybreak.Message] = [{"role": "user", "content": "Which city is the Louvre in? Be brief."}]
    answer = ""
    for delta in client.chat_stream(chat, max_tokens=64, temperature=0):
        answer += delta.text
        print(delta.text, end="", flush=True)
    print()

    chat.append({"role": "assistant", "content": answer})
    chat.append({"role": "user", "content": "Describe that city in JSON."})
    reply = client.chat(chat, output_format={"json_schema": CITY}, max_tokens=64, temperature=0)
    print(json.loads(reply.text))
