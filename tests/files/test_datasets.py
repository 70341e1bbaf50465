import json

import pytest

from nextok.files.datasets import read_examples

DECODER = "text", "pairs", "chat"


@pytest.fixture
def read(tmp_path):
    def read(name, content, shapes=DECODER):
        if not isinstance(content, str):
            content = "".join(json.dumps(each) + "\n" for each in content)
        (tmp_path / name).write_text(content, "utf-8")
        return [example.value for example in read_examples(str(tmp_path / name), shapes, None)]

    return read


def test_a_passage_that_first_appears_late_is_kept(read):
    records = [{"instruction": "Greet.", "output": "Hi"}] * 300
    records.append({"instruction": "Add.", "input": "1 2", "output": "3"})
    assert read("a.jsonl", records) == [("Greet.", "Hi")] * 300 + [("Add.\n\n1 2", "3")]


def test_a_system_prompt_is_used_or_reported(read, caplog):
    turns = [{"from": "human", "value": "Hi"}, {"role": "Assistant", "content": "Hello"}]
    (messages,) = read("a.jsonl", [{"system": "Be brief.", "conversations": turns}])
    expected = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello")]
    assert [(message["role"], message["content"]) for message in messages] == expected
    assert not caplog.text
    read("a.jsonl", [{"system": "Be brief.", "instruction": "Hi", "output": "Hello"}])
    assert "leave out 'system'" in caplog.text


@pytest.mark.parametrize(
    ("table", "shapes", "target"),
    [
        ('source,target\n"Well, it is", Paris\n', DECODER, " Paris"),
        ('source,target\n"Well, it is"," Paris"\n', DECODER, " Paris"),
        ('source,target\n"Well, it is", Paris\n', ("pairs",), "Paris"),
        ('source, target\n"Well, it is", Paris\n', DECODER, "Paris"),
        ('source,target\n" Well, it is ", Paris \n', DECODER, "Paris"),
    ],
)
def test_a_space_that_parts_target_from_source_is_no_padding(read, table, shapes, target):
    assert read("a.csv", table, shapes) == [("Well, it is", target)]
