"""Texts, vocabularies and chat templates, for which tests/make_text_cases.py has stored what the oracles give."""

import random
from pathlib import Path

import gguf

STORED = Path(__file__).with_suffix(".json")
BITS = [
    *("Hello", " world", " don't", "I'LL", "'s", "camelCaseHTTP", "1234567", " 3.14", "٣٤٥", "²½", "Éé", "ß"),
    *(" ", "  ", " " * 5, " " * 21, "\t", "\n", "\n\n", "\r\n", " \n ", "Привет", "Ελλάδα", "你好世界", "こんにちは"),
    *("한국어", "مرحبا", "👩‍👩‍👧", "🇫🇷", "🙂", "def f(x):", "{{x}}", "a[i]+=1;", "//", "</div>", "...", "-----"),
    *("aaaaa", "`x`", "$^~|", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<think>", "<|im_"),
]
# llama.cpp only approximates the rules for these in gpt-4o, tekken and Phi-3.
MARKS_AND_SPACES = ["नमस्ते", "สวัสดี", "e\u0301", "❤️", "\u00a0", "\u3000", "\u2028", "\x85"]
ADDED = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|endoftext|>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4}
# The vocabulary, and further keys.
TOKENIZERS = {
    **{pre: ("gpt2", {"pre": pre}) for pre in ("default", "gpt-2", "smollm", "llama-bpe", "qwen2", "dbrx")},
    **{pre: ("gpt2", {"pre": pre}) for pre in ("gpt-4o", "tekken")},
    "no-bos": ("gpt2", {"pre": "llama-bpe", "add_bos_token": False}),
    "eos": ("gpt2", {"pre": "llama-bpe", "add_eos_token": True}),
    "llama": ("llama", {}),
    "gemma3": ("llama", {"add_space_prefix": False}),
    "phi3": ("llama", {"add_bos_token": False}),
}

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATES = {
    "chatml": CHATML,
    "blocks": "{{ bos_token }}\n  {% for m in messages %}\n    {% if m.role == 'system' %}\n      {% continue %}\n"
    "    {% endif %}\n [{{ m['content'] | trim }}]{{ eos_token }}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n"
    "  {% endfor %}\n",
    "json": "{{ messages | tojson }} {{ tools | tojson(indent=2) }} {{ documents is none }} {{ missing is defined }}",
    "generation": "{% set ns = namespace(n=0) %}{% for m in messages %}{% generation %}\n{% set x = 1 %}"
    "{% set ns.n = 5 %}{{ m.content.split(' ')[-1] }}{% endgeneration %}\n{{ x }}{% endfor %}"
    "{{ ns.n }} {{ strftime_now('%%') }}",
}
MESSAGES = [
    {"role": "system", "content": "Be brief & <kind>."},
    {"role": "user", "content": "  Où est {{ 7 * 7 }}? {% raw %} 🙂\n"},
    {"role": "assistant", "content": "Here {# it #} is."},
    {"role": "user", "content": 'Say "more"'},
]
TOOLS = [{"type": "function", "function": {"name": "é", "description": "<b>", "parameters": {}}}]


def texts(count, seed=0, bits=(*BITS, *MARKS_AND_SPACES)):
    chance = random.Random(seed)
    return ["".join(chance.choices(bits, k=chance.randint(1, 8))) for _ in range(count)]


def texts_for(name):
    return texts(100, bits=BITS) if name in ("gpt-4o", "tekken", "phi3") else texts(100)


def metadata(vocabularies, name):
    kind, keys = TOKENIZERS[name]
    keys = {"model": kind, "bos_token_id": 1, "eos_token_id": 2, **vocabularies[kind], **keys}
    general = {"general.architecture": "phi3" if name == "phi3" else "llama", "general.name": name}
    return general | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def write_gguf(path, keys, tensors=()):
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    adders = {list: writer.add_array, bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in keys.items():
        if key != "general.architecture":
            adders.get(type(value), writer.add_string)(key, value)
    for name, array in dict(tensors).items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
