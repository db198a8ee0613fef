"""A jit function gives what its plain Python gives on NumPy, whatever changes around it."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import itertools
import logging
import os
import random
import sys
import threading
import time
import types

import numpy as np
import pandas as pd
import pytest
from onnx_models import assert_same, build, floats, node
from PIL import Image
from traffic import watching

import anygpu
from anygpu import InputError
from anygpu.api.tensors import function as jit_function

X = floats(2, 3)
GAIN = 2.0
CASES = []


def case(make):
    """`make` gives a function, what changes its result, and the function's settings."""
    CASES.append(make)
    return make


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def gained(x):
    return x * GAIN


def raise_gain():
    global GAIN
    GAIN += 1


@case
def attribute():
    box = Box(threshold=0.1)
    return lambda x, self: x > self.threshold, lambda: setattr(box, "threshold", -9.0), box


@case
def nested_attribute_of_a_setting_in_a_list():
    box = Box(inner=Box(gain=2))
    return lambda x, boxes: x * boxes[0].inner.gain, lambda: setattr(box.inner, "gain", 3), [box]


@case
def attribute_that_appears():
    box = Box()
    return lambda x: x * getattr(box, "gain", 2), lambda: setattr(box, "gain", 3)


@case
def property_slot_and_base_class():
    class Base:
        __slots__ = ("_gain",)

        def apply(self, x):
            return x * self.gain

        @property
        def gain(self):
            return self._gain

    class Child(Base):
        def apply(self, x):
            return super().apply(x) + 1

    child = Child()
    child._gain = 2
    return lambda x: child.apply(x), lambda: setattr(child, "_gain", 3)


@case
def class_attribute():
    class Layer:
        gain = 2

        @classmethod
        def factor(cls):
            return cls.gain

    return lambda x, self: x * self.factor(), lambda: setattr(Layer, "gain", 3), Layer()


@case
def replaced_method():
    class Layer:
        def apply(self, x):
            return x * 2

    return lambda x, self: self.apply(x), lambda: setattr(Layer, "apply", lambda self, x: x * 3), Layer()


@case
def method_chosen_by_text():
    class Layer:
        def do_gain(self, x):
            return gained(x)

    return lambda x, self, step: getattr(self, f"do_{step}")(x), raise_gain, Layer(), "gain"


@case
def callable_object():
    class Layer:
        def __call__(self, x):
            return self.forward(x)

        def forward(self, x):
            return gained(x)

    return Layer(), raise_gain


@case
def object_made_inside():
    class Layer:
        def __init__(self):
            self.gain = GAIN

    return lambda x: x * Layer().gain, raise_gain


@case
def attributes_from_a_dict():
    class Options(dict):
        __getattr__ = dict.__getitem__

    options = Options(gain=2)
    return lambda x: x * options.gain, lambda: options.update(gain=3)


@case
def dataclass_handed_to_the_library():
    options = dataclasses.make_dataclass("Options", ["gain"])(2)
    return lambda x: x * dataclasses.astuple(options)[0], lambda: setattr(options, "gain", 3)


@case
def closure_cell():
    gain = 0.0

    def change():
        nonlocal gain
        gain = -0.0

    return lambda x: x * float(np.copysign(1, gain)), change


@case
def global_in_a_comprehension():
    return lambda x: sum([x * GAIN for _ in range(2)]), raise_gain


@case
def global_behind_decorators():
    @contextlib.contextmanager
    def scaled(x):
        yield functools.partial(gained, x)

    def function(x):
        with scaled(x) as give:
            return give()

    return function, raise_gain


@case
def function_as_a_setting():
    return lambda x, step: step(x), raise_gain, functools.partial(gained)


@case
def inner_jit_function():
    inner = anygpu.jit(gained, device="numpy")
    return lambda x: inner(x) + 1, raise_gain


@case
def attribute_of_a_module():
    module = types.ModuleType("options")
    module.gain = 2
    return lambda x: x * module.gain, lambda: setattr(module, "gain", 3)


@case
def import_inside():
    def function(x):
        from test_jit_surroundings import GAIN

        return x * GAIN

    return function, raise_gain


@case
def default_argument():
    gains = [2]
    return lambda x, *, gains=gains: x * gains[0], lambda: gains.insert(0, 3)


@case
def replaced_default():
    def function(x, gain=2):
        return x * gain

    return function, lambda: setattr(function, "__defaults__", (3,))


@case
def nested_items():
    options = {"layers": [({"gain": 2},)]}
    return lambda x: x * options["layers"][0][0]["gain"], lambda: options["layers"][0][0].update(gain=3)


@case
def other_containers():
    recent = collections.deque([1], 2)
    view = types.MappingProxyType({"all": collections.ChainMap({"recent": recent})})
    return lambda x: x * sum(view["all"]["recent"]), lambda: recent.append(5)


@case
def one_element_through_a_view():
    memory = floats(300, 6)
    weights = memory[:, ::2].T
    return lambda x: x @ weights, lambda: memory.__setitem__((157, 2), 9)


@case
def array_read_as_a_number():
    counts = np.array([1, 2])
    return lambda x: x * int(counts.sum()), lambda: counts.fill(4)


@case
def replaced_array():
    box = Box(bias=floats(3))
    return lambda x, self: x + self.bias, lambda: setattr(box, "bias", floats(3, seed=1)), box


@case
def picture_and_buffer():
    picture, raw = Image.new("L", (3, 2)), bytearray(3)
    return lambda x: x + np.float32(picture) + raw[0], lambda: picture.putpixel((1, 1), 7)


@case
def swapped_model():
    def scaling(gain):
        return anygpu.load(build([node("Mul", "x gain", "y")], {"x": X}, ["y"], {"gain": gain}), "numpy")

    box = Box(model=scaling(2.0))
    return lambda x, self: self.model(x), lambda: setattr(box, "model", scaling(3.0)), box


@case
def context_variable():
    gain = contextvars.ContextVar("gain", default=2)
    return lambda x: x * gain.get(), lambda: gain.set(3)


@case
def mask_of_a_masked_array():
    gains = np.ma.masked_equal(np.float32([2, 3, -1]), -1)
    return lambda x: x * gains.filled(0), lambda: gains.__setitem__(0, np.ma.masked)


@case
def event():
    flag = threading.Event()
    return lambda x: -x if flag.is_set() else x, flag.set


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_a_change_gives_the_new_value(make, device):
    function, change, *settings = make()
    compiled = anygpu.jit(function, device=device)
    before = function(X, *settings)
    assert_same([compiled(X, *settings)], [before])
    [recording] = compiled._recordings.values()
    assert_same([compiled(X, *settings)], [before])
    assert next(iter(compiled._recordings.values())) is recording
    change()
    after = function(X, *settings)
    assert not np.array_equal(before, after)
    assert_same([compiled(X, *settings)], [after])


def test_the_environment_may_change(monkeypatch):
    for read in (lambda: os.environ["GAIN"], lambda: os.getenv("GAIN")):
        compiled = anygpu.jit(lambda x, read: x * int(read()), device="numpy")
        for gain in (2, 3):
            monkeypatch.setenv("GAIN", str(gain))
            assert_same([compiled(X, read)], [X * gain])


def test_what_is_not_read_may_change_freely(device):
    traces, counts, total = [], {"traces": 0}, 0
    Mode = enum.Enum("Mode", "HARD SOFT")

    class Detector:
        def __init__(self):
            self.threshold, self.mode, self.frames, self.traces, self.started = 0.5, Mode.HARD, 0, 0, time.time()

        @anygpu.jit(device=device)
        def detect(self, x):
            nonlocal total
            traces.append(x.shape)
            counts["traces"] += 1
            total += 1
            self.traces += 1
            logging.getLogger(__name__).debug("tracing")
            print("tracing", file=sys.stderr)
            return self.kept(x) if self.mode is Mode.HARD else x

        def kept(self, x):
            return x > self.threshold

    detector = Detector()
    for x in (X, X[0], X, X[0]):
        detector.frames, detector.latest, detector.threshold = detector.frames + 1, x.copy(), float("0.5")
        assert_same([detector.detect(x)], [x > 0.5])
    assert (len(traces), counts["traces"], total, detector.traces) == (2, 2, 2, 2)


def test_a_large_package_is_searched_once_and_its_objects_may_still_change(monkeypatch):
    def counted(*arguments, search=jit_function.surroundings):
        searches.append(arguments)
        return search(*arguments)

    searches, column = [], pd.Series([1, 2, 3], dtype=np.float32)
    monkeypatch.setattr(jit_function, "surroundings", counted)
    compiled = anygpu.jit(lambda x: x + column.rolling(2, 1).sum().to_numpy(np.float32), device="webgpu")
    with watching() as traffic:
        for column.iloc[0] in (1, 1, 5, 5):
            assert_same([compiled(X)], [X + np.float32([column[0], column[0] + 2, 5])])
    assert (len(searches), traffic.plans) == (1, 2)


def test_a_value_that_comes_back_compiles_nothing():
    box = Box(gain=2.0)
    compiled = anygpu.jit(lambda x: x * box.gain, device="webgpu")
    with watching() as traffic:
        for box.gain in (2.0, 3.0, 2.0, 3.0):
            assert_same([compiled(X)], [X * box.gain])
    assert traffic.plans == 2


def test_settings_that_are_equal_but_not_alike():
    traces = []

    @dataclasses.dataclass(frozen=True)
    class Options:
        size: int
        gain: float = dataclasses.field(compare=False)

    @anygpu.jit(device="numpy")
    def scaled(x, options):
        traces.append(options.gain)
        return x * options.gain

    for gain in (2.0, 2.0, 3.0):
        assert_same([scaled(X, Options(1, gain))], [X * gain])
    assert traces == [2.0, 3.0]


def test_a_function_that_changes_what_it_reads_runs_each_time():
    def functions():
        box, steps, ours, theirs = Box(step=0), itertools.count(), random.Random(1), np.random.default_rng(1)

        def counting(x):
            box.step += 1
            return x * box.step

        return counting, lambda x: x + next(steps), lambda x: x + ours.random(), lambda x: x + theirs.random()

    for function, twin in zip(functions(), functions()):
        compiled = anygpu.jit(function, device="numpy")
        assert_same([compiled(X) for _ in range(3)], [twin(X) for _ in range(3)])


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.rand(),  # noqa: NPY002
        lambda: random.random(),
        lambda: np.random.default_rng().random(),
        lambda: time.perf_counter_ns() % 1000003,
    ],
)
def test_clocks_and_shared_generators_are_read_anew(draw):
    compiled = anygpu.jit(lambda x: x + draw(), device="numpy")
    assert len({compiled(X).tobytes() for _ in range(3)}) == 3


def test_a_tensor_kept_from_call_to_call_is_refused():
    box = Box(total=0, scratch=None)

    def accumulate(x):
        box.total = box.total + x
        return box.total

    def through_an_attribute(x):
        box.scratch = x + 1
        return box.scratch * 2

    harmless, compiled = anygpu.jit(through_an_attribute, device="numpy"), anygpu.jit(accumulate, device="numpy")
    assert_same([harmless(X), harmless(X), harmless(-X), compiled(X)], [2 * X + 2, 2 * X + 2, 2 - 2 * X, X])
    with pytest.raises(InputError, match="no value to read"):
        compiled(X)
