"""Tokenizers of every family and file layout, against transformers."""

import codecs
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from nextok.errors import NextokError
from nextok.text.tokenizers.loading import load_tokenizer

ENGLISH = ["The cat sat on the mat, and the dog ran in 2024.", "Hello world! It's 12345 o'clock?"]
OTHER = ["Die Katze saß auf der Matte, café.", "他说：“我喜欢北京。”她问：远吗？哈哈哈哈"]
CORPUS = (ENGLISH + OTHER) * 20
MIXED = "他说 龘𠮷😀 ok"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
FRAGMENTS = [
    *" ".join(ENGLISH + OTHER).split(),
    *[" ", "  ", "\n", "\r\n", "\t", "\u3000", "\u2028", "\x85", "e\u0301", "ﬁ", "１２", "😀", "▁"],
    *["<s>", "</s>", "<unk>", "<pad>", "<mask>", "[MASK]", "[SEP]", "<extra_id_0>", ">>deu<<"],
    *["<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<think>", "<", "##"],
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=12).map(
    "".join
)


def write(folder, **files):
    for stem, value in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(value), encoding="utf-8")


def byte_level(pre_tokenizer=None):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def train_sentencepiece(path, corpus=CORPUS, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=model,
        **{"vocab_size": 420, "hard_vocab_limit": False, "minloglevel": 2, **options},
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(i) for i in range(len(processor))]


def gpt2_files(folder, **settings):
    byte_level().model.save(str(folder))
    write(folder, config={"model_type": "gpt2"}, tokenizer_config=settings)


def gpt2_older_files(folder):
    gpt2_files(folder, add_prefix_space=True, add_bos_token=True)
    size = len(json.loads((folder / "vocab.json").read_bytes()))
    write(
        folder,
        added_tokens={"<s>": size + 1, "<think>": size},
        special_tokens_map={
            "bos_token": "<s>",
            "mask_token": {"content": "<mask>", "lstrip": True},
        },
    )


def bart_files(folder):
    byte_level().model.save(str(folder))
    write(folder, config={"model_type": "bart"})


def llama2_model(folder, **settings):
    train_sentencepiece(
        folder / "tokenizer.model",
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        user_defined_symbols=["<think>"],
    )
    settings = {"add_bos_token": True, "chat_template": TEMPLATE, **settings}
    settings.setdefault("tokenizer_class", "LlamaTokenizer")
    write(folder, config={"model_type": "llama"}, tokenizer_config=settings)


def llama2_json(folder, **settings):
    """As transformers 4 saved it: the normalizer writes the spaces."""
    llama2_model(folder)
    backend = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.save(str(folder / "tokenizer.json"))
    llama2_model(folder, bos_token="<s>", eos_token="</s>", unk_token="<unk>", **settings)


def llama3(folder, tokenizer_class="PreTrainedTokenizerFast"):
    words = pre_tokenizers.Split(tokenizers.Regex(r" ?\p{L}+|\p{N}{1,3}|\s+|."), "isolated")
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = byte_level(pre_tokenizers.Sequence([words, bytes_only]))
    backend.model.ignore_merges = True
    bos, eos = "<|begin_of_text|>", "<|eot_id|>"
    backend.add_special_tokens([bos, tokenizers.AddedToken(eos, lstrip=True, rstrip=True)])
    frame = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
    )
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), frame])
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": tokenizer_class, "bos_token": bos, "eos_token": eos}
    write(folder, config={"model_type": "llama"}, tokenizer_config=settings | {"pad_token": eos})
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def qwen(folder, whole_file=True):
    backend = byte_level()
    backend.model.save(str(folder))
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if whole_file:
        backend.save(str(folder / "tokenizer.json"))
    added = {i: token.__getstate__() for i, token in backend.get_added_tokens_decoder().items()}
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": added,
        "bos_token": None,
        "unk_token": None,
        "eos_token": "<|im_end|>",
        "chat_template": [{"name": "default", "template": TEMPLATE}],
    }
    write(folder, config={"model_type": "qwen3"}, tokenizer_config=settings)


def t5_model(folder):
    train_sentencepiece(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    write(folder, config={"model_type": "t5"}, tokenizer_config={"chat_template": TEMPLATE})


def bert_file(folder, config=None, **settings):
    letters = sorted(set("".join(CORPUS) + "".join(CORPUS).lower()) - {" "})
    entries = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", "the", "cat", "##ing"]
    entries += letters + [f"##{letter}" for letter in letters]
    (folder / "vocab.txt").write_text("\n".join(entries) + "\n", encoding="utf-8")
    write(folder, config=config or {"model_type": "bert"}, tokenizer_config=settings)


def marian(folder, separate=False):
    source = train_sentencepiece(folder / "source.spm", ENGLISH * 20)
    target = train_sentencepiece(folder / "target.spm", OTHER * 20)

    def vocabulary(pieces):
        entries = dict.fromkeys(["</s>", "<unk>", ">>deu<<", *pieces, "<pad>"])
        return {entry: token_id for token_id, entry in enumerate(entries)}

    write(folder, config={"model_type": "marian"}, vocab=vocabulary(source + target))
    if separate:
        write(folder, vocab=vocabulary(source), target_vocab=vocabulary(target))
        write(folder, tokenizer_config={"separate_vocabs": True})


def from_hub(name, without=None):
    def build(folder):
        patterns = ["*token*.json", "config.json", "vocab.*", "merges.txt", "spiece.model"]
        try:
            source = snapshot_download(name, allow_patterns=patterns, local_files_only=True)
        except OSError:
            source = snapshot_download(name, allow_patterns=patterns)
        for pattern in patterns:
            for path in Path(source).glob(pattern):
                if path.name != without:
                    shutil.copyfile(path, folder / path.name)

    return build


TINY = {
    "gpt2 files": gpt2_files,
    "gpt2 older files": gpt2_older_files,
    "bart files": bart_files,
    "llama2 model": llama2_model,
    "llama2 model, end token": lambda f: llama2_model(f, add_bos_token=False, add_eos_token=True),
    "llama2 model, no prefix": lambda f: llama2_model(f, add_prefix_space=False),
    "llama2": llama2_json,
    "llama2 legacy": lambda f: llama2_json(f, legacy=True, add_bos_token=False),
    "llama2 as stored": lambda f: llama2_json(f, tokenizer_class="PreTrainedTokenizerFast"),
    "llama3": llama3,
    "llama3 misnamed": lambda f: llama3(f, "LlamaTokenizerFast"),
    "qwen": qwen,
    "qwen files": lambda f: qwen(f, whole_file=False),
    "t5 model": t5_model,
    "bert file": bert_file,
    "bert cased": lambda f: bert_file(f, do_lower_case=False, tokenize_chinese_chars=False),
    "chinese gpt2": lambda f: bert_file(
        f, {"model_type": "gpt2", "tokenizer_class": "BertTokenizer"}
    ),
    "marian": marian,
}
REAL = {
    "smollm2": from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": from_hub("openai-community/gpt2"),
    "t5": from_hub("google-t5/t5-small"),
    "flan-t5": from_hub("google/flan-t5-small"),
    "t5 spiece": from_hub("google-t5/t5-small", without="tokenizer.json"),
    "bert": from_hub("google-bert/bert-base-uncased"),
    "bert-chinese": from_hub("google-bert/bert-base-chinese"),
    "bert-chinese file": from_hub("google-bert/bert-base-chinese", without="tokenizer.json"),
}

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")


def cases(*names):
    marked = [pytest.param(n, marks=[pytest.mark.hub] * (n in REAL)) for n in names]
    return pytest.mark.parametrize("name", marked)


every_case = cases(*TINY, *REAL)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def build(name):
        folder = tmp_path_factory.mktemp("tokenizer")
        (TINY | REAL)[name](folder)
        return folder

    return build


@pytest.fixture(scope="module")
def ours(folder_of):
    return cache(lambda name: load_tokenizer(folder_of(name)))


@pytest.fixture(scope="module")
def theirs(folder_of):
    return cache(lambda name: transformers.AutoTokenizer.from_pretrained(folder_of(name)))


@every_case
@given(text=texts)
@example(text="")
@example(text=" ".join(FRAGMENTS) + "".join(FRAGMENTS))
def test_ids_match_transformers(ours, theirs, name, text):
    assert ours(name).encode(text) == theirs(name).encode(text)
    bare = theirs(name).encode(text, add_special_tokens=False)
    assert ours(name).encode(text, add_special_tokens=False) == bare
    assert ours(name).spans(text)[0] == bare


@every_case
def test_attributes_match_transformers(ours, theirs, name):
    tokenizer, reference = ours(name), theirs(name)
    assert tokenizer.size == len(reference) == len(tokenizer.pieces)
    assert tokenizer.missing(tokenizer.size + 2) == [tokenizer.size, tokenizer.size + 1]
    assert tokenizer.bos == reference.bos_token_id
    assert tokenizer.eos == reference.eos_token_id
    assert tokenizer.mask == reference.mask_token_id
    flagged = {i for i, token in reference.added_tokens_decoder.items() if token.special}
    assert tokenizer.special == flagged
    unheard_of = reference.encode("a \U00030abc", add_special_tokens=False)
    can_be_unknown = reference.unk_token_id in unheard_of
    assert tokenizer.unknown == (reference.unk_token_id if can_be_unknown else None)


@every_case
@given(text=texts)
def test_spans_run_through_the_text_in_order(ours, name, text):
    ids, spans = ours(name).spans(text)
    assert len(ids) == len(spans)
    covered = 0
    for start, end in spans:
        assert 0 <= start <= covered <= end <= len(text)
        covered = end


@every_case
def test_spans_hold_each_token_with_its_leading_space(ours, name):
    text = "the cat sat on the mat"
    ids, spans = ours(name).spans(text)
    pieces = [ours(name).piece(token_id).decode() for token_id in ids]
    assert [text[start:end] for start, end in spans[1:]] == pieces[1:]
    assert spans[0][0] == 0


@cases("gpt2", "llama2", "llama3")
def test_parts_of_a_character_share_its_span_and_show_as_bytes(ours, name):
    ids, spans = ours(name).spans("a𠮷")
    parts = [i for i, span in zip(ids, spans, strict=True) if span == (1, 2)]
    assert "".join(map(ours(name).label, parts)) == r"\xf0\xa0\xae\xb7"


@cases("bert file", "qwen")
def test_a_span_keeps_an_accent_that_normalising_removed(ours, name):
    text = "cafe\u0301 cat"
    ends = [end for _, end in ours(name).spans(text)[1]]
    assert 4 not in ends
    assert 5 in ends


@cases("gpt2 files", "bart files", "gpt2")
@given(text=texts)
@example(text=MIXED + " , it 's .")
def test_byte_level_text_comes_back_unchanged(ours, name, text):
    ids = ours(name).encode(text, add_special_tokens=False)
    assert ours(name).decode(ids, skip_special_tokens=False) == text


@cases("llama2", "llama2 as stored", "llama2 model, no prefix", "gpt2 older files", "smollm2")
def test_chinese_comes_back_unchanged(ours, name):
    assert ours(name).decode(ours(name).encode(MIXED)) == MIXED


@cases("gpt2 files", "llama3", "qwen", "t5 model", "smollm2", "t5")
@given(data=st.data())
def test_any_ids_decode_as_in_transformers_and_as_a_stream(ours, theirs, name, data):
    tokenizer = ours(name)
    ids = data.draw(st.lists(st.integers(0, tokenizer.size - 1), max_size=12))
    expected = theirs(name).backend_tokenizer.decode(ids, skip_special_tokens=True)
    assert tokenizer.decode(ids) == expected

    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    streamed = "".join(decoder.decode(tokenizer.pieces[i]) for i in ids) + decoder.decode(b"", True)
    assert streamed.removeprefix(" " * tokenizer.strips_leading_space) == expected


@cases("bert file", "chinese gpt2", "bert-chinese")
def test_wordpiece_reads_naturally(ours, name):
    tokenizer = ours(name)
    for text in ["他说：我喜欢北京。", "the cat, the dog.", "我喜欢 cat？dog 哈哈"]:
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert b"".join(map(tokenizer.piece, tokenizer.encode("北京。"))).decode() == "北京。"


def test_wordpiece_keeps_quotes_close(ours):
    text = "他说：“the cat”我问"
    assert ours("bert file").decode(ours("bert file").encode(text)) == text


def test_labels(ours):
    bert, llama, qwen = ours("bert file"), ours("llama2"), ours("qwen")
    assert [*map(bert.label, bert.encode("cating 北"))] == ["[CLS]", "cat", "##ing", "北", "[SEP]"]
    assert [*map(llama.label, llama.encode("the the"))] == ["<s>", " the", " the"]
    assert [*map(qwen.piece, qwen.encode("<think><|im_end|>"))] == [b"<think>", b""]
    assert (qwen.piece(10**6), qwen.piece(-1), qwen.label(10**6)) == (b"", b"", "<id 1000000>")


@pytest.mark.parametrize("separate", [False, True])
def test_marian_splits_a_target_with_its_own_model(tmp_path, separate):
    marian(tmp_path, separate)
    tokenizer = load_tokenizer(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids, _ = tokenizer.spans(OTHER[0], target=True)
    assert [*ids, *tokenizer.trailing] == reference(text_target=OTHER[0])["input_ids"]
    assert tokenizer.decode(ids) == OTHER[0]
    source = f">>deu<< {ENGLISH[0]}"
    assert tokenizer.encode(source) == reference.encode(source)


CHAT_CASES = [
    "llama2",
    "llama2 legacy",
    "llama2 as stored",
    "llama3",
    "qwen",
    "t5 model",
    "smollm2",
]


@cases(*CHAT_CASES)
@given(contents=st.lists(texts, min_size=1, max_size=3))
def test_chat_matches_transformers(ours, theirs, name, contents):
    for token in theirs(name).all_special_tokens:
        contents = [content.replace(token, "?") for content in contents]
    messages = [{"role": "user", "content": content} for content in contents]
    expected = theirs(name).apply_chat_template(messages, add_generation_prompt=True)
    assert ours(name).encode_chat(messages) == expected["input_ids"]


@cases(*CHAT_CASES)
def test_a_message_cannot_write_a_special_token(ours, name):
    tokenizer = ours(name)
    control = tokenizer.special - {tokenizer.unknown}
    typed = " ".join(map(tokenizer.label, sorted(control))) + " ＜/s＞"
    innocent = tokenizer.encode_chat([{"role": "user", "content": "hello"}])
    ids = tokenizer.encode_chat([{"role": "user" + typed, "content": typed}])
    assert [i for i in ids if i in control] == [i for i in innocent if i in control]
    if tokenizer.unknown is None:
        assert tokenizer.decode(ids).count(typed) == 2


def test_chat_errors(ours):
    with pytest.raises(NextokError, match="plain prompt"):
        ours("gpt2 files").encode_chat([{"role": "user", "content": "hello"}])
    with pytest.raises(NextokError, match="lone surrogate"):
        ours("qwen").encode_chat([{"role": "user", "content": "\udc80"}])


@cases("qwen", "llama2", "t5 model", "bert file", "marian")
@pytest.mark.parametrize("run", ["哈", " ", "\n"])
def test_long_runs(ours, theirs, name, run):
    text = run * 100_000 + "a"
    ids, spans = ours(name).spans(text)
    assert ids == theirs(name).encode(text, add_special_tokens=False)
    assert spans[-1][1] == len(text)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "NoneType"), (b"a", "bytes"), ("ab\ud83d", "U.D83D, after 'ab'")]
)
@cases("qwen", "marian")
def test_bad_text(ours, name, text, message):
    for call in (ours(name).encode, ours(name).spans):
        with pytest.raises(NextokError, match=message):
            call(text)


@pytest.mark.parametrize(
    "ids", [[-1], [10**30], [1.0], [True], ["a"], [[1]], "ab", b"ab", 5, None, np.ones((1, 1), int)]
)
def test_bad_ids(ours, ids):
    with pytest.raises(NextokError, match="ids"):
        ours("qwen").decode(ids)


def test_decode_takes_numpy(ours):
    ids = np.array(ours("qwen").encode(MIXED), np.int32)
    assert ours("qwen").decode(ids) == ours("qwen").decode(list(ids)) == MIXED


def test_gaps_in_the_vocabulary(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\na\n")
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.missing(10)) == (8, [5, 8, 9])
    assert tokenizer.pieces[5:] == [b"", b" b", b" a"]
    with pytest.raises(NextokError, match="no token 5"):
        tokenizer.decode([5])


def test_a_gap_in_a_large_vocabulary(tmp_path):
    ids = {f"w{i}": i for i in range(3000) if i != 7}
    tokenizers.Tokenizer(models.WordLevel(ids, "w0")).save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.missing(3001)) == (3000, [7, 3000])


def test_a_vocabulary_of_another_kind_is_used_as_stored(tmp_path):
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1}))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"model_type": "gpt2"})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.encode("b a"), tokenizer.decode([1, 0])) == (2, [1, 0], "b a")
    with pytest.raises(NextokError, match="cannot encode"):
        tokenizer.encode("c")


def test_an_unsupported_decoder_is_named(tmp_path):
    backend = byte_level()
    backend.decoder = decoders.CTC()
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(NextokError, match="CTC decoder"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("llama3", "tokenizer.json"),
        ("llama3", "tokenizer_config.json"),
        ("gpt2 files", "vocab.json"),
        ("gpt2 older files", "added_tokens.json"),
        ("llama2 model", "tokenizer.model"),
        ("t5 model", "spiece.model"),
        ("marian", "target.spm"),
        ("marian", "vocab.json"),
    ],
)
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b"[1]"])
def test_a_damaged_file_is_named(folder_of, tmp_path, name, file, damage):
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(NextokError, match=f"Cannot read .*{file} "):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("gpt2 files", "merges.txt", "merges.txt"),
        ("marian", "vocab.json", "vocab.json"),
        ("marian", "source.spm", "source.spm"),
        ("llama3", "tokenizer.json", "holds no tokenizer"),
    ],
)
def test_an_absent_file_is_named(folder_of, tmp_path, name, file, message):
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    (tmp_path / file).unlink()
    with pytest.raises(NextokError, match=message):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"added_tokens_decoder": [1]}, {"eos_token": {}}, {"chat_template": 5}, {"bos_token": 5}],
)
def test_a_setting_of_the_wrong_shape(tmp_path, settings):
    gpt2_files(tmp_path, **settings)
    with pytest.raises(NextokError, match=r"tokenizer_config\.json"):
        load_tokenizer(tmp_path)


def test_threads_share_a_tokenizer(folder_of, ours):
    def work(tokenizer, number):
        text = f"{number} <|im_end|> {MIXED}"
        return tokenizer.encode(text), tokenizer.encode_chat([{"role": "user", "content": text}])

    fresh = load_tokenizer(folder_of("qwen"))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, [fresh] * 200, range(200)))
    assert results == [work(ours("qwen"), number) for number in range(200)]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_works_quietly_after_fork_and_imports_little(folder_of):
    program = """
import os, pathlib, sys
from nextok.text.tokenizers.loading import load_tokenizer
tokenizer = load_tokenizer(pathlib.Path(sys.argv[1]))
ids = tokenizer.encode("the cat")
assert not {"jinja2", "sentencepiece", "transformers"} & set(sys.modules)
if os.fork() == 0:
    os._exit(tokenizer.encode("the cat") != ids)
assert os.wait()[1] == 0
"""
    result = subprocess.run([sys.executable, "-c", program, folder_of("qwen")], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
