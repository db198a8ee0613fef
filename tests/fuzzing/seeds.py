"""The sound models that mutation starts from: those that the readers' tests build.

Building them takes what the tests take. So they are kept in a file, which is all that another machine needs.
"""

import gzip
import itertools
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

from fuzzing.samples import Sample

TESTS = Path(__file__).resolve().parent.parent
CACHE = TESTS.parent / "build" / "fuzz-seeds.pickle.gz"

_VERSION = 3
_LARGEST_BYTES = 20_000


def cached(rebuild=False):
    """Every seed, by format."""
    version, seeds = pickle.loads(gzip.decompress(CACHE.read_bytes())) if CACHE.exists() else (None, None)
    if rebuild or version != _VERSION:
        sys.path += map(str, (TESTS.parent, TESTS / "helpers"))
        seeds = quick()
        seeds["onnx"] += _small([*_node_tests(), *_recorded()])
        CACHE.parent.mkdir(exist_ok=True)
        partial = CACHE.with_suffix(f".{os.getpid()}")
        partial.write_bytes(gzip.compress(pickle.dumps((_VERSION, seeds))))
        partial.replace(CACHE)
    return seeds


def quick():
    """Those that take little time to build."""
    small = {"onnx": _onnx(), "tfjs": _tfjs(), "layers": _layers(), "tflite": _tflite()}
    return {format: _small(samples) for format, samples in small.items()} | _language()


def _small(samples):
    def size(sample):
        values = [x for value in sample.feeds.values() for x in (value if isinstance(value, list) else [value])]
        return sum(map(len, sample.files.values())) + sum(np.asarray(x).nbytes for x in values)

    return [sample for sample in samples if size(sample) <= _LARGEST_BYTES]


def _onnx():
    from onnx import external_data_helper, helper
    from onnx_models import floats, graph, model_proto, node
    from random_graphs import RandomGraph

    for number in range(24):
        made = RandomGraph(number, steps=6)
        yield Sample(f"random graph {number}", "onnx", {"model.onnx": made.model()}, {"x": floats(*made.shape)})

    feeds = {"x": floats(2, 3)}
    sides = {
        f"{side}_branch": graph([node(op, "a", side)], {}, [side]) for side, op in (("then", "Tanh"), ("else", "Neg"))
    }
    steps = [
        node("ReduceSum", "a", "sum", keepdims=0),
        node("Less", "sum bound", "again"),
        node("If", "again", "t", **sides),
    ]
    state = {"i": (np.int64, []), "go": (np.bool_, []), "a": (np.float32, None)}
    body = graph([*steps, node("Add", "t w", "b")], state, ["again", "b", "t"])
    nodes = [node("Twice", "x", "start", domain="local"), node("Loop", ["n", "", "start"], "y rows", body=body)]
    model = model_proto(nodes, feeds, ["y", "rows"], {"n": 40, "bound": 5.0, "w": floats(3)})
    model.functions.append(
        helper.make_function("local", "Twice", "p", "q", [node("Add", "p p", "q")], model.opset_import)
    )
    yield Sample("a function, a loop and a branch", "onnx", {"model.onnx": model.SerializeToString()}, feeds)

    weight = model.graph.initializer[-1]
    files = {"weights.bin": bytes(8) + weight.raw_data}
    external_data_helper.set_external_data(weight, "weights.bin", 8, len(weight.raw_data))
    weight.ClearField("raw_data")
    yield Sample("external data", "onnx", {"model.onnx": model.SerializeToString(), **files}, feeds)


def _node_tests():
    import onnx

    from scripts.conformance import load_cases, unpacked

    for case in load_cases():
        if len(case.model) <= _LARGEST_BYTES and "string" not in case.name and "_expanded" not in case.name:
            names = [value.name for value in onnx.ModelProto.FromString(case.model).graph.input]
            yield Sample(case.name, "onnx", {"model.onnx": case.model}, dict(zip(names, unpacked(case.inputs))))


def _recorded():
    """Runs the ONNX reader's tests on NumPy, and keeps each model that they run."""
    import pytest

    import anygpu

    found, load = {}, anygpu.load

    def recording_load(source, device=None, **options):
        model = load(source, "numpy", **options)
        run = model.run

        def recording_run(feeds, outputs=None):
            results = run(feeds, outputs)
            if isinstance(source, bytes):
                name = os.environ["PYTEST_CURRENT_TEST"].partition("::")[2].removesuffix(" (call)")
                found.setdefault(source, Sample(name, "onnx", {"model.onnx": source}, dict(feeds)))
            return results

        model.run = recording_run
        return model

    folder = TESTS / "frontends/onnx"
    ignored = [f"--ignore={folder / f'test_onnx_{name}.py'}" for name in ("conformance", "files")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(anygpu, "load", recording_load)
        # Tests that count shaders fail on NumPy, which is no matter here.
        pytest.main([str(folder), *ignored, "-k", "not webgpu", "-p", "no:terminal", "-p", "no:cacheprovider"])
    return found.values()


def _tfjs():
    import tfjs_graph_cases
    import tfjs_operator_cases

    # A graph with branches or loops has many more parts to damage than a single operator.
    for name, graph, _ in [*tfjs_operator_cases.CASES, *tfjs_graph_cases.CASES * 3]:
        data = graph.data()
        shards = {"shard0.bin": data[: len(data) // 2], "shard1.bin": data[len(data) // 2 :]}
        files = {"model.json": json.dumps(graph.document(shards)).encode(), **shards}
        yield Sample(name, "tfjs", files, graph.feeds, graph.outputs)


def _layers():
    import layers_models

    found = {f"{case} from TensorFlow.js": layers_models.from_tfjs(case) for case in layers_models.TFJS_CASES}
    for version, form in itertools.product(layers_models.KERAS_VERSIONS, ("h5", "keras")):
        for case in layers_models.keras_cases(version):
            found[f"{case} from Keras {version}, as {form}"] = layers_models.from_keras(version, case, form)
    for name, saved in found.items():
        feeds = saved.runs[0][0]
        yield Sample(name, "layers", saved.files, feeds if isinstance(feeds, dict) else {})


def _tflite():
    import flatbuffers
    import tflite_cases
    import tflite_graph_cases
    import tflite_stored_cases
    from tflite_models import build

    for case in [*tflite_cases.CASES, *tflite_stored_cases.CASES, *tflite_graph_cases.CASES * 2]:
        model, builder = build(*case.graphs), flatbuffers.Builder()
        # A field that is left out cannot be changed in place.
        builder.ForceDefaults(True)
        builder.Finish(model.Pack(builder), b"TFL3")
        main = model.subgraphs[0]
        feeds = {main.tensors[index].name: x.array for index, x in zip(main.inputs, case.graphs[0].parameters())}
        yield Sample("+".join(case.operators), "tflite", {"model.tflite": bytes(builder.Output())}, feeds)


def _language():
    import language_files

    seeds = {"gguf": [], "safetensors": [], "shards": []}
    for number, (name, config) in enumerate(language_files.CONFIGS.items()):
        for format, shards in (("safetensors", 1), ("shards", 2)):
            with tempfile.TemporaryDirectory() as root:
                folder = language_files.write_folder(Path(root), config, np.float16, shards)
                seeds[format].append(Sample(name, format, {x.name: x.read_bytes() for x in folder.iterdir()}, {}))
                if shards == 1 and name not in language_files.NOT_IN_GGUF:
                    layout = ("Q4_0", "Q8_0", "BF16", "Q5_1")[number % 4]
                    path = language_files.write_gguf(
                        folder, folder / "model.gguf", layout, {"general.tags": ["a", "b"]}
                    )
                    seeds["gguf"].append(Sample(name, "gguf", {path.name: path.read_bytes()}, {}))
    return seeds
