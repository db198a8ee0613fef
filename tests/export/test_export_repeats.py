"""What a page reuses from run to run, which is commands and staging buffers, never shows in a result."""

# ruff: noqa: E501

import shutil

import dawn_node
import firefox
import numpy as np
import pytest
from onnx_models import build, node

import anygpu

_BODY = """const model = await load(), wrong = [], checks = [];
    let [state, staged] = [given, 0];
    const random = (count) => (state = (state * 48271) % 2147483647) % count;
    const { getMappedRange } = GPUBuffer.prototype;
    GPUBuffer.prototype.getMappedRange = function (...rest) {
        return (staged += !!(this.usage & GPUBufferUsage.MAP_WRITE)), getMappedRange.apply(this, rest);
    };
    let length = 5;
    const attempt = (step) => {
        if (!random(4)) length = [5, 70001, 270003, 400002][random(4)];
        const [n, at, isKept] = [length, random(8) ? random(length) : length, !random(8)];
        const [x, bytes] = [new Float32Array(n + 1).subarray(1), new Uint8Array(n + 1).subarray(1)];
        for (let i = 0; i < n; i++) [x[i], bytes[i]] = [(i + step) % 1000, i * step];
        const wanted = x.map((value, i) => value + bytes[i]);
        const running = model.run({ x, bytes, at: [at] }, { keep: isKept && "y" });
        x.fill(-1), bytes.fill(7);
        return running.then(
            ({ y, picked }) => {
                checks.push(() => picked.data[0] === wanted[at] && (isKept || wanted.every((v, i) => v === y.data[i])));
                return checks.at(-1)();
            },
            (error) => at === n && error.message.includes(`got index ${n}`),
        );
    };
    for (let step = 0; step < 120; ) {
        const runs = Array.from({ length: random(5) ? 1 : 6 }, () => attempt(step++));
        if ((await Promise.all(runs)).includes(false)) wrong.push(step);
        for (let pause = random(4); pause--; ) await new Promise((wake) => setTimeout(wake));
    }
    if (!checks.every((check) => check())) wrong.push("changed later");
    return [wrong, staged];"""


@pytest.fixture
def folder(tmp_path):
    nodes = [node("Cast", "bytes", "wide", to=1), node("Add", "x wide", "y"), node("Gather", "y at", "picked")]
    inputs = {"x": (np.float32, ["n"]), "bytes": (np.uint8, ["n"]), "at": (np.int32, [1])}
    example = {"x": np.zeros(9, np.float32), "bytes": np.zeros(9, np.uint8), "at": np.int32([0])}
    anygpu.load(build(nodes, inputs, ["y", "picked"]), "numpy").export(tmp_path / "out", example, backends=["webgpu"])
    return tmp_path / "out"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_runs_of_changing_sizes_that_overlap_or_fail_each_get_their_own_results(folder, seed):
    wrong, staged = dawn_node.evaluate(folder, _BODY, seed)
    assert wrong == [] and staged > 20


def test_they_do_in_chromium_too(folder, site):
    shutil.copytree(folder, site.folder / "repeats")
    wrong, staged = site.evaluate("repeats", _BODY, 4)
    assert wrong == [] and staged > 20


@pytest.mark.browser
def test_they_do_in_firefox_too(folder):
    wrong, staged = firefox.evaluate(
        folder.parent, f'const {{ load }} = await import("./out/model.js"), given = 3; {_BODY}'
    )
    assert wrong == [] and staged > 20


@pytest.mark.slow
def test_only_a_run_like_the_last_is_replayed_and_each_has_results_of_its_own(tmp_path):
    """A replay shows by taking no error scope."""
    nodes = [node("CumSum", "x axis", "y")]
    model = anygpu.load(build(nodes, {"x": (np.float32, ["m", "n"])}, ["y"], {"axis": 1}), "numpy")
    model.export(tmp_path, {"x": np.zeros((5, 7), np.float32)}, backends=["webgpu"])
    body = """const model = await load(), { pushErrorScope } = GPUDevice.prototype, runs = [];
        let scopes = 0;
        GPUDevice.prototype.pushErrorScope = function (filter) { scopes++, pushErrorScope.call(this, filter); };
        for (const [step, [shape, options]] of given.entries()) {
            if (!shape) { await model.profile({ x: { data: new Float32Array(90), shape: [9, 10] } }, { runs: 1 }); continue; }
            const [before, data] = [scopes, new Float32Array(shape[0] * shape[1]).fill(step)];
            const { y } = await model.run({ x: { data, shape } }, options ?? undefined);
            runs.push([scopes === before, y.shape.splice(0), y]);
        }
        const x = { data: new Float32Array(6), shape: [2, 3] }, last = failure(model.run({ x }));
        model.device.destroy();
        return [runs.map(([is, shape, y]) => [is, shape, y.release ? null : [...y.data]]), await last];"""
    small, turned, large = (2, 3), (3, 2), (30, 40)
    steps = [(small, False), (small, True), (turned, False), (turned, True), (large, False), (turned, False)]
    calls = [(shape, None, replays) for shape, replays in steps]
    calls += [(turned, {}, True), (turned, {"keep": True}, False), (turned, None, False), (None, None, None)]
    calls += [(small, None, False), (small, None, True)]
    runs, failure = dawn_node.evaluate(tmp_path, body, [call[:2] for call in calls])
    for (step, (shape, options, replays)), run in zip((x for x in enumerate(calls) if x[1][0]), runs, strict=True):
        wanted = None if options else np.full(shape, step).cumsum(1).ravel().tolist()
        assert run == [replays, list(shape), wanted]
    assert "device was lost" in failure


def test_chromium_is_polled_for_a_while_only_when_a_result_is_awaited(site):
    """Each read-back is held until a poll has come, and then for much longer than polling may last."""
    feeds = {"x": np.zeros(4, np.float32)}
    body = """const model = await load(), x = Float32Array.of(1, -2, 3, -4), seen = [];
        const { submit } = GPUQueue.prototype, { mapAsync } = GPUBuffer.prototype;
        const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
        let polls = 0;
        GPUQueue.prototype.submit = function (list) { return (polls += !list.length), submit.call(this, list); };
        GPUBuffer.prototype.mapAsync = async function (...rest) {
            await mapAsync.apply(this, rest);
            for (let i = 0; !polls && i < 500; i++) await sleep(10);
            await sleep(100);
        };
        for (const keep of [false, false, true]) {
            polls = 0;
            const { y } = await model.run({ x }, { keep });
            await sleep(150);
            seen.push([polls, keep || [...y.data]]);
        }
        return seen;"""
    *read, kept = site.evaluate(site.export(build([node("Relu", "x", "y")], feeds, ["y"]), feeds), body)
    assert all(0 < polls < 70 and y == [1, 0, 3, 0] for polls, y in read) and kept == [0, True]
