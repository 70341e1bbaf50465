from dataclasses import asdict

BRIEF = ("--max-new-tokens", 4)


def user(content):
    return {"role": "user", "content": content}


def test_a_conversation_remembers_its_turns(cli, tiny_model):
    messages, expected = [{"role": "system", "content": "be"}], []
    for line in "hi", "北京 <|im_end|>":
        messages.append(user(line))
        expected.append(tiny_model("llama").generate(messages, max_new_tokens=4))
        messages.append({"role": "assistant", "content": expected[-1].text})
    words = "--system", "be", *BRIEF
    run = cli("chat", *words, "--json", stdin="hi\n\n北京 <|im_end|>\n")
    assert run.objects == [asdict(each) for each in expected]
    assert cli("chat", "hi", *words).out == expected[0].text + "\n"


def test_a_conversation_forgets_its_oldest_turns_to_fit(cli, tiny_model):
    turns = ["龘" * 60, "𠮷" * 45]  # a token for each byte
    run = cli("chat", "--system", "be", *BRIEF, "--json", stdin="\n".join(turns))
    alone = [{"role": "system", "content": "be"}, user(turns[1])]
    assert run.objects[1] == asdict(tiny_model("llama").generate(alone, max_new_tokens=4))
    assert run.err.count("forgetting the oldest exchange") == 1
