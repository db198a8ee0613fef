"""Exported language models and decoders, against NumPy, ONNX Runtime and Python's tokenizers.

Chromium's driver takes many seconds over a language model's shaders, so what needs no browser runs under Node.
"""

# ruff: noqa: E501

import json
import shutil
import subprocess

import chat_models
import dawn_node
import language_files
import numpy as np
import pytest
import text_cases
from decoder_model import model_bytes as model_bytes
from folders import ROOT, TESTS
from generating import COLLECT, COUNT_BYTES, exported, greedy
from onnx_models import build, floats, node

import anygpu
from anygpu.api.language import prompts
from anygpu.api.language.exporting import text_document
from anygpu.api.language.gguf_tokenizer import gguf_tokenizer
from anygpu.api.language.templates import Templates
from anygpu.frontends.language.settings import Settings
from anygpu.tools.cli import main

pytestmark = pytest.mark.slow

PROMPT = language_files.TOKENS[:9]
QUESTION = [{"role": "user", "content": "Hi <|im_end|>"}]
ANSWER = [b"Caf\xc3", b"\xa9 a", b"u la", b"it."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def random(folder):
    """In four bits, and with no tokenizer."""
    language_files.write_folder(folder / "llama", "llama")
    language_files.write_gguf(folder / "llama", folder / "model.gguf", "Q4_0")
    return exported(folder / "model.gguf", folder / "random", precision="f32")


@pytest.fixture(scope="module")
def chat(folder):
    return exported(chat_models.write_folder(folder / "talker", ANSWER), folder / "chat", context=64, precision="f32")


def test_greedy_tokens_are_pythons_and_a_token_costs_the_same_bytes_at_any_depth(folder, random):
    body = f"""{COUNT_BYTES} const lm = await load(), tokens = [];
        for await (const token of lm.generate(given, {{ maxTokens: 120, ignoreEnd: true }})) tokens.push(token);
        return [tokens, costs, lm.features];"""
    tokens, costs, features = dawn_node.evaluate(folder / "random", body, PROMPT)
    assert tokens == greedy(random, PROMPT, 120) and len(set(tokens)) > 5 and features == ["subgroups"]
    assert len(costs) == 120 and len(set(costs[1:])) == 1 and 0 < costs[1] < 4096


@pytest.mark.parametrize(("milliseconds", "depth"), [(0, 6), (50, 3)])
def test_chromium_has_only_quick_steps_queued_far_ahead(folder, random, milliseconds, depth):
    """The page's clock moves by so much each time that it is read."""
    body = f"""Object.defineProperty(globalThis, "navigator", {{ value: {{ userAgent: "Chrome/156" }} }});
        {COUNT_BYTES} const lm = await load(), ahead = [];
        let clock = 0;
        performance.now = () => (clock += given.milliseconds);
        for await (const _ of lm.generate(given.prompt, {{ maxTokens: 12, ignoreEnd: true }})) {{
            ahead.push(costs.length - ahead.length);
        }}
        return ahead.slice(0, 6);"""
    assert max(dawn_node.evaluate(folder / "random", body, {"prompt": PROMPT, "milliseconds": milliseconds})) == depth


def test_generators_take_turns_reuse_the_cache_and_can_be_cancelled(folder, random):
    body = f"""{COLLECT} const lm = await load(), options = {{ maxTokens: 5, ignoreEnd: true }};
        const both = await Promise.all([given.a, given.b].map((prompt) => all(lm.generate(prompt, options))));
        for await (const token of lm.generate(given.a, {{ ignoreEnd: true }})) break;
        const stop = new AbortController(), seen = [];
        const aborted = await failure((async () => {{
            for await (const token of lm.generate(given.a, {{ ignoreEnd: true, signal: stop.signal }})) {{
                if (seen.push(token) === 2) stop.abort();
            }}
        }})());
        const [later, figures] = await whole(lm.generate(BigInt64Array.from([...given.a.slice(0, 6), 4, 5], BigInt), options));
        const sampled = [];
        for (const seed of [1, 1, 2]) sampled.push(await all(lm.generate(given.a, {{ ...options, temperature: 5, seed }})));
        const penalised = await all(lm.generate(given.a, {{ ...options, repetitionPenalty: 3, temperature: 5, topK: 1 }}));
        const unfinished = failure(all(lm.generate(given.b)));
        lm.dispose();
        return [both, seen, aborted, later, figures, sampled, penalised, await unfinished];"""
    results = dawn_node.evaluate(folder / "random", body, {"a": PROMPT, "b": [7]})
    both, seen, aborted, later, figures, sampled, penalised, unfinished = results
    assert both == [greedy(random, PROMPT, 5), greedy(random, [7], 5)] and seen == both[0][:2]
    assert aborted.startswith("AbortError") and later == greedy(random, [*PROMPT[:6], 4, 5], 5)
    assert figures == {"promptTokens": 8, "reusedTokens": 6, "tokens": 5, "reason": "maxTokens"}
    assert sampled[0] == sampled[1] != sampled[2] and penalised == greedy(random, PROMPT, 5, repetition_penalty=3)
    assert unfinished.startswith("DeviceError: the model is disposed")


def test_a_chat_streams_whole_characters_and_bad_prompts_are_named(folder, chat):
    cases = {
        "[]": "InputError: the prompt is empty",
        "[1.5]": "InputError: tokens must be one flat list of integers, but hold 1.5",
        "[320]": "InputError: there is no token 320",
        "'x'.repeat(64)": "leaves no room in the context of 64",
        "[{ role: 'user' }]": 'InputError: the "content" of message 0',
        "'\\ud800'": "lone surrogate",
        "[1], { stop: 'a' }": "stop strings need a prompt of text",
        "'a', { variables: {} }": "variables are for the chat template",
        "'a', { max_tokens: 1 }": 'no option "max_tokens"',
        "'a', { topP: 2 }": "between 0 and 1",
        "'x'.repeat(61), { ignoreEnd: true }": "the context of 64 tokens is full, with 61 of the prompt and 3 more",
    }
    calls = ", ".join(f"await failure(all(lm.generate({case})))" for case in cases)
    body = f"""{COLLECT} const lm = await load(), errors = [{calls}];
        const answers = [await whole(lm.generate(given.messages)), await whole(lm.generate("Say\\n", {{ stop: ["lait"] }}))];
        const tokens = await lm.encode(given.messages);
        return [errors, answers, tokens, await lm.decode(tokens), lm.hasChatTemplate, lm.context];"""
    errors, answers, tokens, text, *facts = dawn_node.evaluate(folder / "chat", body, {"messages": QUESTION})
    for error, wanted in zip(errors, cases.values(), strict=True):
        assert wanted in error
    (whole, ended), (cut, stopped) = answers
    assert whole == list(chat.generate(QUESTION)) == ["Caf", "é a", "u la", "it."] and ended["reason"] == "end"
    assert "".join(cut) == "Café au " and stopped["reason"] == "stop"
    assert (tokens, text, facts) == (chat.encode(QUESTION), chat.decode(tokens), [True, 64])


def test_only_an_export_with_a_tokenizer_has_the_module_for_text(folder, random, chat):
    assert [len(list((folder / name).glob("*text*"))) for name in ("random", "chat")] == [0, 3]
    body = f"{COLLECT} return failure(all((await load()).generate('text')));"
    assert dawn_node.evaluate(folder / "random", body).startswith("ModelError: the model's file has no vocabulary")


def test_the_page_takes_the_visitors_prompt(site, model_bytes, folder, chat):
    """This small decoder knows the first 50 tokens, which go up to the hyphen."""
    decoder, prompt = anygpu.Decoder(anygpu.load(model_bytes, "numpy"), suppress=range(36)), "(+)"
    (bare := folder / "bare").mkdir()
    shutil.copy(folder / "talker/tokenizer.json", bare)
    feeds = {"context": floats(1, 1, 16)}
    decoder.export(site.folder / "prompted", feeds, context=9, tokenizer=bare / "tokenizer.json")
    tokens = [decoder.start([chat.encode(prompt)], feeds), *(decoder.step() for _ in range(5))]

    def use(page):
        page.wait_for_selector("body[data-finished]", timeout=300_000)
        page.fill("textarea", prompt)
        page.click("button:text('Generate')")
        page.wait_for_selector("text=6 tokens: the first after", timeout=300_000)
        return page.text_content("output"), page.inner_text("pre")

    answer, code = site.visit("prompted/?worker", use)
    assert answer == chat.decode(np.concatenate(tokens)) and "lm.generate(prompt" in code


def test_a_decoder_in_a_worker_takes_an_encoders_kept_output_and_can_be_cancelled(site, model_bytes):
    context = floats(1, 1, 16)
    encoder = site.export(build([node("Neg", "x", "y")], {"x": context}, ["y"]), {"x": context})
    decoder = anygpu.Decoder(anygpu.load(model_bytes, "numpy"), suppress=[3, 4])
    wanted = [np.concatenate([decoder.start([[1, 2]], {"context": x}), *(decoder.step() for _ in range(7))]).tolist() for x in (context, -context)]  # fmt: skip
    decoder.export(site.folder / "decoder", end_tokens=[wanted[1][5]])
    body = f"""{COLLECT} const {{ worker, x }} = given, lm = await load({{ worker }});
        const {{ y }} = await (await (await import("/{encoder}/model.js")).load({{ worker }})).run({{ x }}, {{ keep: true }});
        const stop = new AbortController(), pieces = lm.generate([3], {{ ignoreEnd: true, feeds: {{ context: y }}, signal: stop.signal }});
        await pieces.next();
        const aborted = failure(pieces.next());
        stop.abort();
        return [
            await aborted,
            await all(lm.generate([1, 2], {{ maxTokens: 8, ignoreEnd: true, feeds: {{ context: x }} }})),
            await all(lm.generate([1, 2], {{ feeds: {{ context: y }} }})),
            await failure(all(lm.generate([1, 2]))),
        ];"""
    aborted, first, second, missing = site.evaluate("decoder", body, {"worker": True, "x": context.ravel().tolist()})
    assert first == wanted[0] != wanted[1] and second == wanted[1][: wanted[1].index(wanted[1][5])]
    assert 'needs a value for input "context"' in missing and aborted.startswith("AbortError")


@pytest.mark.parametrize("name", ["phi3-longrope", "hybrid", "sliding"])
def test_windows_recurrent_states_and_a_change_of_rope(tmp_path, name):
    """The second prompt goes on from the first, and the third goes back."""
    if name in language_files.CONFIGS:
        language_files.write_folder(tmp_path / "model", name)
        model = exported(tmp_path / "model", tmp_path / "out", precision="f32")
        wanted = lambda prompt: greedy(model, prompt, 9)  # noqa: E731
    else:
        decoder = anygpu.Decoder(anygpu.load(TESTS / f"stored/genai/{name}.onnx", "numpy"))
        decoder.export(tmp_path / "out")
        wanted = lambda prompt: np.concatenate([decoder.start([prompt]), *(decoder.step() for _ in range(8))]).tolist()  # noqa: E731
    first = [token % 64 for token in language_files.TOKENS[:12]]
    cases = [first, [*first, *wanted(first), 4, 4], first[:2]]
    body = f"""{COLLECT} const lm = await load(), answers = [];
        for (const prompt of given) answers.push(await all(lm.generate(prompt, {{ maxTokens: 9, ignoreEnd: true }})));
        return answers;"""
    assert dawn_node.evaluate(tmp_path / "out", body, cases) == list(map(wanted, cases))


def test_a_cache_that_does_not_fit_half_precision_starts_again_in_float32(tmp_path):
    config = language_files.CONFIGS["llama"] | {"num_hidden_layers": 1}
    weights = language_files.random_weights(config)
    for name, factor in (("v_proj", 2.0**20), ("o_proj", 2.0**-20)):
        weights[f"model.layers.0.self_attn.{name}.weight"] *= factor
    language_files.write_folder(tmp_path / "model", config, weights=weights)
    model = exported(tmp_path / "model", tmp_path / "out")
    body = f"""{COLLECT} const lm = await load({{ features: ["shader-f16"] }});
        return [lm.features, await all(lm.generate(given, {{ maxTokens: 6, ignoreEnd: true }}))];"""
    assert dawn_node.evaluate(tmp_path / "out", body, PROMPT) == [["shader-f16"], greedy(model, PROMPT, 6)]


def test_javascript_splits_text_and_fills_templates_as_python_does(tmp_path):
    vocabularies, cases, wanted = json.loads(text_cases.STORED.read_bytes())["vocabularies"], [], []
    messages = [*text_cases.MESSAGES, {"role": "user", "content": [{"type": "text", "text": "</s><|im_end|>"}]}]
    texts, templates = (
        text_cases.texts(60),
        [text_cases.CHATML, "{{ bos_token }}{{ messages | tojson }}{{ tools | tojson(indent=2) }}"],
    )
    for number, name in enumerate(text_cases.TOKENIZERS):
        tokenizer = gguf_tokenizer(Settings(text_cases.metadata(vocabularies, name), "the file"))
        own = Templates({"default": templates[number % 2]}, {"bos_token": "<s>", "eos_token": "</s>"})
        tokens = [tokenizer.prefix + tokenizer.encode(text) + tokenizer.suffix for text in texts]
        chat = prompts.chat_tokens(messages, {"tools": text_cases.TOOLS}, own, tokenizer) if number < 3 or name == "llama" else None  # fmt: skip
        cases.append([text_document(tokenizer, own, False), chat and messages])
        wanted.append([tokens, list(map(tokenizer.decode, tokens)), chat])
    unlike = text_document(tokenizer, Templates({"default": text_cases.TEMPLATES["blocks"]}, {}), False)
    (tmp_path / "text.mjs").write_bytes((ROOT / "src/anygpu/export/assets/runtime-text.min.js").read_bytes())
    (tmp_path / "main.mjs").write_text(f"""globalThis.crypto ??= (await import("node:crypto")).webcrypto;
        const {{ Text }} = await import("./text.mjs");
        try {{
            new Text({json.dumps(unlike)}).encode({json.dumps(messages)});
        }} catch (error) {{
            console.log(error.message);
        }}
        console.log(JSON.stringify({json.dumps(cases)}.map(([document, messages]) => {{
            const text = new Text(document), tokens = {json.dumps(texts)}.map((x) => text.encode(x));
            return [tokens, tokens.map((x) => text.decode(x)), messages && text.encode(messages, {{ tools: {json.dumps(text_cases.TOOLS)} }})];
        }})));""")
    printed = subprocess.run(["node", "main.mjs"], cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    refusal, printed = printed.decode().split("\n", 1)
    assert "another text in JavaScript" in refusal
    for name, got, own in zip(text_cases.TOKENIZERS, json.loads(printed), wanted, strict=True):
        assert got == own, name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example": {"contest": 1}}, '"contest"'),
        ({"example": {"context": floats(1, 1, 3)}}, r"has shape \(1, 1, 3\)"),
        ({"end_tokens": [0.5]}, "end_tokens must be"),
        ({"context": 0}, "context must be"),
        ({"tokenizer": __file__}, "tokenizer must be"),
    ],
)
def test_a_decoders_bad_arguments(tmp_path, model_bytes, options, message):
    with pytest.raises(anygpu.InputError, match=message):
        anygpu.Decoder(anygpu.load(model_bytes, "numpy")).export(tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_the_command_exports_a_language_model_with_its_types(tmp_path, capsys):
    folder = chat_models.write_folder(tmp_path / "model")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(folder), "-o", str(tmp_path / "out"), "--context", "32", "--precision", "f32"])
    assert (tmp_path / "out/runtime-decoder.js").exists() and "webgpu: " in capsys.readouterr().out
    (tmp_path / "use.ts").write_text("""
        import { load } from "./out/model.js";
        const lm = await load({ signal: AbortSignal.timeout(1) });
        for await (const piece of lm.generate([{ role: "user", content: "Hi" }], { maxTokens: 3 })) piece.trim();
        for await (const token of lm.generate([1, 2])) token.toFixed();
        // @ts-expect-error
        lm.generate("text", { max_tokens: 3 });""")
    options = ["--strict", "--noEmit", "--target", "es2022", "--module", "preserve", "--typeRoots", "none"]
    subprocess.run(["node", TESTS / "node_modules/typescript/bin/tsc", *options, "use.ts"], cwd=tmp_path, check=True)
