"""Tokenizers of every family and file layout, and texts to try them on."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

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
    backend.normalizer = normalizers.NFC()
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


def cases(*names):
    marked = [pytest.param(n, marks=[pytest.mark.hub] * (n in REAL)) for n in names]
    return pytest.mark.parametrize("name", marked)


every_case = cases(*TINY, *REAL)
