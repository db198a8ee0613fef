"""What a page takes and refuses, and what it keeps between runs, on both backends."""

# ruff: noqa: E501

import numpy as np
import pytest
from export_cases import DENSE, X, both_threads
from noise_models import ZEROS, assert_all_differ, noisy
from onnx_models import build, graph, integers, node
from PIL import Image
from web_pages import arrays

import anygpu
from anygpu.frontends import TensorInfo
from anygpu.tools.cli.pictures import Layout, PictureOptions
from anygpu.tools.cli.pictures.decoding import Picture
from anygpu.tools.cli.pictures.fitting import fit_picture


def identity(page, dtype, shape):
    example = {"x": np.zeros([size if isinstance(size, int) else 3 + axis for axis, size in enumerate(shape)], dtype)}
    return page.export(build([node("Identity", "x", "y")], {"x": (dtype, shape)}, ["y"]), example)


def page_text(site, name):
    def read(tab):
        tab.wait_for_selector("body[data-finished]")
        return tab.inner_text("body")

    return site.visit(f"{name}/", read)


def assert_refused(page, name, worker, cases):
    calls = ", ".join(f"await failure({call})" for call in cases)
    body = f"""const model = await load({{ worker: given }}), image = new ImageData(4, 4), x = new Float32Array(8);
        return [{calls}];"""
    for error, (call, wanted) in zip(page.evaluate(name, body, worker), cases.items(), strict=True):
        assert error.startswith("InputError: ") and wanted in error, (call, error)


@both_threads
@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        ("float32", [1, 3, 8, 8], {"crop": True}),
        ("float32", [1, 3, 40, 20], {"crop": True, "bgr": True, "mean": [0.1, 0.2, 0.3], "std": [2]}),
        ("float32", [2, 5, 9, 3], {}),
        ("float32", [1, 4, 8, 6], {"crop": True}),
        ("float32", [1, 9, "width", 1], {}),
        ("float32", [3, "height", "width"], {"size": 6, "crop": True}),
        ("float32", [1, 3, 7, 3], {"layout": "nhwc"}),
        ("float32", [7, 9], {"layout": "hw"}),
        ("int8", [1, 7, 9, 3], {"crop": True}),
        ("float64", [1, 3, 7, 9], {"range": [-1, 1]}),
        ("int64", [1, 7, 9, 3], {"range": [-128, 127]}),
    ],
    ids=str,
)
def test_a_picture_is_fitted_as_on_the_command_line(page, worker, dtype, shape, options):
    pixels = integers(0, 256, 18, 33, 4, dtype=np.uint8)
    pixels[..., 3] |= 128
    typed = {key: x if x is True else ",".join(map(str, np.ravel(x))) for key, x in options.items()}
    typed |= {"layout": Layout(options["layout"])} if "layout" in options else {}
    info = TensorInfo("x", np.dtype(dtype), tuple(shape))
    wanted, _ = fit_picture(Picture(Image.fromarray(pixels), ()), info, PictureOptions(**typed))
    body = """const model = await load({ worker: given.worker });
        const x = { image: new ImageData(new Uint8ClampedArray(given.rgba), 33), ...given.options };
        const running = model.run({ x });
        x.crop = !x.crop;
        return plain(await running);"""
    given = {"worker": worker, "rgba": pixels.ravel().tolist(), "options": options}
    got = arrays(page.evaluate(identity(page, dtype, shape), body, given))["y"]
    # Pillow rounds to a level after each of its steps.
    level = np.ptp(options.get("range", (0, 1) if "float" in dtype else (0, 255))) / 255
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got.astype(float), wanted, atol=2 * level, rtol=0)


@both_threads
def test_a_translucent_bitmap_keeps_its_colours(page, worker):
    body = """const model = await load({ worker: given }), results = [];
        const data = new ImageData(Uint8ClampedArray.of(255, 170, 85, 51, 0, 85, 255, 255), 2);
        for (const premultiplyAlpha of ["default", "premultiply", "none"]) {
            const image = await createImageBitmap(data, { premultiplyAlpha }), running = model.run({ x: { image, layout: "hwc" } });
            image.close();
            results.push(Array.from((await running).y.data));
        }
        return results;"""
    assert page.evaluate(identity(page, "uint8", [1, 2, 4]), body, worker) == [[255, 170, 85, 51, 0, 85, 255, 255]] * 3


@both_threads
def test_no_picture_option_is_ignored(page, worker):
    cases = {
        "rnage: [0, 1]": 'no option "rnage"',
        "shape: [1, 8, 8, 3]": 'no option "shape"',
        "range: 255": '"range"',
        "range: [0, 1, 2]": '"range"',
        "range: ['0', '1']": '"range"',
        "mean: [0, 0, 0, 0]": '"mean"',
        "mean: NaN": '"mean"',
        "std: [1, 0, 1]": '"std"',
        "size: [4, 4]": '"size"',
        "size: '8x8'": '"size"',
        "crop: 'false'": '"crop"',
        "bgr: 1": '"bgr"',
        "layout: 'nchw'": '"layout" is nhwc',
        "range: [-1, 1]": "pixels run from -1 to 1",
    }
    calls = {f"model.run({{ x: {{ image, {option} }} }})": wanted for option, wanted in cases.items()}
    calls["model.run({ x: { imgae: image } })"] = 'no option "imgae"'
    assert_refused(page, identity(page, "uint8", [1, 8, 8, 3]), worker, calls)


@both_threads
def test_no_other_option_is_ignored(page, worker):
    cases = {
        "model.run({ x: { data: x, shpae: [1, 8] } })": 'input "x" has no option "shpae"',
        "model.run({ x: { data: x, crop: true } })": 'no option "crop"',
        "model.run({ x: { data: x, shape: 8 } })": '"shape"',
        "model.run({ x: { data: x, stored: 'float32' } })": '"stored"',
        "model.run({ x }, { kepe: true })": 'run has no option "kepe"',
        "model.run({ x }, { done() {} })": 'run has no option "done"',
        "model.run({ x }, { keep: 0 })": '"keep"',
        "model.run({ x }, ['y'])": "options in an object",
        "model.profile({ x }, { rnus: 1 })": 'profile has no option "rnus"',
        "model.profile({ x }, { runs: 1.5 })": '"runs"',
        "model.profile({ x }, 3)": "options in an object",
        "load({ worker: given, wroker: true })": 'load has no option "wroker"',
        "load({ worker: 'false' })": '"worker"',
        "load({ worker: given, onProgress: true })": '"onProgress"',
        "load('webgl')": "options in an object",
    }
    assert_refused(page, page.export(DENSE, X), worker, cases)


@both_threads
@pytest.mark.parametrize("seed", [{}, {"seed": 3.0}], ids=str)
@pytest.mark.parametrize("in_jit", [False, True], ids=["model", "jit"])
def test_random_numbers(page, worker, seed, in_jit):
    model = anygpu.load(noisy(**seed), "numpy")
    subject = anygpu.jit(lambda x: {"y": anygpu.ops.concat([model(x), model(x)])}) if in_jit else model
    body = """const x = new Float32Array(16), [a, b] = [await load({ worker: given }), await load({ worker: given })];
        const twice = (model) => Promise.all([0, 1].map(async () => Array.from((await model.run({ x })).y.data)));
        const rounds = [twice(a), twice(b)];
        a.reset();
        return Promise.all([...rounds, twice(a)]);"""
    rounds = np.reshape(page.evaluate(page.export(subject, {"x": ZEROS}), body, worker), (3, -1, 16))
    assert_all_differ(rounds[0] if seed else rounds.reshape(-1, 16))
    if seed:
        np.testing.assert_allclose(rounds, [[model(ZEROS)[0] for _ in rounds[0]]] * 3, atol=2e-3)


def test_the_example_page_checks_a_random_model(page):
    model = anygpu.load(noisy(), "numpy")
    for subject in (model, anygpu.jit(lambda x: model(x) - model(x))):
        subject(ZEROS)
        assert "matches its stored result" in page_text(page, page.export(subject, {"x": ZEROS}))


@both_threads
def test_a_failed_run_does_not_advance_the_state(page, worker):
    nodes = [node("RandomUniform", "", "r", shape=[4, 8], seed=1.0), node("Gather", "r at", "y")]
    at = np.zeros(1, np.int32)
    model = anygpu.load(build(nodes, {"at": at}, ["y"]), "numpy")
    body = """const model = await load({ worker: given }), results = [];
        const run = (at) => model.run({ at }).then(({ y }) => Array.from(y.data), (error) => error.name);
        for (const at of [9, 0]) results.push(await run(at));
        return [...results, ...(await Promise.all([0, 9, -9, 0, 9, 0, 0].map(run)))];"""
    results = page.evaluate(page.export(model, {"at": at}), body, worker)
    assert [place for place, result in enumerate(results) if result == "InputError"] == [0, 3, 4, 6]
    assert [result for result in results if result != "InputError"] == [model(at)[0].tolist() for _ in range(5)]


WIDE = {
    "int64": ("BigInt64Array", [-(2**63), -(2**53) - 1, -1, 2**31, 2**63 - 1]),
    "uint64": ("BigUint64Array", [0, 2**32, 2**53 + 1, 2**63, 2**64 - 1]),
    "float64": ("Float64Array", [1.7e9 + 10.25, -(2**40) - 0.5, 0.0, 2.0**-20, 1.0]),
}
# Gives an array's type and its elements as text, which keeps every digit.
SHOWN = "const shown = ({ data }) => [data.constructor.name, Array.from(data, String)];"


@both_threads
@pytest.mark.parametrize("dtype", WIDE)
def test_64_bit_tensors_come_and_go_whole(page, worker, dtype):
    array, values = WIDE[dtype]
    x = np.array(values * 3, dtype).reshape(3, 5)
    nodes = [node("Identity", "x", "same"), node("Transpose", "x", "turned"), node("Cast", "x", "flags", to=9)]
    model = build(nodes, {"x": (dtype, ["rows", 5])}, ["flags", "same", "turned"])
    body = f"""const model = await load({{ worker: given.worker }}); {SHOWN}
        const values = given.values.map({"Number" if dtype == "float64" else "BigInt"}), results = [];
        for (const x of [{array}.from(values), values, {array}.from([values[1], ...values]).subarray(1)]) {{
            const {{ same, turned }} = await model.run({{ x }});
            results.push([shown(same), shown(turned)]);
        }}
        return results;"""
    name = page.export(model, {"x": x})
    for results in page.evaluate(name, body, {"worker": worker, "values": list(map(str, values * 3))}):
        for (kind, texts), wanted in zip(results, (x, x.T), strict=True):
            assert kind == array and list(map(float if dtype == "float64" else int, texts)) == wanted.ravel().tolist()
    assert f'"turned": Output<{array},' in (page.folder / name / "model.d.ts").read_text()
    assert "matches its stored result" in page_text(page, name)


@both_threads
def test_narrower_values_feed_a_64_bit_input(page, worker):
    nodes = [node("Mul", "x k", "p"), node("Mod", "p m", "y"), node("ArgMax", "x", "at")]
    x = np.array([50256, 3])
    name = page.export(build(nodes, {"x": x}, ["p", "y", "at"], {"k": 92821, "m": 10007}), {"x": x})
    body = f"""const model = await load({{ worker: given }}); {SHOWN}
        const forms = [[50256, 3], [50256n, 3], Int32Array.of(50256, 3), Uint16Array.of(50256, 3), Float64Array.of(50256, 3)];
        return Promise.all(forms.map(async (x) => Object.values(await model.run({{ x }})).map(shown)));"""
    for product, remainder, at in page.evaluate(name, body, worker):
        assert product == ["BigInt64Array", ["4664812176", "278463"]] and at == ["Int32Array", ["0"]]
        assert remainder[1] == ["9098", str(278463 % 10007)]
    cases = {"2 ** 53": "no safe integer", "0.5": "no safe integer", "2n ** 63n": "no int64", "'1'": "a string"}
    calls = {f"model.run({{ x: [{value}, 0] }})": wanted for value, wanted in cases.items()}
    assert_refused(page, name, worker, calls | {"model.run({ x: BigUint64Array.of(2n ** 63n, 0n) })": "no int64"})


def test_an_index_beyond_32_bits_is_not_wrapped(page):
    at = np.zeros(1, np.int64)
    name = page.export(build([node("Gather", "table at", "y")], {"at": at}, ["y"], {"table": [1.0, 2.0]}), {"at": at})
    cases = {"2n ** 32n": "index 2147483647 or more,", "-(2n ** 40n)": "index -2147483647 or less,", "2": "index 2,"}
    assert_refused(page, name, False, {f"model.run({{ at: {at} }})": wanted for at, wanted in cases.items()})


def test_float64_beyond_float32s_range_names_the_node(page):
    x = np.ones(2)
    name = page.export(model := build([node("Mul", "x x", "y", name="square")], {"x": x}, ["y"]), {"x": x})
    with pytest.raises(anygpu.InputError, match="square") as raised:
        anygpu.load(model, "webgpu")(x * 1e30)
    assert_refused(page, name, False, {"model.run({ x: [1, 1e30] })": str(raised.value)})


def test_an_output_has_one_array_in_all_plans(page):
    sides = {
        "then_branch": graph([node("ArgMax", "x", "a")], {}, ["a"]),
        "else_branch": graph([node("Mul", "x x", "b")], {}, ["b"]),
    }
    examples = [{"x": np.array([5, 2**20]), "c": np.array(c)} for c in (True, False)]
    name = page.export(build([node("If", "c", "y", **sides)], examples[0], ["y"]), examples)
    body = f"""const model = await load(); {SHOWN}
        return Promise.all([true, false].map(async (c) => shown((await model.run({{ x: [5, 2 ** 20], c }})).y)));"""
    assert page.evaluate(name, body) == [["BigInt64Array", ["1"]], ["BigInt64Array", ["25", str(2**40)]]]


@pytest.mark.parametrize(
    ("narrow", "wide", "values", "too_large"),
    [
        ("int32", "int64", [-(2**31), -1, 0, 2**31 - 1], "2n ** 31n"),
        ("uint32", "uint64", [0, 1, 2**31, 2**32 - 1], "2n ** 32n"),
        ("float32", "float64", [-1.5, 0, 2.0**-140, 2.0**127], "2 ** 128"),
    ],
)
def test_kept_outputs_feed_inputs_of_either_width(site, narrow, wide, values, too_large):
    body = f"""const [narrow, wide] = [await load(), await (await import("/{identity(site, wide, [4])}/model.js")).load()];
        const kept = async (model, x) => (await model.run({{ x }}, {{ keep: true }})).y;
        const fed = async (model, x) => Array.from((await model.run({{ x }})).y.data, Number);
        const [a, b] = [await kept(narrow, given), await kept(wide, given)];
        const results = await Promise.all([fed(wide, a), fed(wide, {{ data: a.data }}), fed(wide, b), fed(narrow, b)]);
        return [results, a.stored, b.stored, await failure(fed(narrow, await kept(wide, [0, 0, 0, {too_large}])))];"""
    results, *stored, error = site.evaluate(identity(site, narrow, [4]), body, values)
    assert results == [values] * 4 and stored == [narrow, wide]
    assert error == f'InputError: input "x" holds a value that is no {narrow}.'


def test_a_users_buffer_says_what_it_holds(site):
    body = """const model = await load(), other = await (await import(`/${given}/model.js`)).load();
        const on = (array) => {
            const data = model.device.createBuffer({ size: array.byteLength, usage: GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST });
            model.device.queue.writeBuffer(data, 0, array);
            return data;
        };
        const fed = (x) => model.run({ x }).then(({ y }) => String(y.data), ({ name, message }) => `${name}: ${message}`);
        const [narrow, wide] = [on(Int32Array.of(-1, 2)), on(BigInt64Array.of(-1n, 2n ** 40n))];
        const forms = [narrow, { data: wide, stored: "int64" }, wide, { data: narrow, stored: "int64" }, { data: narrow, stored: "float32" }];
        // Ties, a subnormal result, and what is not finite.
        const doubles = Float64Array.of(1 + 2 ** -24, 1 + 3 * 2 ** -24, 1 + 2 ** -24 + 2 ** -52, 2 - 2 ** -30, 0.1, 1.3e-42, 1e-300, -Infinity, NaN);
        const { y } = await other.run({ x: { data: on(doubles), stored: "float64" } });
        return [await Promise.all(forms.map(fed)), String(y.data), String(Float32Array.from(doubles))];"""
    results, got, wanted = site.evaluate(identity(site, "int64", [2]), body, identity(site, "float32", [9]))
    assert results[:2] == ["-1,2", f"-1,{2**40}"] and got == wanted
    for error, part in zip(results[2:], ["needs stored", "has 1 elements", "holds float32"], strict=True):
        assert error.startswith("InputError") and part in error
