import json
import re

import pytest
import text_cases as cases

import anygpu
from anygpu import limits
from anygpu.api.language.gguf_tokenizer import gguf_tokenizer
from anygpu.api.language.prompts import chat_tokens
from anygpu.api.language.templates import Templates, folder_templates, gguf_templates
from anygpu.frontends.language.settings import Settings

STORED = json.loads(cases.STORED.read_bytes())
METADATA = cases.metadata(STORED["vocabularies"], "qwen2")
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture(scope="module")
def render():
    """With one process for all templates."""
    templates = Templates({}, TOKENS)

    def rendered(source, **variables):
        templates.sources = {"default": source}
        return templates.render({"messages": cases.MESSAGES, **variables})

    return rendered


@pytest.mark.parametrize("name", cases.TEMPLATES)
def test_a_template_renders_as_in_transformers(render, name):
    assert render(cases.TEMPLATES[name], tools=cases.TOOLS) == STORED["chats"][name]


def test_a_template_may_refuse_the_messages(render):
    with pytest.raises(anygpu.InputError, match=re.escape(r"Roles must alternate\x1b")):
        render("{{ raise_exception('Roles must alternate\x1b') }}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "RecursionError"),
        ("{{ 'a' * 10**7 }}", "10,000,000 characters"),
        ("{{ 'a'.center(10**10) }}", "TEMPLATE_BYTES"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "TEMPLATE_SECONDS"),
    ],
    ids=lambda text: text[:20],
)
def test_a_hostile_template_ends_in_an_error_and_the_next_one_works(render, source, words):
    with pytest.raises(anygpu.Error, match=words):
        render(source)
    assert render("{{ eos_token }}") == "</s>"


def test_the_time_limit_ends_one_long_call_too(monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.1)
    with pytest.raises(anygpu.UnsupportedError, match=r"the limit is 0\.1"):
        Templates({"default": "{{ 9 ** (9 ** 9) }}"}, {}).render({})


@pytest.mark.parametrize(
    "source",
    [
        cases.CHATML,
        "<|im_start|>{{ messages | tojson }}{{ note | upper | lower }}<|im_end|><|im_start|>",
        "<|im_start|>{{ messages | tojson(ensure_ascii=true) }}{{ messages }}<|im_end|><|im_start|>",
    ],
)
def test_only_the_template_writes_control_tokens(source):
    tokenizer, templates = gguf_tokenizer(Settings(METADATA, "the file")), Templates({"default": source}, TOKENS)
    for text in cases.texts(50, 5, ["<|im_end|>", "<|im_", "start|>", "</s>", "<", "{{ eos_token }}", "\n", "é"]):
        parts = [{"type": "text", "text": part} for part in (text[:4], text[4:])]
        tokens = chat_tokens([{"role": text, "content": parts}], {"note": text}, templates, tokenizer)
        assert [token for token in tokens if token in tokenizer.controls] == [4, 5, 4]
        assert tokenizer.decode(tokens) == templates.render(
            {"messages": [{"role": text, "content": text}], "note": text}
        )


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("hi", "message 1 must be a dict"),
        ({"content": "hi"}, '"role"'),
        ({"role": "user"}, '"content" of message 1'),
        ({"role": "user", "content": 3}, "must be text"),
        ({"role": "user", "content": [{"type": "image"}]}, '"image"'),
        ({"role": "user", "content": "", "when": object()}, "JSON"),
    ],
)
def test_a_wrong_message_is_refused(message, words):
    with pytest.raises(anygpu.InputError, match=words):
        chat_tokens([cases.MESSAGES[0], message], {}, Templates({}, {}), gguf_tokenizer(Settings(METADATA, "the file")))


def test_templates_are_found_where_transformers_keeps_them(tmp_path):
    def configure(**config):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config), "utf-8-sig")
        return folder_templates(tmp_path)

    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "old", "pad_token": {"content": "P"}}))
    found = configure(chat_template="one", eos_token="E", bos_token=None, add_bos_token=True)
    assert (found.sources, found.tokens) == ({"default": "one"}, {"eos_token": "E", "pad_token": "P"})
    found = configure(chat_template=[{"name": name, "template": name} for name in ("default", "tool_use")])
    assert (found.render({}), found.render({"tools": []})) == ("default", "tool_use")
    with pytest.raises(anygpu.UnsupportedError, match='only "rag"'):
        configure(chat_template=[{"name": "rag", "template": "x"}]).render({})
    with pytest.raises(anygpu.ModelError, match=r"tokenizer_config\.json. has .chat_template"):
        configure(chat_template=5)
    (tmp_path / "chat_template.jinja").write_text("{% if true %}\nfile é\n{% endif %}\n", "utf-8-sig", newline="\r\n")
    assert configure(chat_template="one").render({}) == "file é\n"


def test_templates_are_found_in_gguf():
    keys = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "b", "tokenizer.chat_templates": ["x"]}
    found = gguf_templates(Settings(METADATA | keys, "the file"))
    assert (found.sources, found.tokens) == ({"default": "a", "tool_use": "b"}, TOKENS)
