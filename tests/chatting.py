"""Toy chat models that like to say a given reply, under a template for each form of tool call."""

import json
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from text.tokenizer_cases import byte_level, write
from toy import toy_around

from nextok.text.tokenizers.loading import load_tokenizer

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Look up the weather.",
        "parameters": {
            "type": "object",
            "properties": {"postcode": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["postcode"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ARGUMENTS = {"postcode": "02134", "days": 2}
_JSON = json.dumps(ARGUMENTS)
_CALL = f'{{"name": "weather", "arguments": {_JSON}}}'
_OTHER = '{"name": "clock", "arguments": {}}'
# What a family's template holds, and how its models call the weather and then the clock.
FORMS = {
    "hermes": (
        "<tool_call>",
        f"<tool_call>\n{_CALL}\n</tool_call>\n<tool_call>\n{_OTHER}\n</tool_call>",
    ),
    "xml": (
        "<tool_call><function=",
        "<tool_call>\n<function=weather>\n<parameter=postcode>\n02134\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "granite": ("<|tool_call|>", f"<|tool_call|>[{_CALL}, {_OTHER}]"),
    "mistral": ("[TOOL_CALLS]", f"[TOOL_CALLS][{_CALL}, {_OTHER}]"),
    "mistral 3": ("[ARGS]", f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]clock[ARGS]{{}}"),
    "lfm2": (
        "List of tools:",
        '<|tool_call_start|>[weather(postcode="02134", days=2), clock()]<|tool_call_end|>',
    ),
    "llama3": ('"parameters": ', f'{{"name": "weather", "parameters": {_JSON}}}'),
}
CALLS = FORMS["hermes"][1]
_SPECIAL = "<|im_end|> <|im_start|> <|tool_call|> <|tool_call_start|> <|tool_call_end|>"
_TEMPLATE = """{# SIGN #}{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }} {{ m.reasoning_content }}{{ m.content + '' }}
{%- for call in m.tool_calls %}[{{ call.function.name }}
{%- for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}]
{%- endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}OPENING{% endif %}"""
_THINKING = {
    None: "",
    "possible": "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    "open": "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
    "always": "<think>\n",
}


@cache
def tokenizer_with(template):
    backend, folder = byte_level(), Path(mkdtemp())
    backend.add_special_tokens([*_SPECIAL.split(), "[TOOL_CALLS]", "[ARGS]"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>"])
    backend.save(str(folder / "tokenizer.json"))
    write(folder, tokenizer_config={"eos_token": "<|im_end|>", "chat_template": template})
    tokenizer = load_tokenizer(folder)
    for path in [*folder.iterdir()]:
        path.unlink()
    folder.rmdir()
    return tokenizer


def saying(reply, form="hermes", thinking=None, template=None):
    """Off its script, it likes to end strings, numbers and its turn. `prompts` has what it read."""
    own = _TEMPLATE.replace("SIGN", FORMS[form][0]).replace("OPENING", _THINKING[thinking])
    tokenizer = tokenizer_with(template or own)
    script = [*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos]
    closing = [tokenizer.encode(each, add_special_tokens=False)[0] for each in '"})\n<']

    def logits(tokens):
        if not prompts or tokens[: len(prompts[-1])] != prompts[-1] or tokens == prompts[-1]:
            prompts.append(tokens)
        said, row = tokens[len(prompts[-1]) :], np.zeros(tokenizer.size)
        row[[*closing, tokenizer.eos]] = 4
        if said == script[: len(said)] and len(said) < len(script):
            row[script[len(said)]] = 40
        return row

    def opened(source=()):
        prompts.append([-1])  # so that a longer conversation is not taken for the last one's reply
        return open_state(source)

    model, prompts = toy_around(tokenizer, logits), []
    engine = model._runtime.engine
    open_state, engine.open, engine.context_length = engine.open, opened, 4000
    model._runtime.scheduler.speculator = None
    model._runtime.prompts = type(model._runtime.prompts)(
        **vars(model._runtime.prompts) | {"context_length": 4000}
    )
    model.last_prompt = lambda: tokenizer.decode(prompts[-1], skip_special_tokens=False)
    return model
