"""What the processes of the half-precision benchmark do. The models have seeded random weights."""

import copy
import re
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

import anygpu
from benchmarks.cases import Array
from benchmarks.engines import Settings, torch_engine


class _FirstToken(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, x: Any) -> Any:
        return self.transformer(x)[0][:, 0]


class _Runs(NamedTuple):
    """A run from host arrays to host arrays, and a sample of the GPU's seconds."""

    run: Callable[[], Array]
    gpu_seconds: Callable[[], float]
    # A CUDA graph does not keep the weights that it reads alive.
    module: object = None


@cache
def module_of(name: str, quick: bool) -> tuple[Any, tuple[int, ...]]:
    """A module, and the shape of one example."""
    torch.manual_seed(0)
    if "matmul" in name:
        size = 64 if quick else 4096
        return torch.nn.Linear(size, size, bias=False).eval(), (size, size)
    if name.startswith("ResNet"):
        import torchvision

        return torchvision.models.resnet50().eval(), (3, *[32 if quick else 224] * 2)

    import transformers

    width, layers, heads, side, tokens, frames = (64, 1, 2, 32, 16, 64) if quick else (768, 12, 12, 224, 256, 3000)
    sizes = {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
    }
    if name.startswith("ViT"):
        config = transformers.ViTConfig(**sizes, image_size=side)
        return _FirstToken(transformers.ViTModel(config, add_pooling_layer=False)).eval(), (3, side, side)
    if name.startswith("BERT"):
        config = transformers.BertConfig(**sizes)
        return _FirstToken(transformers.BertModel(config, add_pooling_layer=False)).eval(), (tokens,)
    sizes = {"d_model": width, "encoder_layers": layers, "encoder_attention_heads": heads, "encoder_ffn_dim": 4 * width}
    config = transformers.WhisperConfig(
        **sizes, max_source_positions=frames // 2, decoder_layers=1, decoder_attention_heads=heads
    )
    return _FirstToken(transformers.WhisperModel(config).encoder).eval(), (80, frames)


def example_of(name: str, batch: int, quick: bool) -> Any:
    shape, seeded = (min(batch, 2) if quick else batch, *module_of(name, quick)[1]), torch.Generator().manual_seed(0)
    if name.startswith("BERT"):
        return torch.randint(30000, shape, generator=seeded)
    return torch.randn(shape, generator=seeded)


def onnx_file(name: str, module: Any, example: Any, settings: Settings) -> Path:
    stem = re.sub(r"\W+", "-", f"{name} {example.dtype}{' small' * settings.quick}", flags=re.ASCII)
    if not (path := settings.models / f"{stem}.onnx").exists():
        settings.models.mkdir(parents=True, exist_ok=True)
        options = {"input_names": ["x"], "dynamic_shapes": ({0: "batch"},), "dynamo": True, "verbose": False}
        torch.onnx.export(module, (example,), path, **options)
    return path


def _on_anygpu(name: str, x: Any, precision: Literal["f32", "f16"], settings: Settings) -> _Runs:
    """The matmul's half-precision file is float16 throughout. The other models' files are float32."""
    module, example = module_of(name, settings.quick)[0], example_of(name, 2, settings.quick)
    if "matmul" in name and precision == "f16":
        module, example, x = copy.deepcopy(module).half(), example.half(), x.half()
    path = onnx_file(name, module, example, settings)
    model, feeds = anygpu.load(path, settings.device, precision=precision, tuned=False), {"x": x.numpy()}
    return _Runs(lambda: next(iter(model.run(feeds).values())), lambda: model.gpu_time(feeds, repeats=3))


def _on_torch(module: Any, x: Any, device: str) -> _Runs:
    if device == "cpu":
        return _Runs(lambda: module(x).numpy(), lambda: _seconds(lambda: module(x)))
    # Channels-last is the faster layout for convolutions on tensor cores.
    layout = torch.channels_last if x.ndim == 4 else torch.preserve_format
    module = copy.deepcopy(module).to(device, torch.float16, memory_format=layout)
    given = x.to(device, torch.float16 if x.is_floating_point() else x.dtype, memory_format=layout)
    graph, result = torch_engine.capture(lambda: module(given), 1)

    def run() -> Array:
        given.copy_(x)
        graph.replay()
        return np.asarray(result.cpu())

    def gpu_seconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay keeps the GPU busy while the others are launched.
        for step in (graph.replay, start.record, *[graph.replay] * 3, end.record, torch.cuda.synchronize):
            step()
        return float(start.elapsed_time(end)) / 3e3

    return _Runs(run, gpu_seconds, module)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@cache
def _prepared(name: str, batch: int, engine: str, settings: Settings) -> tuple[_Runs, float]:
    """With the error by norm, in the worst example of the batch."""
    module, x, device = (
        module_of(name, settings.quick)[0],
        example_of(name, batch, settings.quick),
        torch_engine.device_of(settings),
    )
    wanted = copy.deepcopy(module).to(device)(x.to(device)).cpu().numpy().reshape(len(x), -1)
    if engine == "torch":
        runs = _on_torch(module, x, device)
    else:
        runs = _on_anygpu(name, x, "f16" if engine == "anygpu-f16" else "f32", settings)
    difference = runs.run().reshape(wanted.shape) - wanted
    return runs, float(np.max(np.linalg.norm(difference, axis=1) / np.linalg.norm(wanted, axis=1)))


def prepare(name: str, batches: Sequence[int], settings: Settings) -> None:
    """PyTorch is left for its turn, since cuDNN's search needs the GPU to itself."""
    for batch in batches:
        for engine in ("anygpu-f16", "anygpu"):
            _prepared(name, batch, engine, settings)


def measure(name: str, batch: int, engine: str, settings: Settings) -> dict[str, float]:
    runs, deviation = _prepared(name, batch, engine, settings)
    seconds = {"gpu_seconds": settings.median(runs.gpu_seconds), "seconds": settings.median_seconds(runs.run)}
    return seconds | {"deviation": deviation}
