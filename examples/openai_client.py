"""A parsed answer, a tool round trip and embeddings, through OpenAI's client.

pip install openai
nextok serve &
python examples/openai_client.py [URL]
"""

import json
import sys

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

client = OpenAI(base_url=(sys.argv[1:] or ["http://127.0.0.1:8000/v1"])[0], api_key="unused")
settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 100}


class Person(BaseModel):
    name: str
    age: int


class Weather(BaseModel):
    """Look up today's weather."""

    city: str


messages = [{"role": "user", "content": "Ada is 36 years old. Give her name and age."}]
answer = client.chat.completions.parse(messages=messages, response_format=Person, **settings)
print("Parsed:", answer.choices[0].message.parsed)

# A model that was trained to use tools needs no tool_choice. The default one was not.
messages = [{"role": "user", "content": "What is the weather in Paris?"}]
tools = [pydantic_function_tool(Weather)]
answer = client.chat.completions.create(
    messages=messages, tools=tools, tool_choice="required", **settings
)
messages.append(answer.choices[0].message)
for call in answer.choices[0].message.tool_calls:
    print("Called:", call.function.name, city := json.loads(call.function.arguments)["city"])
    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"It is sunny in {city}."})
answer = client.chat.completions.create(messages=messages, **settings)
print("Answer:", answer.choices[0].message.content)

# For search, serve an embedding model, such as sentence-transformers/all-MiniLM-L6-v2.
vectors = client.embeddings.create(model=settings["model"], input=["A cat", "A dog"]).data
print("Embedded:", len(vectors), "texts in", len(vectors[0].embedding), "dimensions")
