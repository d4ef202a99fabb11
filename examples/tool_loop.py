"""Runs a tool-calling loop: executes the model's calls and sends back the results until it answers.

python examples/tool_loop.py [ADDRESS]
"""

import json
import sys

import daybreak

WEATHER = {
    "name": "get_weather",
    "description": "The current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "strict": True,  # Constrains the arguments to match the schema.
}


def get_weather(city: str) -> str:
    return json.dumps({"city": city, "celsius": 17, "sky": "cloudy"})


with daybreak.Client(*sys.argv[1:]) as client:
    chat: list[daybreak.Message] = [{"role": "user", "content": "What is the weather in Paris?"}]
    for _ in range(5):
        reply = client.chat(chat, tools=[WEATHER], max_tokens=128, temperature=0)
        chat.append(reply.message)
        if reply.finish_reason != "tool_calls":
            break
        for call in reply.tool_calls:
            result = get_weather(**json.loads(call.arguments))
            print(f"{call.name}({call.arguments}) -> {result}")
            chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(reply.text)
