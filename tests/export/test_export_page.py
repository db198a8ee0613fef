"""The page that an export has of its own."""

import json
import re

import numpy as np
import pytest
from onnx_models import build, floats, node
from PIL import Image

NAME = 'a very long name, with "quotes" and <b>markup</b>, ' + "x" * 60
EXAMPLE = {NAME: floats(1, 3, 8, 8)}
NODES = [node("ReduceMean", [NAME], "colour", axes=[2, 3], keepdims=0), node("Conv", [NAME, "w"], "mask")]


@pytest.fixture(scope="module")
def phone(site, chromium):
    model = build(NODES, EXAMPLE, ["colour", "mask"], {"w": floats(1, 3, 1, 1)}, opset=17)
    with chromium.browser.new_context(viewport={"width": 360, "height": 740}, is_mobile=True) as context:
        page = context.new_page()
        page.goto(f"{site.url}/{site.export(model, EXAMPLE)}/")
        page.wait_for_selector("body[data-finished]")
        yield page


def test_it_shows_what_loading_took_and_code_that_runs(phone):
    facts = dict(zip(*(phone.locator(tag).all_inner_texts() for tag in ("dt", "dd"))))
    assert re.fullmatch(r"[\d.]+ kB", facts["Download"]) and re.fullmatch(r"[\d.]+ m?s", facts["Load time"])
    assert NAME in phone.inner_text("h2:text('Inputs') + table") and json.dumps(NAME) in phone.inner_text("pre")
    code = phone.text_content("pre").replace(
        'import { load } from "./model.js"', 'const { load } = await import("./model.js")'
    )
    assert phone.evaluate(f"async () => {{ {code}\nreturn outputs.colour.shape; }}") == [1, 3]


def test_it_runs_the_visitors_picture_and_fits_a_phone(phone, tmp_path):
    (tmp_path / "bad.png").write_text("no picture")
    phone.set_input_files("input", tmp_path / "bad.png")
    phone.wait_for_selector("output:has-text('Error')")
    Image.fromarray(np.full((30, 40, 3), (255, 51, 0), np.uint8)).save(tmp_path / "own.png")
    phone.set_input_files("input", tmp_path / "own.png")
    phone.wait_for_selector("output td:text-is('1, 0.2, 0')")
    assert phone.get_attribute("canvas[title=mask]", "width") == "8"
    assert phone.evaluate("document.documentElement.scrollWidth") == 360
