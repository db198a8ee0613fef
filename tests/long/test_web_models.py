"""Pretrained models in Chromium, through the pages of examples/web. Its software driver takes minutes over each."""

import io
import subprocess
import sys
import wave

import chat_models
import language_files
import numpy as np
import onnxruntime
import pytest
from chromium import FLAGS
from folders import ROOT
from generating import COUNT_BYTES
from PIL import Image

import anygpu
from anygpu.sources import resolve
from benchmarks.speech import PIPER, sentence

pytestmark = pytest.mark.network

SMOLLM = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
MINUTES = 60_000


def written(site, name, *arguments):
    script = ROOT / f"examples/web/{name}.py"
    subprocess.run([sys.executable, script, *arguments, "--output", site.folder / name], check=True)
    return f"{name}/"


def test_smollm_in_four_bits_gives_pythons_greedy_tokens(site, tmp_path):
    folder = anygpu.LanguageModel(SMOLLM, "numpy")._folder
    language_files.write_gguf(folder, path := tmp_path / "smollm.gguf", "Q4_0")
    prompt = "The capital of France is"
    with anygpu.LanguageModel(path, "webgpu") as model:
        tokens = list(model.generate(model.encode(prompt), 8, temperature=0))
        model.export(site.folder / "smollm")
        wanted = [model.encode(prompt), tokens, model.decode(tokens)]
    body = f"""{COUNT_BYTES} const lm = await load(), prompt = await lm.encode(given), tokens = [];
        for await (const token of lm.generate(prompt, {{ maxTokens: 8, temperature: 0 }})) tokens.push(token);
        return [prompt, tokens, await lm.decode(tokens), costs];"""
    *got, costs = site.evaluate("smollm", body, prompt)
    assert got == wanted and "France" in got[2] and len(set(costs[1:])) == 1


def test_whisper_transcribes_in_a_page(site, tmp_path):
    piper = onnxruntime.InferenceSession(resolve(PIPER), providers=["CPUExecutionProvider"])
    with wave.open(str(path := tmp_path / "fox.wav"), "wb") as sound:
        sound.setparams((1, 2, 22050, 0, "NONE", ""))
        sound.writeframes((piper.run(None, sentence(50))[0] * 32767).astype("<i2").tobytes())
    command = [sys.executable, ROOT / "examples/transcribe.py", path, "--device", "numpy"]
    wanted = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def use(page):
        page.wait_for_selector("input:enabled, .failed", timeout=20 * MINUTES)
        page.set_input_files("input", path)
        page.wait_for_selector("#status:text('Done'), .failed", timeout=40 * MINUTES)
        return page.inner_text("#status"), page.inner_text("output").strip()

    assert site.visit(written(site, "dictate"), use) == ("Done.", wanted) and len(wanted.split()) > 6


def test_the_chat_page_answers_twice(site, tmp_path):
    folder = chat_models.write_folder(tmp_path / "model", [b"Par", b"is."])

    def use(page):
        page.wait_for_selector("#send:enabled, .failed", timeout=10 * MINUTES)
        for text in ("<b>Capital?</b>", "Again"):
            page.fill("textarea", text)
            page.press("textarea", "Enter")
            page.wait_for_selector("#status:has-text('a second'), .failed", timeout=10 * MINUTES)
        return page.locator("#chat p").all_inner_texts()

    assert site.visit(written(site, "chat", folder), use) == ["<b>Capital?</b>", "Paris.", "Again", "Paris."]


def test_the_camera_shows_with_its_background_blurred(site, chromium):
    """Chromium's stand-in for a camera shows sharp shapes, and nobody."""
    flags = [*FLAGS, "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    url, sharpness = f"{site.url}/{written(site, 'blur')}", []
    with chromium.browser.browser_type.launch(executable_path=chromium.program, args=flags) as browser:
        page = browser.new_page()
        page.set_default_timeout(10 * MINUTES)
        for strength in ("0", "1"):
            page.goto(url)
            page.fill("input", strength)
            page.click("button")
            page.wait_for_selector("canvas:visible")
            page.click("button")
            page.wait_for_selector("text=The camera is off")
            shot = np.float32(Image.open(io.BytesIO(page.locator("canvas").screenshot())).convert("L"))[2:-2, 2:-2]
            sharpness.append(np.abs(np.diff(shot)).max())
    assert sharpness[0] > 4 * sharpness[1] > 0
