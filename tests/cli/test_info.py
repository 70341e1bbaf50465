import math

import pytest

import nextok


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bert"])
def test_info_matches_transformers(cli, oracle, tiny_folder, name):
    (facts,) = cli("info", tiny_folder(name), "--json", model=None).objects
    config = oracle(name).config
    assert facts["parameters"] == sum(math.prod(p.shape) for p in oracle(name).parameters())
    assert (facts["family"], facts["vocab_size"]) == (config.model_type, config.vocab_size)
    if name != "bert":
        assert config.eos_token_id in [token["token_id"] for token in facts["end_tokens"]]
    assert f"{facts['parameters']:,}" in cli("info", "-m", tiny_folder(name), model=None).out


def test_info_shows_the_installation_and_the_defaults(cli, altered):
    assert cli("info", "--json", model=None).objects[0]["version"] == nextok.__version__
    shown = cli("info", altered("t5", num_beams=3, max_length=21), model=None).out
    assert "max-new-tokens 20, num-beams 3" in shown
