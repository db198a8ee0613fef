"""Writes tests/stored/open_sizes/: tiny random models, exported with open sizes by both of PyTorch's exporters.

It needs torch, transformers and onnxscript, which the tests do not. Run it with the names of the models to write.
"""

import io
import lzma
import sys
from pathlib import Path

import onnx
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).parent / "stored" / "open_sizes"
LAYER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


class Wrapped(nn.Module):
    """Gives one of a model's outputs."""

    def __init__(self, model, output, names=("pixel_values",), **options):
        super().__init__()
        self.model, self.output, self.names, self.options = model, output, names, options

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[self.output]


class UNet(nn.Module):
    """A diffusion model's: group norms, attention at the bottom, and resizing to each skip connection's size."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 1)
        self.down = nn.ModuleList(self.block(8, stride=2) for _ in range(2))
        self.up = nn.ModuleList(self.block(16, stride=1) for _ in range(2))
        self.project = nn.Linear(8, 24)

    @staticmethod
    def block(channels, stride):
        return nn.Sequential(nn.GroupNorm(2, channels), nn.SiLU(), nn.Conv2d(channels, 8, 3, stride, 1))

    def forward(self, x):
        x, skips = self.first(x), []
        for block in self.down:
            skips.append(x)
            x = block(x)
        heads = self.project(x.flatten(2).transpose(1, 2)).chunk(3, 2)
        x = x + functional.scaled_dot_product_attention(*(head[:, None] for head in heads))[:, 0].transpose(
            1, 2
        ).reshape(x.shape)
        for block, mode in zip(self.up, ("nearest", "bilinear"), strict=True):
            skip = skips.pop()
            x = block(torch.cat([functional.interpolate(x, size=skip.shape[2:], mode=mode), skip], 1))
        return self.last(x)


def picture(height, width):
    return {"image": (torch.randn(2, 3, height, width), {0: "batch", 2: "height", 3: "width"})}


def vit():
    model = hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, **LAYER), add_pooling_layer=False)
    return Wrapped(model, "last_hidden_state", interpolate_pos_encoding=True), picture(24, 28)


def dinov2():
    model = hf.Dinov2Model(hf.Dinov2Config(image_size=16, patch_size=4, mlp_ratio=1, **LAYER))
    return Wrapped(model, "last_hidden_state"), picture(24, 28)


def swin():
    config = hf.SwinConfig(
        image_size=32, patch_size=2, embed_dim=4, depths=[2, 1], num_heads=[1, 2], window_size=4, mlp_ratio=1
    )
    return Wrapped(hf.SwinModel(config, add_pooling_layer=False), "last_hidden_state"), picture(37, 45)


def segformer():
    config = hf.SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[4, 8], patch_sizes=[7, 3], strides=[4, 2],
        num_attention_heads=[1, 2], mlp_ratios=[1, 1], decoder_hidden_size=8, num_labels=3,
    )  # fmt: skip
    return Wrapped(hf.SegformerForSemanticSegmentation(config), "logits"), picture(40, 56)


def depth_anything():
    backbone = hf.Dinov2Config(
        image_size=16, patch_size=4, mlp_ratio=1, out_indices=[1, 2, 3], reshape_hidden_states=False,
        **{**LAYER, "num_hidden_layers": 3},
    )  # fmt: skip
    config = hf.DepthAnythingConfig(
        backbone_config=backbone, patch_size=4, reassemble_hidden_size=8, reassemble_factors=[2, 1, 0.5],
        neck_hidden_sizes=[4, 4, 4], fusion_hidden_size=4, head_hidden_size=4,
    )  # fmt: skip
    return Wrapped(hf.DepthAnythingForDepthEstimation(config), "predicted_depth"), picture(24, 36)


def detr():
    backbone = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", out_features=["stage2"]
    )
    config = hf.DetrConfig(
        backbone_config=backbone, d_model=8, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=8, decoder_ffn_dim=8, num_queries=3, num_labels=2,
    )  # fmt: skip
    return Wrapped(hf.DetrForObjectDetection(config), "logits"), picture(40, 56)


def wav2vec2():
    config = hf.Wav2Vec2Config(
        vocab_size=8, conv_dim=[4, 4], conv_stride=[5, 2], conv_kernel=[10, 3], num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, **LAYER,
    )  # fmt: skip
    inputs = {"sound": (torch.randn(2, 200), {0: "batch", 1: "samples"})}
    return Wrapped(hf.Wav2Vec2ForCTC(config), "logits", ["input_values"]), inputs


def t5():
    config = hf.T5Config(
        vocab_size=16,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
        attn_implementation="eager",
    )
    inputs = {
        "input_ids": (torch.randint(16, (2, 7)), {0: "batch", 1: "source"}),
        "attention_mask": (torch.ones(2, 7, dtype=torch.int64), {0: "batch", 1: "source"}),
        "decoder_input_ids": (torch.randint(16, (2, 5)), {0: "batch", 1: "target"}),
    }
    return Wrapped(hf.T5ForConditionalGeneration(config), "logits", list(inputs), use_cache=False), inputs


def unet():
    return UNet(), picture(20, 28)


def traced(model, inputs):
    file = io.BytesIO()
    torch.onnx.export(
        model, tuple(value for value, _ in inputs.values()), file, input_names=list(inputs), dynamo=False,
        dynamic_axes={name: axes for name, (_, axes) in inputs.items()}, opset_version=17,
    )  # fmt: skip
    return onnx.load_from_string(file.getvalue())


def dynamo(model, inputs):
    shapes = tuple(axes for _, axes in inputs.values())
    return torch.onnx.export(
        model, tuple(value for value, _ in inputs.values()), input_names=list(inputs), dynamo=True, verbose=False,
        dynamic_shapes=(shapes,) if isinstance(model, Wrapped) else shapes,
    ).model_proto  # fmt: skip


def write(build, export):
    torch.manual_seed(0)
    model, inputs = build()
    if build is swin and export is dynamo:
        # With the default attention, the exporter fails on a view.
        model.model.set_attn_implementation("eager")
    for weight in model.parameters():
        # Some start as zeros, which would hide mistakes. Few values compress well.
        weight.data = torch.randint(-4, 5, weight.shape) / 10 + (weight.data == 1)
    proto = export(model.eval(), inputs)
    for part in (*proto.graph.node, *proto.graph.value_info, *proto.graph.input, *proto.graph.output, proto.graph):
        del part.metadata_props[:]  # stack traces
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{build.__name__}-{export.__name__}.onnx.xz").write_bytes(lzma.compress(proto.SerializeToString()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        for exporter in (traced, dynamo):
            write(globals()[name], exporter)
