"""Finds a model's chat templates, and has them rendered as transformers does, by the program in renderer.py."""

import contextlib
import json
import os
import subprocess
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anygpu import limits
from anygpu.api.language.files import named_tokens, read_settings, read_text
from anygpu.api.language.gguf_tokenizer import named_token
from anygpu.errors import InputError, ModelError, UnsupportedError, printable, quoted
from anygpu.frontends.language.settings import Settings
from anygpu.support.threads import new_lock

# The names of tokens in a template, and in GGUF.
_TOKEN_NAMES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class Templates:
    """`sources` has the templates by name, and `tokens` the text of "bos_token" and the like."""

    def __init__(self, sources: Mapping[str, str], tokens: Mapping[str, str]) -> None:
        self.sources, self.tokens = sources, tokens
        self._lock = new_lock()
        self._renderer: _Renderer | None = None

    def render(self, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self.sources else "default"
        if name not in self.sources:
            others = f', only {", ".join(map(quoted, self.sources))} and none named "default"' * bool(self.sources)
            raise UnsupportedError(f"the model has no chat template{others}. Give it text, and not messages.")
        variables = {"tools": None, "documents": None, "add_generation_prompt": True, **self.tokens, **variables}
        # A template may repeat and escape what it is given, but a text far longer would only hold up the tokenizer.
        longest = 2**18 + 16 * len(json.dumps(variables))
        with self._lock:
            # It is put back only once it has answered, so that no later call reads an interrupted one's answer.
            renderer, self._renderer = self._renderer, None
            if renderer is None or not renderer.is_running():
                renderer = _Renderer()
            kind, text = renderer.ask([self.sources[name], variables, longest])
            self._renderer = renderer
        if kind == "refusal":
            raise InputError(f"the model's chat template refuses these messages: {printable(text)}")
        if kind == "memory":
            limits.refuse("the model's chat template takes too many bytes", limits.TEMPLATE_BYTES, "TEMPLATE_BYTES")
        if kind == "failure":
            raise ModelError(f"the model's chat template fails: {printable(text)}")
        return text


class _Renderer:
    """A process that lives as long as this object. It has a session of its own, which Ctrl-C does not reach."""

    def __init__(self) -> None:
        self._seconds = limits.TEMPLATE_SECONDS
        program = Path(__file__).with_name("renderer.py")
        self._process = subprocess.Popen(
            [sys.executable, "-P", program, str(self._seconds), str(limits.TEMPLATE_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,
        )
        weakref.finalize(self, _end, self._process)

    def is_running(self) -> bool:
        """False in a forked child too, whose own child the process is not."""
        return self._process.poll() is None

    def ask(self, request: object) -> tuple[str, str]:
        process = self._process
        assert process.stdin and process.stdout and process.stderr
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        if (line := process.stdout.readline()).endswith(b"\n"):
            kind, text = json.loads(line)
            return kind, text
        last_words = process.stderr.read().decode(errors="replace").strip()
        if "Timeout (" in last_words:
            limits.refuse("the model's chat template takes too many seconds", self._seconds, "TEMPLATE_SECONDS")
        return "failure", last_words.rpartition("\n")[2] or f"its process ended with status {process.wait()}"


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


def gguf_templates(metadata: Settings) -> Templates:
    start = "tokenizer.chat_template"
    keys = {key.removeprefix(f"{start}."): key for key in metadata.values if key.startswith(f"{start}.")}
    sources = {name: text for name, key in {"default": start, **keys}.items() if (text := metadata.text(key, ""))}
    spellings = metadata.items("tokenizer.ggml.tokens", str)
    ids = {variable: named_token(metadata, name) for variable, name in _TOKEN_NAMES.items()}
    return Templates(sources, {name: spellings[id] for name, id in ids.items() if id is not None and spellings})


def folder_templates(folder: Path) -> Templates:
    config, tokens = read_settings(folder / "tokenizer_config.json"), named_tokens(folder)
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return Templates({name: read_text(path) for name, path in files.items()}, tokens)
    holder = config if config.values.get("chat_template") else read_settings(folder / "chat_template.json")
    if isinstance(holder.values.get("chat_template"), list):
        entries = [Settings(entry, holder.subject, "chat_template.") for entry in holder.items("chat_template", dict)]
        return Templates({entry.text("name"): entry.text("template") for entry in entries}, tokens)
    source = holder.text("chat_template", "")
    return Templates({"default": source} if source else {}, tokens)
