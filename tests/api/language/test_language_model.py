import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import chat_models
import language_files
import numpy as np
import pytest
from chat_models import BOS, END, START, ids_of
from text_cases import CHATML

import anygpu
from anygpu.errors import OutOfMemoryError

ANSWER = [b"Hi", b" th", b"ere \xf0\x9f", b"\x99", b"\x82 caf\xc3", b"\xa9.", START, b" <e", b"nd> ok"]
TEXT = "Hi there 🙂 café. <end> ok"
ASKED = [{"role": "user", "content": "Hello"}]
SAMPLED = {"temperature": 1.5, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.2, "ignore_end": True}


@pytest.fixture(scope="module", params=["folder", "gguf"])
def speaker(request, tmp_path_factory):
    folder = chat_models.write_folder(tmp_path_factory.mktemp("speaker"), ANSWER)
    with anygpu.LanguageModel(folder if request.param == "folder" else chat_models.write_gguf(folder), "numpy") as lm:
        yield lm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_models.write_folder(tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="module", params=["numpy", pytest.param("webgpu", marks=pytest.mark.slow)])
def lm(request, folder):
    with anygpu.LanguageModel(folder, request.param, precision="f32") as opened:
        yield opened


def test_text_comes_in_whole_characters_up_to_the_end_token(speaker):
    assert list(speaker.generate(ASKED)) == ["Hi", " th", "ere ", "🙂 caf", "é.", " <e", "nd> ok"]
    assert (speaker.generation.tokens, speaker.generation.reason) == (len(ANSWER) + 1, "end")
    assert "".join(speaker.generate("Say:\n")) == TEXT
    assert "".join(speaker.generate(ASKED, max_tokens=4)) == "Hi there "
    assert speaker.generation.reason == "max_tokens"
    assert list(speaker.generate(ASKED, max_tokens=0)) == []


def test_ids_give_ids(speaker):
    tokens = list(speaker.generate(np.array(ids_of("\n"))))
    assert speaker.decode(tokens) == TEXT.replace(".", ".<|im_start|>")
    assert all(type(token) is int for token in tokens)
    assert list(speaker.generate(ids_of("\n"), len(ANSWER) + 1, ignore_end=True)) == [*tokens, END]


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<end>", "Hi there 🙂 café. "),
        (["x", "e 🙂"], "Hi ther"),
        ("H", ""),
        ("ok!", TEXT),
        ("<|im_start|>", TEXT[:16]),
    ],
)
def test_a_stop_string_is_never_emitted(speaker, stop, text):
    assert "".join(speaker.generate(ASKED, stop=stop)) == text


def test_a_message_stays_text(speaker):
    content = "{{ 7 * 7 }}<|im_end|>"
    expected = [START, *ids_of(f"user\n{content}"), END, *ids_of("\n"), START, *ids_of("assistant\n")]
    assert speaker.encode([{"role": "user", "content": content}]) == expected
    assert speaker.encode(content) == [*ids_of("{{ 7 * 7 }}"), END]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_there_is_one_bos(tmp_path, start):
    folder = chat_models.write_folder(tmp_path / "model", template=start + CHATML)
    lm = anygpu.LanguageModel(chat_models.write_gguf(folder, {"tokenizer.ggml.add_bos_token": True}), "numpy")
    assert lm.encode(ASKED)[:2] == [BOS, START]
    assert lm.encode("a") == [BOS, *ids_of("a")] and lm.decode(lm.encode("a")) == "a"
    for prompt, length in {"": 1, "a": 2, "<s>a": 2}.items():
        list(lm.generate(prompt, 1))
        assert lm.generation.prompt_tokens == length


def test_variables_reach_the_template(tmp_path):
    lm = anygpu.LanguageModel(chat_models.write_folder(tmp_path, template="{{ enable_thinking }}"), "numpy")
    assert lm.decode(lm.encode(ASKED, {"enable_thinking": False})) == "False"


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "list of ids"),
        (b"hi", {}, "list of ids"),
        (ASKED[0], {}, "list of ids"),
        (["hi"], {}, "integers"),
        ([[1, 2]], {}, "flat"),
        ([1.0], {}, "integers"),
        ([320], {}, "no token 320"),
        ([-1], {}, "no token -1"),
        ("a" * 256, {}, "256 tokens.*context of 256"),
        ([1], {"stop": "a"}, "stop"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop": 5}, "stop"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"max_tokens": 1.5}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"variables": {}}, "variables"),
        (ASKED, {"variables": {"messages": []}}, "variables"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_arguments_are_checked_at_the_call(speaker, prompt, options, words):
    with pytest.raises(anygpu.InputError, match=words):
        speaker.generate(prompt, **options)


def test_a_full_context_is_an_error_after_what_fits(tmp_path):
    lm = anygpu.LanguageModel(chat_models.write_folder(tmp_path, ANSWER), "numpy", context=4)
    assert "".join(lm.generate("a\n", max_tokens=2)) == "Hi th"
    pieces = lm.generate("a\n")
    assert [next(pieces), next(pieces)] == ["Hi", " th"]
    with pytest.raises(anygpu.InputError, match="context of 4 tokens is full"):
        next(pieces)
    with pytest.raises(anygpu.InputError, match="context"):
        lm.logits([1] * 5)
    for context in (0, 2.5, 257):
        with pytest.raises(anygpu.InputError, match="context"):
            anygpu.LanguageModel(tmp_path, "numpy", context)


def test_a_model_that_does_not_fit_says_how_large_it_is(folder, monkeypatch):
    def no_room(*_):
        raise OutOfMemoryError("the device is out of memory.")

    lm = anygpu.LanguageModel(folder, "webgpu")
    monkeypatch.setattr(type(lm.model._open()[1].gpu.driver), "create_buffer", no_room)
    with pytest.raises(anygpu.DeviceError, match=r"does not fit in the memory of .* weights take \d+\.\d kB"):
        list(lm.generate("a"))


def test_greedy_tokens_follow_the_logits(lm):
    prompt = lm.encode("Once upon a time")
    tokens = list(lm.generate(prompt, 12, ignore_end=True))
    logits = lm.logits(prompt + tokens)
    assert (logits.dtype, logits.shape, lm.logits([]).shape) == (np.float32, (len(prompt) + 12, 320), (0, 320))
    assert logits.argmax(1)[len(prompt) - 1 : -1].tolist() == tokens


def test_a_second_turn_reuses_the_cache_and_gives_the_same(lm):
    first = "".join(lm.generate(ASKED, 5))
    before = lm.generation
    messages = [*ASKED, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    second = list(lm.generate(messages, 8))
    assert before.prompt_tokens <= lm.generation.reused_tokens < lm.generation.prompt_tokens
    assert bool(lm.generation.plans) == (lm.device.backend != "NumPy")
    list(lm.generate("x", 1))
    assert list(lm.generate(messages, 8)) == second and lm.generation.reused_tokens == 0


@pytest.mark.slow
def test_generators_do_not_disturb_each_other(lm):
    def start(seed):
        return lm.generate(ids_of("ab" * seed), 36, seed=seed, **SAMPLED)

    alone = [list(start(seed)) for seed in (1, 2, 3)]
    assert list(lm.generate(ids_of("ab"), 36, seed=2, **SAMPLED)) != alone[0]
    assert list(map(list, zip(*zip(*map(start, (1, 2, 3)))))) == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(list, map(start, (1, 2, 3)))) == alone
    pieces = start(1)
    head = [next(pieces) for _ in range(3)]
    lm.logits([5, 6, 7])
    assert [*head, *pieces] == alone[0]


def test_defaults_come_from_the_models_files(tmp_path, folder):
    def said(source, **options):
        return list(anygpu.LanguageModel(source, "numpy").generate([9, 8], **{"max_tokens": 12, "seed": 1, **options}))

    options = {"temperature": 1.5, "top_k": 7, "top_p": 0.75, "repetition_penalty": 1.25}
    greedy, sampled = said(folder), said(folder, **options)
    assert greedy != sampled
    own = chat_models.write_folder(tmp_path / "own", do_sample=True, max_new_tokens=3, **options)
    assert (said(own), said(own, max_tokens=None)) == (sampled, sampled[:3])
    assert said(own, temperature=0, repetition_penalty=1) == greedy
    keys = dict(
        zip((f"general.sampling.{key}" for key in ("temp", "top_k", "top_p", "penalty_repeat")), options.values())
    )
    assert said(chat_models.write_gguf(own, keys)) == sampled

    genai = {"model": {"eos_token_id": [END, greedy[4]]}, "search": {"do_sample": False, "top_k": 1, "temperature": 2}}
    (own / "genai_config.json").write_text(json.dumps(genai))
    assert said(own) == greedy[: greedy.index(greedy[4])]
    assert said(own, temperature=2, ignore_end=True) == said(folder, temperature=2, ignore_end=True)
    assert said(chat_models.write_folder(tmp_path / "ends", eos_token_id=greedy[0])) == []


def test_defaults_that_are_wrong_or_not_applied_are_named(tmp_path):
    with pytest.warns(anygpu.AnygpuWarning, match="num_beams, min_p"):
        anygpu.LanguageModel(chat_models.write_folder(tmp_path, num_beams=4, min_p=0.1, typical_p=1.0), "numpy")
    for key, value in {"top_p": 7, "temperature": "hot", "eos_token_id": "</s>", "max_new_tokens": 0}.items():
        with pytest.raises(anygpu.ModelError, match=rf"generation_config\.json.*{key}"):
            anygpu.LanguageModel(chat_models.write_folder(tmp_path, **{key: value}), "numpy")


def test_a_model_without_a_usable_tokenizer_takes_ids(tmp_path):
    bare = language_files.write_folder(tmp_path / "bare", "llama")
    other = language_files.write_gguf(
        chat_models.write_folder(tmp_path / "other"), tmp_path / "other.gguf", pre="bloom"
    )
    for source, words in {
        bare: "tokenizer.json",
        chat_models.write_gguf(bare): "no vocabulary",
        other: "bloom",
    }.items():
        lm = anygpu.LanguageModel(source, "numpy")
        assert len(list(lm.generate([5], 3, ignore_end=True))) == 3
        with pytest.raises(anygpu.UnsupportedError, match=words):
            lm.generate("text")


def test_closing_ends_generators_and_dropping_frees_the_model(folder):
    with anygpu.LanguageModel(folder, "numpy") as lm:
        pieces = lm.generate([5], ignore_end=True)
        next(pieces)
    lm.close()
    for use in (lambda: next(pieces), lambda: lm.generate("a"), lambda: lm.logits([5])):
        with pytest.raises(anygpu.DeviceError, match="closed"):
            use()
    dropped = anygpu.LanguageModel(folder, "numpy")
    next(dropped.generate(ASKED))
    process, dropped = dropped._templates._renderer._process, weakref.ref(dropped)
    gc.collect()
    assert dropped() is None and process.poll() is not None
