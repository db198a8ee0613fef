"""Well-known architectures with seeded random weights, which take as long to run as trained ones."""

import os
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import Network

_WIDTH = 384
# The libraries' default is so small that attention would be uniform, and a wrong softmax would pass the check.
_WEIGHT_SCALE = _WIDTH**-0.5


class _HiddenState(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, x: Any) -> Any:
        return self.transformer(x)[0]


def _architecture(case: Network) -> Any:
    if case.name in ("resnet50", "mobilenet_v2"):
        import torchvision

        return getattr(torchvision.models, case.name)()

    import transformers

    if case.name == "minilm":
        config = transformers.BertConfig(
            hidden_size=_WIDTH,
            num_hidden_layers=6,
            num_attention_heads=12,
            intermediate_size=4 * _WIDTH,
            initializer_range=_WEIGHT_SCALE,
            attn_implementation="eager",
        )
        return _HiddenState(transformers.BertModel(config, add_pooling_layer=False))
    config = transformers.WhisperConfig(
        d_model=_WIDTH,
        encoder_layers=4,
        encoder_attention_heads=6,
        encoder_ffn_dim=4 * _WIDTH,
        max_source_positions=case.shape[-1] // 2,
        decoder_layers=1,
        decoder_attention_heads=6,
        init_std=_WEIGHT_SCALE,
        attn_implementation="eager",
    )
    return _HiddenState(transformers.WhisperModel(config).encoder)


def _make_plausible(module: Any, case: Network) -> None:
    """Give biases and norms values that matter, and keep activations near 1 in every layer."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
    norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        # With half of all units off, a deep random network is chaotic, and magnifies rounding a thousandfold.
        norm.bias.add_(1.0)
    if norms:
        module.train()(torch.randn(4, *case.shape[1:]))


def export(case: Network, folder: Path) -> None:
    """Write the twin as ONNX, and its weights for PyTorch beside that."""
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // 6))
    torch.manual_seed(0)
    path = case.path(folder)
    partial = path.with_suffix(".part")
    with torch.no_grad():
        module = _architecture(case)
        _make_plausible(module, case)
        torch.save(module.eval().state_dict(), path.with_suffix(".pt"))
        example = (torch.from_numpy(case.input()),)
        torch.onnx.export(module, example, str(partial), input_names=["x"], opset_version=17, dynamo=False)
    partial.replace(path)


def import_libraries(case: Network) -> None:
    """They import lazily, so the one sure way is to build the model."""
    _architecture(case)


def load(case: Network, folder: Path) -> Any:
    """The module that `export` wrote."""
    module = _architecture(case)
    module.load_state_dict(torch.load(case.path(folder).with_suffix(".pt"), weights_only=True))
    if case.name == "minilm":
        # Eagerly, transformers skips the all-ones mask. In a CUDA graph it makes one from a host tensor, and fails.
        module = torch.nn.Sequential(module.transformer.embeddings, _HiddenState(module.transformer.encoder))
    return module.eval()
