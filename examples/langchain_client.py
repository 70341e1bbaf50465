"""A parsed answer, a tool round trip and embeddings, through LangChain.

pip install langchain-openai
nextok serve &
python examples/langchain_client.py [URL]
"""

import sys

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

server = {
    "base_url": (sys.argv[1:] or ["http://127.0.0.1:8000/v1"])[0],
    "api_key": "unused",
    "model": "SmolLM2-135M-Instruct",
}
chat = ChatOpenAI(temperature=0, max_tokens=100, **server)


class Person(BaseModel):
    name: str
    age: int


@tool
def weather(city: str) -> str:
    """Look up today's weather."""
    print("Called: weather", city)
    return f"It is sunny in {city}."


reader = chat.with_structured_output(Person)
print("Parsed:", reader.invoke("Ada is 36 years old. Give her name and age."))

# A model that was trained to use tools needs no tool_choice. The default one was not.
messages = [HumanMessage("What is the weather in Paris?")]
messages.append(chat.bind_tools([weather], tool_choice="required").invoke(messages))
messages += [weather.invoke(call) for call in messages[-1].tool_calls]
print("Answer:", chat.invoke(messages).content)

# Otherwise LangChain sends the ids of OpenAI's tokenizer, and not the text.
embeddings = OpenAIEmbeddings(check_embedding_ctx_length=False, **server)
vectors = embeddings.embed_documents(["A cat", "A dog"])
print("Embedded:", len(vectors), "texts in", len(vectors[0]), "dimensions")
