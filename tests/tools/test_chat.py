import io
import os
import select
import signal
import subprocess
import sys

import chat_models
import pytest
from command_line import assert_fails
from command_line import command as command

from anygpu.api.decoding.continuation import Continuation
from anygpu.tools.cli import console

SMOLLM = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
# From transformers, in float32.
PROMPT = "1 9690 198 2683 359 253 5356 5646 11173 3365 3511 308 34519 28 7018 411 407 19712 8182 2 198 1 4093 198 1780"
PROMPT += " 314 260 3575 282 4649 47 2 198 1 520 9531 198"
ANSWER = [504, 3575, 282, 4649, 314, 7042, 30, 2]


@pytest.fixture
def chat(command, tmp_path):
    def run(*arguments, answer=(b"Par", b"is."), **files):
        chat_models.write_folder(tmp_path / "model", answer, **files)
        return command("chat model -d numpy", *arguments)

    return run


def typed(monkeypatch, data, is_terminal=False):
    monkeypatch.setattr(sys, "stdin", stream := io.TextIOWrapper(io.BytesIO(data), "utf-8"))
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)


def test_the_answer_goes_to_standard_output_and_its_speed_to_standard_error(chat):
    outcome = chat("Capital?")
    assert (outcome.status, outcome.out) == (0, "Paris.\n")
    assert outcome.err.startswith("3 tokens at ") and "tokens/s" in outcome.err and outcome.err.count("\n") == 1


def test_options(chat):
    assert chat("Capital?", "--max-tokens", "1").out == "Par\n"
    assert chat("Capital?", "--stop", "x", "--stop", "ri").out == "Pa\n"
    sampling = ["--temperature", "0.1", "--top-k", "5", "--top-p", "0.5", "--repetition-penalty", "1.1", "--seed", "1"]
    plain, with_system = (chat("Capital?", "--json", *more).json for more in (sampling, ["--system", "Be."]))
    assert (plain["text"], plain["reason"]) == ("Paris.", "end")
    assert with_system["prompt_tokens"] == plain["prompt_tokens"] + 2 + len("system\nBe.\n")
    assert chat("Capital?\n", "--raw", "--json").json["prompt_tokens"] == 9
    assert_fails(chat("Capital?", "--top-p", "3"), "top_p")
    assert_fails(chat("Capital?", "--context", "8"), "context of 8")
    assert chat("Capital?", "--raw", "--system", "Be.").status == 2


def test_a_model_without_a_template_continues_the_prompt(chat):
    outcome = chat("Capital?\n", template=None)
    assert outcome.out == "Paris.\n" and outcome.err.startswith("warning: the model has no chat template")
    assert_fails(chat("Capital?", "--system", "Be.", template=None), "no chat template")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_piped_input_is_the_prompt(chat, monkeypatch, encoding):
    typed(monkeypatch, "Où est\r\nla capitale?\r\n".encode(encoding))
    assert chat("--json").json["prompt_tokens"] == chat("Où est\nla capitale?", "--json").json["prompt_tokens"]


def test_empty_piped_input_is_an_error(chat, monkeypatch):
    typed(monkeypatch, b"")
    assert_fails(chat(), "empty")


def test_the_models_text_is_no_markup_and_no_terminal_code(chat):
    answer = [b"[bold]a[/x]", b"\x1b[2J\r\x07", "\x9b\t👩‍👧\u00a0:smile:\n".encode()]
    assert chat("Hi", answer=answer).out == "[bold]a[/x]\\x1b[2J\\r\\x07\\x9b\t👩‍👧\u00a0:smile:\n"


def test_a_chat_keeps_its_history_until_it_is_cleared_or_full(chat, monkeypatch):
    typed(monkeypatch, b"a\n\nb\nc\n/clear\nd\n/exit\ne\n", is_terminal=True)
    outcome = chat("--context", "60")
    assert (outcome.status, outcome.out.count("Paris.\n")) == (0, 3)
    _, first, second, full, fresh = outcome.err.splitlines()
    assert "Prompt of 20 tokens" in first and "Prompt of 48 tokens (20 reused)" in second
    assert full.startswith("error: ") and "context of 60" in full and "Prompt of 20 tokens" in fresh


def test_ctrl_c_ends_an_answer(chat, monkeypatch):
    def write(text, plainly=console.write):
        plainly(text)
        if text == "Par":
            raise KeyboardInterrupt

    monkeypatch.setattr(console, "write", write)
    outcome = chat("Capital?")
    assert (outcome.status, outcome.out) == (130, "Par\n") and outcome.err.endswith("Interrupted.\n")
    typed(monkeypatch, b"a\nb\n", is_terminal=True)
    outcome = chat()
    assert (outcome.status, outcome.out) == (0, "> Par\n> Par\n> \n")


@pytest.mark.slow
def test_on_a_terminal_it_shows_progress_and_goes_on_after_ctrl_c(tmp_path):
    def read_until(text):
        seen = b""
        while text not in seen:
            assert len(seen) < 10**5 and select.select([ours], [], [], 60)[0], seen[-2000:]
            seen += os.read(ours, 4096)
        return seen

    # It says one word over and over.
    folder = chat_models.write_folder(tmp_path, [b"again", *chat_models.ids_of("\n")] * 2)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(": 256", ": 65536"))
    ours, theirs = os.openpty()
    line = [sys.executable, "-m", "anygpu", "chat", folder, "-d", "webgpu"]
    # A shell's background job ignores Ctrl-C, and would hand that on.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    child = subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    signal.signal(signal.SIGINT, handler)
    with child:
        try:
            assert b"Loading" in read_until(b"> ")
            for _ in range(2):
                os.write(ours, b"Hi\n")
                read_until(b"again\r\nagain\r\nagain")
                child.send_signal(signal.SIGINT)
                seen = read_until(b"> ")
                assert b"Interrupted." in seen and b"Traceback" not in seen
            os.write(ours, b"/exit\n")
            assert child.wait(120) == 0
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.network
@pytest.mark.slow
def test_smollm_answers_with_the_tokens_of_transformers(command, monkeypatch):
    def recorded(self, tokens, *options, generate=Continuation.generate):
        seen.extend(tokens)
        for token in generate(self, tokens, *options):
            seen.append(token)
            yield token

    seen = []
    monkeypatch.setattr(Continuation, "generate", recorded)
    outcome = command(f"chat {SMOLLM} -d webgpu", "What is the capital of France?")
    assert (outcome.status, outcome.out) == (0, "The capital of France is Paris.\n")
    assert seen == [*map(int, PROMPT.split()), *ANSWER]
