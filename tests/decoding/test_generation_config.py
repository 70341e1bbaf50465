"""A checkpoint's generation settings, beside the caller's options."""

import pytest
from tiny import edit_json

import nextok
from nextok import NextokError
from nextok.decoding.params import checked


@pytest.mark.parametrize(
    ("checkpoint", "given", "expected"),
    [
        ({}, {}, {"do_sample": False, "top_k": 0, "max_new_tokens": 256}),
        ({}, {"temperature": 1.0}, {"do_sample": True, "top_k": 0}),
        ({}, {"top_p": 0.9}, {"do_sample": True}),
        ({}, {"top_p": 1.0, "top_k": 0, "min_p": 0}, {"do_sample": False}),
        ({}, {"temperature": 0.7, "do_sample": False}, {"do_sample": False}),
        ({"temperature": 0.7, "top_k": 20}, {}, {"do_sample": False}),
        ({"do_sample": True, "top_k": 20}, {"top_k": None}, {"do_sample": True, "top_k": 20}),
        ({"do_sample": True}, {"temperature": 0}, {"do_sample": False}),
        ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.0}, {"repetition_penalty": 1.0}),
        ({"max_length": 30, "min_length": 8}, {}, {"max_new_tokens": 27, "min_new_tokens": 5}),
        ({"max_length": 30}, {"max_new_tokens": 99}, {"max_new_tokens": 99}),
        ({"temperature": 0}, {"top_p": 0.9}, {"do_sample": True, "temperature": 1}),
        ({"top_p": 7}, {"top_p": 1.0}, {"top_p": 1.0}),
    ],
)
def test_the_caller_outranks_the_checkpoint(checkpoint, given, expected, altered):
    defaults = nextok.load(altered("gpt2", **checkpoint))._runtime.generation_config
    options = defaults.resolve(checked(given), prompt_length=3)
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    "setting", [{"num_beam_groups": 2, "num_beams": 4}, {"top_p": 7}, {"max_length": "long"}]
)
def test_a_setting_that_cannot_be_obeyed_is_named(setting, altered):
    model = nextok.load(altered("gpt2", **setting))
    with pytest.raises(NextokError, match=f"checkpoint.*{next(iter(setting))}"):
        model.generate("a")
    assert len(model.predict("a")) == 5


@pytest.mark.parametrize(
    ("setting", "blocked", "free"),
    [
        ({"penalty_alpha": 0.6, "top_k": 4}, [{}, {"max_new_tokens": 1}],
         [{"penalty_alpha": 0}, {"top_k": 1, "do_sample": False}, {"temperature": 0},
          {"top_p": 0.9}, {"num_beams": 2}]),
        ({"forced_decoder_ids": [[1, 9], [2, None]]}, [{}, {"num_beams": 2}],
         [{"forced_decoder_ids": []}, {"prompt": [9, 9]}]),
        ({"max_time": 5.0}, [{}, {"do_sample": True}], []),
        ({"num_beam_groups": 2, "num_beams": 4}, [{}], [{"num_beams": 1}, {"num_beam_groups": 1}]),
        ({"dola_layers": "high"}, [{}], [{"num_beams": 2}]),
        ({"typical_p": 0.5}, [{"top_k": 5}], [{}, {"top_k": 5, "typical_p": 1.0}]),
        ({"exponential_decay_length_penalty": [1, 1.5]}, [{}], [{"max_new_tokens": 2}]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)  # fmt: skip
def test_a_lacking_setting_blocks_only_the_calls_that_it_bears_on(setting, blocked, free, altered):
    name, model = next(iter(setting)), nextok.load(altered("gpt2", **setting))
    others = nextok.load(altered("gpt2", **setting | {name: ...}))
    common = {"prompt": [9], "max_new_tokens": 3, "seed": 1}
    for options in blocked:
        with pytest.raises(NextokError, match=f"checkpoint sets {name}.*ignore_settings=.{name}"):
            model.generate(**common | options)
    lifted = [blocked[0] | {name: None}, blocked[0] | {"ignore_settings": [name]}]
    for options in free + lifted:
        assert model.generate(**common | options) == others.generate(**common | options)
    with pytest.raises(NextokError, match=f"does not support {name}"):
        model.generate([9], **{name: setting[name]})


def test_end_tokens_are_the_union_of_the_files(altered):
    folder = altered("gpt2", eos_token_id=[30])
    edit_json(folder / "config.json", eos_token_id=31)
    model = nextok.load(folder)
    for end in 30, 31, model.tokenizer.eos:
        result = model.generate("a", logit_bias={end: 1e3})
        assert (result.token_ids, result.text, result.finish_reason) == ([end], "", "stop")
