"""A decoder that is only attention: it looks up Q, K and V by token, and its logits are the attention's output."""

import dataclasses

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import anygpu
from anygpu.api.decoding.sequence import Sequences
from anygpu.api.decoding.step import LOGITS

WORDS = 40


@dataclasses.dataclass(frozen=True)
class Layer:
    heads: int
    key_heads: int
    features: int
    window: int = -1
    cap: float = 0.0
    interleaved: bool = False

    def table(self):
        shape = (WORDS, self.heads + 2 * self.key_heads, self.features)
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def angles(self, count):
        return np.arange(count)[:, None] * 100.0 ** (-np.arange(0, self.features, 2) / self.features)

    def model(self, table=None, positions=2048):
        table, angles = self.table() if table is None else table, self.angles(positions)
        stored = {
            "table": table.reshape(WORDS, -1),
            "cos": np.float32(np.cos(angles)),
            "sin": np.float32(np.sin(angles)),
        }
        stored |= {"one": np.int64([1]), "axis": np.int64(1)}
        caches = {when: [f"{when}.0.{part}" for part in ("key", "value")] for when in ("past_key_values", "present")}
        nodes = [
            helper.make_node("Gather", ["table", "input_ids"], ["packed"]),
            helper.make_node("ReduceSum", ["attention_mask", "one"], ["count"]),
            helper.make_node("Sub", ["count", "one"], ["last"]),
            helper.make_node("Cast", ["last"], ["seen"], to=TensorProto.INT32),
            helper.make_node("Shape", ["attention_mask"], ["shape"]),
            helper.make_node("Gather", ["shape", "axis"], ["length"]),
            helper.make_node("Cast", ["length"], ["total"], to=TensorProto.INT32),
            helper.make_node(
                "GroupQueryAttention",
                ["packed", "", "", *caches["past_key_values"], "seen", "total", "cos", "sin"],
                ["logits", *caches["present"]],
                domain="com.microsoft",
                num_heads=self.heads,
                kv_num_heads=self.key_heads,
                do_rotary=1,
                rotary_interleaved=int(self.interleaved),
                local_window_size=self.window,
                softcap=self.cap,
            ),
        ]
        info, floats = helper.make_tensor_value_info, TensorProto.FLOAT
        inputs = [info(name, TensorProto.INT64, ["b", f"{name} length"]) for name in ("input_ids", "attention_mask")]
        inputs += [info(name, floats, ["b", self.key_heads, "p", self.features]) for name in caches["past_key_values"]]
        outputs = [info(name, floats, None) for name in ("logits", *caches["present"])]
        graph = helper.make_graph(
            nodes, "g", inputs, outputs, [numpy_helper.from_array(x, n) for n, x in stored.items()]
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def expected(self, tokens, table=None):
        """For the whole sequence at once, in float64."""
        rows = np.float64(self.table() if table is None else table)[tokens]
        q, k, v = np.split(rows, [self.heads, self.heads + self.key_heads], 1)
        turns = np.exp(1j * self.angles(len(tokens)))[:, None]
        q, k = (turns * (x[..., ::2] + 1j * x[..., 1::2] if self.interleaved else _paired(x)) for x in (q, k))
        k, v = (x.repeat(self.heads // self.key_heads, 1) for x in (k, v))
        scores = (q.transpose(1, 0, 2) @ k.conj().transpose(1, 2, 0)).real / self.features**0.5
        scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
        behind = np.subtract.outer(*[np.arange(len(tokens))] * 2)
        scores[:, (behind < 0) | ((behind >= self.window) & (self.window > 0))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights / weights.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)
        return mixed.transpose(1, 0, 2).reshape(len(tokens), -1)


def _paired(x):
    real, imaginary = np.split(x, 2, -1)
    return real + 1j * imaginary


def sequences_of(model, device="webgpu", precision="f32", choose=None, **target):
    """With the kernels that a real GPU would be offered."""
    sequences = Sequences(anygpu.load(model, device, precision=precision), chunk=512)
    engine = sequences.engine
    engine.target = dataclasses.replace(engine.target, is_software=False, **target)
    engine.choose = choose or engine.choose
    return sequences


def outputs_of(sequences, tokens):
    return sequences.read(np.array([tokens]), output=LOGITS)[0]
