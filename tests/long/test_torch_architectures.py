"""Architectures from transformers, timm, torchvision and diffusers against PyTorch."""

import io

import diffusers
import pytest
import timm
import torch
import torchvision
import transformers
from torch.utils import _pytree as pytree
from torch_cases import CASES, Lambda, assert_same, compiled, i, r

import anygpu

Dim = torch.export.Dim
BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**BERT, "vocab_size": 99, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
SIDES |= {"d_model": 32, "vocab_size": 99, "use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def text(batch, n):
    mask = torch.ones(batch, 4 * n + 1, dtype=torch.long)
    mask[-1, -3:] = 0
    return {"input_ids": i(99, *mask.shape, low=3), "attention_mask": mask}


def both_sides(batch, n):
    return text(batch, n) | {"decoder_input_ids": i(99, batch, 2 * n, low=3)}


def pictures(name, side=None):
    return lambda batch, n: {name: r(batch, 3, *[side or 32 * n] * 2)}


def hf(kind, model_type, **config):
    return lambda: getattr(transformers, f"AutoModel{kind}").from_config(
        transformers.AutoConfig.for_model(model_type, **config)
    )


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=10, **options)


BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
# Each with a function from the batch and another size to its keyword arguments.
ARCHITECTURES = {
    "bert": (hf("", "bert", **TEXT), text),
    "roberta": (hf("ForSequenceClassification", "roberta", **TEXT), text),
    "distilbert": (hf("ForMaskedLM", "distilbert", dim=32, n_layers=2, n_heads=4, hidden_dim=48, vocab_size=99), text),
    "albert": (hf("", "albert", **TEXT, embedding_size=16), text),
    "deberta": (
        hf("", "deberta-v2", **TEXT, relative_attention=True, position_buckets=8, pos_att_type=["c2p", "p2c"]),
        text,
    ),
    "mpnet": (hf("", "mpnet", **TEXT), text),
    "modernbert": (hf("", "modernbert", **TEXT, local_attention=4), text),
    "gpt2": (hf("ForCausalLM", "gpt2", n_embd=32, n_layer=2, n_head=4, vocab_size=99, use_cache=False), text),
    "llama": (hf("ForCausalLM", "llama", **DECODER), text),
    "gemma2": (hf("ForCausalLM", "gemma2", **DECODER, head_dim=8, sliding_window=4), text),
    "qwen3": (hf("ForCausalLM", "qwen3", **DECODER, head_dim=8), text),
    "mixtral": (
        hf("ForCausalLM", "mixtral", **DECODER, num_local_experts=4, experts_implementation="batched_mm"),
        text,
    ),
    "bloom": (hf("", "bloom", hidden_size=32, n_layer=2, n_head=4, vocab_size=99, use_cache=False), text),
    "t5": (
        hf(
            "ForSeq2SeqLM", "t5", d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, vocab_size=99, use_cache=False
        ),
        both_sides,
    ),
    "bart": (hf("ForSeq2SeqLM", "bart", **SIDES), both_sides),
    "whisper": (
        hf("", "whisper", **SIDES, num_mel_bins=8, max_source_positions=16, decoder_start_token_id=1),
        lambda batch, n: {"input_features": r(batch, 8, 32), "decoder_input_ids": i(99, batch, 2 * n)},
    ),
    "wav2vec2": (
        hf(
            "",
            "wav2vec2",
            **BERT,
            conv_dim=(8, 8),
            conv_stride=(5, 2),
            conv_kernel=(10, 3),
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=2,
        ),
        lambda batch, n: {"input_values": r(batch, 100 * n)},
    ),
    "vit": (hf("ForImageClassification", "vit", **BERT, image_size=32, patch_size=8), pictures("pixel_values", 32)),
    "dinov2": (hf("", "dinov2", **BERT, image_size=32, patch_size=16), pictures("pixel_values")),
    "swin": (
        hf("", "swin", embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4, image_size=32),
        pictures("pixel_values", 32),
    ),
    "segformer": (
        hf(
            "ForSemanticSegmentation",
            "segformer",
            hidden_sizes=[8, 8, 16, 16],
            depths=[1] * 4,
            num_attention_heads=[1, 1, 2, 2],
            decoder_hidden_size=8,
        ),
        pictures("pixel_values"),
    ),
    "clip": (
        hf(
            "",
            "clip",
            text_config=TEXT | {"eos_token_id": 2},
            vision_config={**BERT, "image_size": 32, "patch_size": 16},
            projection_dim=8,
        ),
        lambda batch, n: text(batch, n) | {"pixel_values": r(batch, 3, 32, 32)},
    ),
    "resnet": (from_timm("test_resnet"), pictures("x")),
    "efficientnet": (from_timm("test_efficientnet"), pictures("x")),
    "mobilenet": (from_timm("mobilenetv3_small_050"), pictures("x")),
    "convnext": (from_timm("test_convnext"), pictures("x")),
    "nfnet": (from_timm("test_nfnet"), pictures("x")),
    "mixer": (from_timm("mixer_s32_224", img_size=64), pictures("x", 64)),
    "eva": (from_timm("eva02_tiny_patch14_224", img_size=28, depth=2), pictures("x", 28)),
    "shufflenet": (lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=10), pictures("x")),
    "conditional unet": (
        lambda: diffusers.UNet2DConditionModel(
            **BLOCKS,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=8,
            attention_head_dim=2,
        ),
        lambda batch, n: {
            "sample": r(batch, 4, 4 * n, 4 * n),
            "timestep": i(99, batch),
            "encoder_hidden_states": r(batch, n + 3, 8),
        },
    ),
    "autoencoder": (
        lambda: diffusers.AutoencoderKL(
            **BLOCKS, down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2
        ),
        lambda batch, n: {"sample": r(batch, 3, 4 * n, 4 * n)},
    ),
    "dit": (
        lambda: diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=8, num_embeds_ada_norm=10),
        lambda batch, n: {"hidden_states": r(batch, 4, 8, 8), "timestep": i(99, batch), "class_labels": i(10, batch)},
    ),
}


def assert_close_by_norm(found, expected, tolerance=1e-4):
    """A random network's results may be tiny."""
    (found, found_tree), (expected, expected_tree) = pytree.tree_flatten(found), pytree.tree_flatten(expected)
    assert found_tree == expected_tree
    for a, b in zip(found, expected):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert (a - b).norm() < tolerance * b.norm()


def opened(small, large):
    return {
        name: {axis: Dim.AUTO for axis in range(x.ndim) if x.shape[axis] != large[name].shape[axis]}
        for name, x in small.items()
    }


def random_module(name):
    """Zeros and ones would hide faults, so the parameters that start as those get noise."""
    module = ARCHITECTURES[name][0]().eval()
    for x in module.parameters():
        x += 0.1 * torch.randn_like(x) * (x.min() == x.max())
    return module


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_pytorch_at_two_sizes(name):
    module, inputs = random_module(name), ARCHITECTURES[name][1]
    small, large = inputs(2, 2), inputs(3, 3)
    fast = anygpu.from_torch(module, (), small, opened(small, large), "webgpu")
    for kwargs in (small, large):
        assert_close_by_norm(fast(**kwargs), module(**kwargs))


@pytest.mark.parametrize("name", ["bert", "llama", "t5", "swin", "resnet", "conditional unet"])
def test_an_architecture_matches_pytorch_from_a_file_and_through_torch_compile(name):
    module, inputs = random_module(name), ARCHITECTURES[name][1]
    small, large, single = inputs(2, 2), inputs(3, 3), inputs(1, 2)
    torch.export.save(torch.export.export(module, (), small, dynamic_shapes=opened(small, large)), file := io.BytesIO())
    model, fast = (
        anygpu.load(file.getvalue(), "numpy"),
        torch.compile(module, backend="anygpu", options={"device": "numpy"}),
    )
    for kwargs in (large, single):
        wanted = module(**kwargs)
        assert_close_by_norm(list(map(torch.from_numpy, model.run(kwargs).values())), pytree.tree_leaves(wanted))
        assert_close_by_norm(fast(**kwargs), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_half_precision_is_as_close_to_float32_as_pytorchs(name, dtype):
    module, kwargs = random_module(name).to(dtype), ARCHITECTURES[name][1](2, 2)
    kwargs = pytree.tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, kwargs)
    found, own = anygpu.from_torch(module, (), kwargs, device="webgpu")(**kwargs), module(**kwargs)
    exact = module.float()(**pytree.tree_map(lambda x: x.float() if x.is_floating_point() else x, kwargs))
    for ours, theirs, wanted in zip(*map(pytree.tree_leaves, (found, own, exact)), strict=True):
        assert ours.dtype == dtype
        assert (ours - wanted).norm() < 2 * (theirs - wanted).norm()


def pretrained_resnet():
    return timm.create_model("resnet18.a1_in1k", pretrained=True), {"x": r(2, 3, 96, 96)}, {"x": r(3, 3, 128, 64)}


def pretrained_minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["A cat sat on the mat.", "Hello"], ["One", "Two birds flew over the wide river at dawn.", "Three dogs"]
    return transformers.AutoModel.from_pretrained(name), *(
        dict(tokenizer(x, padding=True, return_tensors="pt")) for x in texts
    )


@pytest.mark.network
@pytest.mark.parametrize("load", [pretrained_resnet, pretrained_minilm])
def test_a_pretrained_model_matches_pytorch(load):
    module, small, large = load()
    exported = anygpu.from_torch(module.eval(), (), small, opened(small, large), "webgpu")
    for fast in (exported, torch.compile(module, backend="anygpu", options={"device": "webgpu"})):
        for kwargs in (small, large):
            assert_close_by_norm(fast(**kwargs), module(**kwargs))


@pytest.mark.parametrize("name", CASES)
def test_operators_match_pytorch_at_open_sizes_and_from_a_file(name):
    function, inputs = CASES[name]
    module, fast = compiled(function, inputs(6), "webgpu", is_open=True)
    for x in (inputs(6), inputs(9)):
        assert_same(fast(*x), module(*x))
    torch.export.save(torch.export.export(Lambda(function), x), file := io.BytesIO())
    wanted = [torch.view_as_real(y) if y.is_complex() else y for y in function(*x) if isinstance(y, torch.Tensor)]
    assert_same(list(map(torch.from_numpy, anygpu.load(file.getvalue(), "numpy")(*x))), wanted)
