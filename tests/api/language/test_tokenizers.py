import itertools
import json
import random
import re

import pytest
import text_cases as cases
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

import anygpu
from anygpu.api.language.gguf_tokenizer import end_tokens, gguf_tokenizer
from anygpu.api.language.stops import until
from anygpu.api.language.tokenizer import folder_tokenizer
from anygpu.frontends.language.settings import Settings

STORED = json.loads(cases.STORED.read_bytes())
PLAIN = [bit for bit in cases.BITS + cases.MARKS_AND_SPACES if bit not in cases.ADDED]


def settings(name, **changes):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Settings(cases.metadata(STORED["vocabularies"], name) | changes, "the file")


def saved(folder, kind):
    """A tokenizer.json in one of the styles that models come with, and the library's own reading of it."""
    if kind == "bytes":
        stored = STORED["vocabularies"]["gpt2"]
        merges = [tuple(merge.split(" ")) for merge in stored["merges"]]
        made = tokenizers.Tokenizer(models.BPE({token: id for id, token in enumerate(stored["tokens"])}, merges))
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        ids = {token: id for id, token in enumerate(STORED["vocabularies"]["llama"]["tokens"])}
        merges = [(x[:cut], x[cut:]) for x in ids for cut in range(1, len(x)) if x[:cut] in ids and x[cut:] in ids]
        made = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
        made.decoder = decoders.Sequence(list(steps))
        if kind == "metaspace":
            made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.add_special_tokens([token for token, type in cases.ADDED.items() if type != 4])
    made.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    made.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json", made


@pytest.mark.parametrize("name", cases.TOKENIZERS)
def test_tokens_equal_those_of_llama_cpp(name):
    tokenizer = gguf_tokenizer(settings(name))
    tokens = tokenizer.prefix + tokenizer.encode("<|endoftext|>".join(cases.texts_for(name))) + tokenizer.suffix
    assert tokens == list(map(int, STORED["tokens"][name].split()))


def test_the_stored_cases_tell_all_tokenizers_apart():
    assert len(set(STORED["tokens"].values())) == len(cases.TOKENIZERS)


@pytest.mark.parametrize("name", ["smollm", "eos", "tekken", "llama", "gemma3"])
def test_decoding_and_streaming_give_the_text_back(name):
    tokenizer = gguf_tokenizer(settings(name))
    for text in ["", *cases.texts(200, 2, PLAIN)]:
        tokens = tokenizer.encode(text)
        assert tokenizer.decode(tokenizer.prefix + tokens + tokenizer.suffix) == text
        assert "".join(tokenizer.stream(tokens, starts_text=True)) == text
        assert text.startswith("".join(tokenizer.stream(tokens[: len(tokens) // 2], starts_text=True)))


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "prepend"])
def test_a_tokenizer_file_gives_what_the_library_gives(tmp_path, kind):
    _, oracle = saved(tmp_path, kind)
    tokenizer = folder_tokenizer(tmp_path)
    for text in cases.texts(200, 3):
        tokens = oracle.encode(text).ids
        assert tokenizer.prefix + tokenizer.encode(text) == tokens
        assert tokenizer.decode(tokens) == oracle.decode(tokens[1:], skip_special_tokens=False)
        assert "".join(tokenizer.stream(tokens, starts_text=True)) == oracle.decode(tokens)
    oracle.encode_special_tokens = True
    for text in cases.texts(200, 4):
        assert tokenizer.encode(tokenizer.guarded(text)) == oracle.encode(text, add_special_tokens=False).ids


def test_a_file_that_truncates_pads_or_normalizes_its_control_tokens(tmp_path):
    path, made = saved(tmp_path, "bytes")
    expected = made.encode("Hello world " * 9, add_special_tokens=False).ids
    made.add_special_tokens([tokenizers.AddedToken("</s>", normalized=True)])
    made.add_tokens(["<|user|>", "é!"])
    made.enable_truncation(4)
    made.enable_padding(length=99)
    path.write_text(made.to_str(pretty=True), "utf-8-sig", newline="\r\n")
    tokenizer = folder_tokenizer(tmp_path)
    assert (tokenizer.prefix, tokenizer.suffix, tokenizer.encode("Hello world " * 9)) == ([1], [], expected)
    assert tokenizer.encode("</s><|user|>") == [2, made.token_to_id("<|user|>")]
    tokens = tokenizer.encode(tokenizer.guarded("</s><|user|>é!"))
    assert tokenizer.controls.keys().isdisjoint(tokens)
    assert tokenizer.decode(tokens) == "</s><|user|>é!"


def test_the_tokenizers_config_adds_tokens(tmp_path):
    def configured(id):
        config = {"added_tokens_decoder": {str(id): {"content": "[TURN]", "special": True}}, "pad_token": "Hello"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return folder_tokenizer(tmp_path)

    made = saved(tmp_path, "bytes")[1]
    expected = [made.token_to_id("Hello"), made.get_vocab_size()]
    tokenizer = configured(expected[1])
    assert tokenizer.encode("Hello[TURN]") == expected and tokenizer.controls.keys() >= {*expected}
    with pytest.raises(anygpu.ModelError, match=r"added_tokens_decoder\.9"):
        configured(9)


def test_a_continuation_keeps_its_first_space():
    tokenizer = gguf_tokenizer(settings("llama"))
    assert "".join(tokenizer.stream(tokenizer.encode("world"), starts_text=False)) == " world"


def test_broken_characters_and_rows_without_a_token():
    tokenizer = gguf_tokenizer(settings("gemma3"))
    lead, letter = len(cases.ADDED) + 0xF0, *tokenizer.encode("a")
    assert tokenizer.decode([lead, letter, 99_999, lead]) == "\ufffda\ufffd"
    assert list(tokenizer.stream([lead, letter, 99_999, lead], starts_text=True)) == ["\ufffda"]
    with pytest.raises(anygpu.InputError, match="surrogate"):
        tokenizer.encode("a\udc80")


def test_end_tokens_are_those_named_and_those_that_end_a_turn():
    assert end_tokens(settings("qwen2", eot_token_id=40)) == {2, 3, 5, 40}
    assert end_tokens(Settings({}, "the file")) == set()


@pytest.mark.parametrize(
    ("name", "changes", "error", "words"),
    [
        ("qwen2", {"model": "bert"}, anygpu.UnsupportedError, '"bert"'),
        ("qwen2", {"model": "none"}, anygpu.UnsupportedError, "no vocabulary"),
        ("qwen2", {"pre": "falcon"}, anygpu.UnsupportedError, '"falcon"'),
        ("qwen2", {"tokens": None}, anygpu.ModelError, "tokenizer.ggml.tokens"),
        ("qwen2", {"tokens": [1, 2]}, anygpu.ModelError, "tokenizer.ggml.tokens"),
        ("qwen2", {"merges": None}, anygpu.ModelError, "tokenizer.ggml.merges"),
        ("qwen2", {"merges": ["z q"]}, anygpu.ModelError, '"zq"'),
        ("qwen2", {"merges": ["z"]}, anygpu.ModelError, "tokenizer.ggml.merges"),
        ("qwen2", {"token_type": [1]}, anygpu.ModelError, "tokenizer.ggml.token_type"),
        ("llama", {"scores": [0.5]}, anygpu.ModelError, "tokenizer.ggml.scores"),
        ("llama", {"add_bos_token": "yes"}, anygpu.ModelError, "add_bos_token"),
    ],
)
def test_other_and_damaged_vocabularies_are_refused(name, changes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        gguf_tokenizer(settings(name, **changes))


@pytest.mark.parametrize("name", ["qwen2", "llama"])
def test_a_mutated_vocabulary_ends_in_a_result_or_an_error(name):
    chance, whole = random.Random(0), settings(name).values
    for _ in range(60):
        key, odd = (
            chance.choice(list(whole)),
            chance.choice(["", " ", "<s>", "a", "é é", -1, 3, 2**40, 0.5, float("nan")]),
        )
        value = whole[key]
        if isinstance(value, list):
            at = chance.choice([chance.randrange(8), chance.randrange(len(value))])
            odd = [*value[:at], odd, *value[at + 1 :]]
        try:
            tokenizer = gguf_tokenizer(Settings(whole | {key: odd}, "the file"))
            tokenizer.decode([*tokenizer.encode(tokenizer.guarded("".join(cases.BITS))), *range(300)])
        except anygpu.Error:
            pass


@pytest.mark.parametrize(
    "content",
    [b"", b"{}", b"\xff\xfe\x00", b'{"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": ["a b"]}}'],
)
def test_a_damaged_tokenizer_file_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(anygpu.ModelError, match=r"tokenizer\.json"):
        folder_tokenizer(tmp_path)


def test_stop_strings_end_the_text_however_it_is_cut():
    chance = random.Random(0)
    for _ in range(2000):
        text, *stops = ("".join(chance.choices("abc", k=chance.randint(1, most))) for most in (14, 5, 4))
        cuts = sorted({0, len(text), *chance.choices(range(len(text)), k=4)})
        end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
        expected = text if end is None else text[: end - max(len(x) for x in stops if text[:end].endswith(x))]
        pieces = list(until((text[a:b] for a, b in itertools.pairwise(cuts)), stops))
        assert "".join(pieces) == expected and all(pieces)


def test_only_what_may_start_a_stop_string_is_held_back():
    assert list(until(["a <", "b> <", "e"], ["<end>"])) == ["a ", "<b> ", "<e"]
