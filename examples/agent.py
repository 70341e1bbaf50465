"""An agent with one tool, through the OpenAI Agents SDK and `/v1/responses`.

pip install openai-agents
nextok serve &
python examples/agent.py [URL]
"""

import sys

import agents
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)  # or the SDK sends each run to OpenAI
client = AsyncOpenAI(base_url=(sys.argv[1:] or ["http://127.0.0.1:8000/v1"])[0], api_key="unused")


@agents.function_tool
def weather(city: str) -> str:
    """Look up today's weather."""
    print("Called: weather", city)
    return f"It is sunny in {city}."


agent = agents.Agent(
    name="Forecaster",
    model=agents.OpenAIResponsesModel("SmolLM2-135M-Instruct", client),
    tools=[weather],
    # The SDK lifts tool_choice after the first call. A model trained to use tools needs none.
    model_settings=agents.ModelSettings(tool_choice="required", temperature=0, max_tokens=100),
)
print("Answer:", agents.Runner.run_sync(agent, "What is the weather in Paris?").final_output)
