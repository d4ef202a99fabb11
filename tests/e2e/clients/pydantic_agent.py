"""Runs a pydantic-ai agent against a server, and prints the results as JSON.

Run it in pydantic-ai's own environment, as `pydantic_agent.py API URL KEY MODEL`.
"""

import asyncio
import json
import sys

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider


class Place(BaseModel):
    city: str
    country: str


async def main(api, url, key, name):
    if api == "messages":
        model = AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key=key))
    else:
        kind = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel}[api]
        model = kind(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=key))
    # pydantic-ai drops the `temperature` setting for an unknown Anthropic model, so use `extra_body`.
    settings, asked = {"extra_body": {"temperature": 0}, "max_tokens": 96}, []

    def get_weather(city: str) -> str:
        """The current weather in a city."""
        asked.append(city)
        return "17 degrees and cloudy"

    agent = Agent(model, tools=[get_weather], model_settings=settings)
    async with agent.run_stream("What is the weather in Paris?") as result:
        pieces = [piece async for piece in result.stream_text(delta=True, debounce_by=None)]
    typed = await Agent(model, output_type=Place, model_settings=settings).run("I live in Paris, France.")
    print(json.dumps({"asked": asked, "pieces": pieces, "typed": typed.output.model_dump()}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
