"""Tool calls under each family's own chat template, as llama.cpp's source package has them."""

import json

import pytest
from chatting import ARGUMENTS, WEATHER, saying
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks import conversion
from nextok.text.tools import call_format

pytestmark = pytest.mark.llama

WRITE_CALLS = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "ibm-granite-granite-4.0",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "LFM2.5-8B-A1B",
]
OTHERS = [
    "HuggingFaceTB-SmolLM3-3B",
    "ibm-granite-granite-3.3-2B-Instruct",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
]
QUESTION = {"role": "user", "content": "Will it rain?"}
FUNCTION = {"name": "weather", "arguments": ARGUMENTS}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def source(name):
    return (conversion.llama_cpp_source() / f"models/templates/{name}.jinja").read_text("utf-8")


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_we_expect_calls_as_the_template_writes_them(name):
    call = {"id": "123456789", "type": "function", "function": FUNCTION}
    chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    settings = {"chat_template": source(name), "bos_token": "", "eos_token": ""}
    (theirs,), _ = render_jinja_template([chat], tools=[WEATHER], **settings)
    # Mistral's adds the id that the client chose, and LFM's quotes strings as Python does.
    theirs = theirs.replace(', "id": "123456789"', "").replace("'02134'", '"02134"')
    assert call_format(source(name)).write([("weather", ARGUMENTS)]) in theirs


@pytest.mark.parametrize("name", WRITE_CALLS + OTHERS)
def test_a_round_trip(name):
    written = call_format(source(name)).write([("weather", ARGUMENTS)])
    model = saying(written, template=source(name))
    (call,) = model.generate([QUESTION], tools=[WEATHER], **NO_THINKING).tool_calls
    assert call["function"] == FUNCTION and "Look up the weather." in model.last_prompt()
    call["function"] = FUNCTION | {"arguments": json.dumps(ARGUMENTS)}
    answer = {"role": "assistant", "content": None, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Drizzle"}
    model.generate([QUESTION, answer, result], tools=[WEATHER], **NO_THINKING)
    assert 0 < model.last_prompt().index("02134") < model.last_prompt().index("Drizzle")
