"""The profiler's HTML page, used in Chromium, and its Chrome trace."""

import json
from itertools import combinations

import pytest
from onnx_models import build, floats, node
from sample_profile import gpu_profile, numpy_profile

import anygpu
from anygpu.profiling.chrome_trace import chrome_trace
from anygpu.profiling.page import embedded, render

MARKUP = "</script><b>x</b> <!-- <script> </iframe></title> \"' &amp; \u2028 $script ${profile} {{title}} \\u003c \\1 é"


@pytest.fixture(scope="module")
def context(chromium):
    # Playwright can be started only once in a thread, so this shares the browser that compiles shaders.
    with chromium.browser.new_context(viewport={"width": 700, "height": 800}, offline=True) as context:
        context.set_default_timeout(10_000)
        yield context


@pytest.fixture
def show(context):
    """Opens a document, and fails the test if it logs anything, throws or makes a request."""
    page = context.new_page()
    problems = []
    for event in ("console", "pageerror", "request"):
        page.on(event, lambda problem: problems.append(str(problem)))

    def show(document):
        page.set_content(document)
        return page

    yield show
    page.close()
    assert problems == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def listed_kernels(page):
    return [int(order) - 1 for order in texts(page, "tbody:not([hidden]) td.order")]


def test_the_page_shows_the_profile(show):
    profile = gpu_profile()
    page = show(render(profile))

    assert page.title() == "detector.onnx · anygpu profile"
    assert "image: float32 1\u00d73\u00d7416\u00d7416" in page.inner_text("header")
    assert texts(page, "#headline .value") == [f"{profile['wall_ms']:.2f} ms", f"{profile['gpu_ms']:.2f} ms", "12", "1"]
    assert texts(page, "#findings li") == [profile["findings"][0]["text"]]
    assert texts(page, "figcaption b") == ["Steady run", "Load", "First run"]
    assert texts(page, "#phases tbody th") == [phase for phase in profile["phases"] if phase != "tracing"]
    assert sum(float(share[:-1]) for share in texts(page, "#phases .share")) == pytest.approx(100, abs=0.3)
    assert texts(page, "#totals tbody th") == [total["name"] for total in profile["totals"]]
    assert texts(page, "#memory td:nth-child(2)") == ["3.8 MB", "9 MB", "2.05 kB", "0 B"]
    assert profile["gpu_timing"]["summary"] in page.inner_text("#method")
    assert page.evaluate("document.documentElement.scrollWidth") <= 700


def test_the_table_sorts_from_the_keyboard_and_filters(show):
    profile = gpu_profile()
    page = show(render(profile))
    page.set_viewport_size({"width": 1200, "height": 800})
    by_time = sorted(range(12), key=lambda index: -profile["kernels"][index]["gpu_ms"])
    assert (texts(page, "[aria-sort=descending]"), listed_kernels(page)) == (["Time"], by_time)

    # In natural order, layer2 comes before layer10.
    page.get_by_role("button", name="Nodes").press("Enter")
    assert (texts(page, "[aria-sort]"), listed_kernels(page)) == (["Nodes"], list(range(12)))
    page.keyboard.press("Space")
    assert (texts(page, "[aria-sort=descending]"), listed_kernels(page)) == (["Nodes"], list(range(12))[::-1])

    page.get_by_label("Filter").fill("DEPTHWISE relu")
    assert listed_kernels(page) == [9, 5, 1]
    assert page.inner_text("[role=status]").startswith("3 of 12 kernels")


def test_a_row_opens_to_its_nodes_reason_and_shader(show):
    profile = gpu_profile()
    page = show(render(profile))
    button = page.locator(".kernel", has_text="layer3/").get_by_role("button")

    button.press("Enter")
    assert button.get_attribute("aria-expanded") == "true"
    assert texts(page, ".details code") == ["layer3/Transpose", "layer3/Relu"]
    assert "its result has two readers" in texts(page, ".details dd")
    assert texts(page, ".details pre") == [profile["shaders"][3]]
    button.press("Enter")
    assert texts(page, ".details") == []


def test_a_kernel_on_the_timeline_has_details_and_opens_its_row_despite_a_filter(show):
    page = show(render(gpu_profile()))
    page.get_by_label("Filter").fill("MaxPool")
    block = page.locator(".gpu .block").nth(5)
    width = block.bounding_box()["width"]
    page.get_by_label("Zoom").first.fill("2")
    assert block.bounding_box()["width"] == pytest.approx(4 * width, rel=0.01)

    block.hover()
    assert "layer5/Conv" in page.inner_text("#tooltip")
    block.click()
    assert texts(page, ".details code") == ["layer5/Conv", "layer5/Relu"]
    assert 0 <= page.locator(".details").bounding_box()["y"] < 800


def test_the_roofline_puts_a_kernel_at_both_ceilings_on_the_ridge(show):
    profile = gpu_profile()
    slowest = max((kernel for kernel in profile["kernels"] if kernel["flops"]), key=lambda kernel: kernel["gpu_ms"])
    slowest.update(flops=2000, bytes=100, **profile["ceilings"])
    page = show(render(profile))
    dots = page.locator("circle").evaluate_all("dots => dots.map(d => [d.r, d.cx, d.cy].map(a => a.baseVal.value))")
    ridge = page.get_attribute("polyline", "points").split()[1].split(",")

    assert len(dots) == 9
    assert max(dots)[1:] == pytest.approx(list(map(float, ridge)))


def test_a_profile_without_kernels_leaves_their_sections_out(show):
    page = show(render(numpy_profile()))
    assert texts(page, "h2") == ["Timeline", "Wall time by phase"]
    assert texts(page, ".lane-names div") == ["Host"]
    assert not any(word in page.inner_text("body") for word in ("NaN", "null", "undefined"))


def test_the_page_holds_two_thousand_kernels(show):
    page = show(render(gpu_profile(2000)))
    page.locator("th.order button").dispatch_event("click")
    assert listed_kernels(page) == list(range(2000))
    assert page.locator(".gpu .block").count() == 2000


def profile_full_of_markup():
    profile = gpu_profile(1)
    profile.update(title=MARKUP, notes=[MARKUP], shaders=[MARKUP], findings=[{"kind": MARKUP, "text": MARKUP}])
    profile["kernels"][0].update(name=MARKUP, nodes=[MARKUP], unfused=MARKUP)
    profile["inputs"][0]["name"] = profile["device"]["name"] = profile["totals"][0]["name"] = MARKUP
    profile["read_backs"][0]["node"] = profile["timeline"][0]["phase"] = MARKUP
    profile["phases"][MARKUP] = 0.01
    return profile


def click_in_frame(element):
    """A sandboxed frame has its own process, which a real click may miss just after a scroll."""
    element.dispatch_event("pointerenter")
    element.dispatch_event("click")


def assert_markup_stays_text(frame):
    click_in_frame(frame.locator(".gpu .block"))
    for selector in ("h1", "#findings li", "td.nodes", ".details code", ".details pre", "#read-backs tbody th"):
        assert texts(frame, selector) == [MARKUP]
    assert texts(frame, "#tooltip div")[0] == MARKUP
    assert texts(frame, "b") == ["Steady run", "Load", "First run"]


def test_names_stay_text_in_the_page(show):
    assert_markup_stays_text(show(render(profile_full_of_markup())))


def test_reports_in_a_notebook_keep_to_their_frames(show):
    notebook = show(f"<h1>Notebook</h1>{embedded(profile_full_of_markup())}{embedded(numpy_profile())}")
    first, second = (notebook.locator("iframe").nth(position).content_frame for position in range(2))

    assert_markup_stays_text(first)
    assert second.locator("h1").text_content() == "detector.onnx"
    assert notebook.evaluate("[...document.body.children].map(child => child.tagName)") == ["H1", "IFRAME", "IFRAME"]
    assert notebook.evaluate("document.querySelector('iframe').contentDocument") is None


def test_a_real_nodes_name_stays_text_in_the_saved_page_and_the_notebook(show, tmp_path):
    name, feeds = "</script><b>", {"x": floats(8, 8)}
    with anygpu.load(build([node("MatMul", "x x", "y", name=name)], feeds, ["y"]), device="webgpu") as model:
        report = model.profile(feeds, runs=3)
    report.save(tmp_path / "profile.html")
    page = show((tmp_path / "profile.html").read_text(encoding="utf-8") + report._repr_html_())

    for frame in (page, page.locator("iframe").content_frame):
        click_in_frame(frame.locator(".kernel button"))
        assert texts(frame, ".details code") == [name]
        assert texts(frame, ".details pre") == report.to_dict()["shaders"]
        assert texts(frame, "b") == ["Steady run", "Load", "First run"]


def tracks_of(profile):
    """The trace's complete events by the names of their process and thread, after a trip through strict JSON."""
    events = json.loads(json.dumps(chrome_trace(profile), allow_nan=False))["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    threads = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = {}
    for event in events:
        if event["ph"] == "X":
            tracks.setdefault((processes[event["pid"]], threads[event["tid"]]), []).append(event)
    return tracks


def test_the_trace_has_the_stages_in_turn_and_the_kernels_in_microseconds():
    profile = gpu_profile()
    tracks = tracks_of(profile)
    load, first, steady, gpu = tracks.values()

    assert [process for process, _ in tracks] == ["Load", "First run", "Steady run", "Steady run"]
    assert [thread for _, thread in tracks] == ["Host", "Host", "Host", "GPU (reconstructed)"]
    assert load[0]["ts"] + load[0]["dur"] < first[0]["ts"] < first[0]["ts"] + first[0]["dur"] < steady[0]["ts"]
    assert [event["name"] for event in steady[1:]] == [span["phase"] for span in profile["timeline"]]
    assert gpu[0]["ts"] - steady[0]["ts"] == 300
    assert [event["dur"] for event in gpu] == pytest.approx([1000 * k["gpu_ms"] for k in profile["kernels"]], abs=0.13)
    assert [event["args"]["nodes"] for event in gpu] == [kernel["nodes"] for kernel in profile["kernels"]]


def test_events_on_a_track_never_partly_overlap():
    profile = gpu_profile(200)
    profile["gpu_timeline"][7]["start_ms"] -= 0.005
    profile["timeline"][-1]["ms"] += 1
    for events in tracks_of(profile).values():
        for earlier, later in combinations(events, 2):
            end = earlier["ts"] + earlier["dur"]
            encloses = earlier is events[0] and "phases_ms" in earlier["args"]
            assert later["ts"] + later["dur"] <= end if encloses else end <= later["ts"]


def test_a_trace_without_a_gpu_or_a_load_has_one_track():
    assert list(tracks_of(numpy_profile())) == [("Steady run", "Host")]


def test_the_page_fits_a_phone(show):
    page = show(render(gpu_profile()))
    page.set_viewport_size({"width": 360, "height": 740})
    page.locator(".kernel").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#kernels th.name").bounding_box()["width"] > 100
