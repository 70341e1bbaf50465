"""A small real tokenizer of each family's kind, trained on a few sentences."""

import functools
import io
import json
import sys

import sentencepiece
import tokenizers
import transformers

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "I am a student, and the cat sat on the mat in the other room.",
    "What is the capital of France? It is Paris!",
    "Translate this to German: we have 1234567890 good reasons (or none).",
    "Hello there, she said; then they went home in the rain.",
    "北京是中国的首都。",
    "我住在北京，我喜欢学习中文。",
    "他说：今天天气很好，你好吗？",
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@functools.cache
def _byte_pairs(*special_tokens):
    """The vocabulary and merges of a byte-level BPE of 301 tokens, the special ones first."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        SENTENCES, vocab_size=301, special_tokens=list(special_tokens), show_progress=False
    )
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


@functools.cache
def _sentencepiece(size):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=model,
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _pieces(model):
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    return [(processor.id_to_piece(i), processor.get_score(i)) for i in range(len(processor))]


def _chat_tokenizer(family):
    special = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
    vocab, merges = _byte_pairs(*special)
    options = {"eos_token": special[2], "extra_special_tokens": [special[1]]}
    if family == "gpt2":
        tokenizer = transformers.GPT2Tokenizer(vocab=dict(vocab), merges=list(merges), **options)
    elif family == "llama":
        backend = tokenizers.ByteLevelBPETokenizer(vocab, merges)
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{special[0]} $A", special_tokens=[(special[0], 0)]
        )
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
            bos_token=special[0],
            **options,
        )
    else:
        tokenizer = transformers.Qwen2Tokenizer(vocab=dict(vocab), merges=list(merges), **options)
    tokenizer.chat_template = CHATML
    return tokenizer


def _t5_tokenizer(folder):
    model = _sentencepiece(120)
    (folder / "spiece.model").write_bytes(model)
    sentinels = [(f"<extra_id_{i}>", 0.0) for i in reversed(range(4))]
    return transformers.T5Tokenizer(vocab=_pieces(model) + sentinels, extra_ids=4)


def _bart_tokenizer(folder):
    vocab, merges = _byte_pairs("<s>", "<pad>", "</s>", "<unk>", "<mask>")
    return transformers.BartTokenizer(vocab=dict(vocab), merges=list(merges))


def _fairseq_pieces():
    return [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")] + _pieces(
        _sentencepiece(120)
    )[3:]


def _xlm_roberta_tokenizer(folder):
    return transformers.XLMRobertaTokenizer(vocab=[*_fairseq_pieces(), ("<mask>", 0.0)])


def _mbart_tokenizer(kind, folder):
    codes = sys.modules[kind.__module__].FAIRSEQ_LANGUAGE_CODES
    return kind(vocab=_fairseq_pieces() + [(token, 0.0) for token in (*codes, "<mask>")])


def _nllb_tokenizer(folder, **settings):
    tokenizer = tokenizers.SentencePieceBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer.train_from_iterator(SENTENCES, 130, special_tokens=special, show_progress=False)
    model = json.loads(tokenizer.to_str())["model"]
    return transformers.NllbTokenizer(model["vocab"], [*map(tuple, model["merges"])], **settings)


def _m2m_tokenizer(folder):
    (folder / "sentencepiece.bpe.model").write_bytes(_sentencepiece(120))
    pieces = [piece for piece, _ in _fairseq_pieces()]
    ids = {token: index for index, token in enumerate(pieces[:4] + sorted(pieces[4:]))}
    (folder / "vocab.json").write_text(json.dumps(ids), encoding="utf-8")
    files = (str(folder / name) for name in ("vocab.json", "sentencepiece.bpe.model"))
    return transformers.M2M100Tokenizer(*files)


def _marian_tokenizer(folder):
    """As in OPUS-MT, ids come from vocab.json and differ from SentencePiece's own."""
    models = {"source.spm": _sentencepiece(120), "target.spm": _sentencepiece(90)}
    pieces = {piece for model in models.values() for piece, _ in _pieces(model)[3:]}
    tokens = ["</s>", "<unk>", *sorted(pieces), ">>deu<<", "<pad>"]
    ids = {token: index for index, token in enumerate(tokens)}
    (folder / "vocab.json").write_text(json.dumps(ids), encoding="utf-8")
    for name, model in models.items():
        (folder / name).write_bytes(model)
    return transformers.MarianTokenizer(*(str(folder / name) for name in [*models, "vocab.json"]))


def _bert_tokenizer(folder):
    text = " ".join(SENTENCES).lower()
    letters = sorted(set(text) - {" "})
    words = sorted({word for word in text.split() if word.isascii() and word.isalpha()})
    endings = [f"##{letter}" for letter in letters if letter.isascii() and letter.isalnum()]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = dict.fromkeys([*special, *letters, *endings, "##ing", "##ed", *words])
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens), encoding="utf-8")
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


_TOKENIZERS = {
    "t5": _t5_tokenizer,
    "bart": _bart_tokenizer,
    "marian": _marian_tokenizer,
    "bert": _bert_tokenizer,
    "mt5": _t5_tokenizer,
    "roberta": _bart_tokenizer,
    "distilbert": _bert_tokenizer,
    "xlm-roberta": _xlm_roberta_tokenizer,
    "mbart": lambda folder: _mbart_tokenizer(transformers.MBart50Tokenizer, folder),
    "mbart-25": lambda folder: _mbart_tokenizer(transformers.MBartTokenizer, folder),
    "m2m_100": _m2m_tokenizer,
    "smollm2": lambda _: transformers.AutoTokenizer.from_pretrained(SMOLLM2),
    "nllb": _nllb_tokenizer,
    "nllb-legacy": functools.partial(_nllb_tokenizer, legacy_behaviour=True),
}


def write_tokenizer(family, folder):
    tokenizer = _TOKENIZERS[family](folder) if family in _TOKENIZERS else _chat_tokenizer(family)
    tokenizer.save_pretrained(folder)
    return tokenizer
