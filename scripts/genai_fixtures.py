"""Write tests/stored/genai/ with onnxruntime-genai's model builder. It needs that package, torch and transformers."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime_genai
import tokenizers
import torch
import transformers

# The builder imports its parts as top-level modules.
sys.path.insert(0, str(Path(onnxruntime_genai.__file__).parent / "models"))

import builder
from quantization.cuda_quantizer import CudaQuantizer

FOLDER = Path(__file__).resolve().parent.parent / "tests/stored/genai"
_SHAPE = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
_SHAPE |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False}


def _hybrid() -> Any:
    """Qwen3.5 with experts: convolution and recurrent states, and three positions a token."""
    text = _SHAPE | {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    return transformers.Qwen3_5MoeForConditionalGeneration(config)


def _sliding() -> Any:
    """Gemma 3, whose first layer has a sliding cache."""
    layers = ["sliding_attention", "full_attention"]
    return transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**_SHAPE, sliding_window=4, layer_types=layers))


def _build(name: str, model: Any) -> None:
    for weights in model.parameters():
        weights.data += 0.2 * torch.randn_like(weights)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(scratch)
        arguments = None, scratch, f"{scratch}/out", "int4", "cpu", f"{scratch}/cache"
        options = builder.parse_extra_options(
            *arguments, ["hf_token=false", "exclude_embeds=false", "accuracy_level=0"]
        )
        if name == "sliding":
            # The builder reads Gemma's two rotary bases from where transformers 4 kept them.
            config = options["hf_details"]["hf_config"]
            config.rope_parameters |= {"rope_type": "default", "rope_theta": 1e6}
            config.rope_local_base_freq = 1e4
        builder.create_model(*arguments, **options)
        onnx.save(onnx.load(f"{scratch}/out/model.onnx"), FOLDER / f"{name}.onnx")


def _prepacked() -> dict[str, Any]:
    """A matrix of 64 by 128 codes in each order. "turned" has the same bytes as 128 by 64."""
    arrays = {}
    for bits in (2, 4, 8):
        arrays[f"plain{bits}"] = plain = np.random.default_rng(bits).integers(0, 256, (64, 16 * bits), np.uint8)
        arrays[f"turned{bits}"] = CudaQuantizer.prepack_matmulnbits_weight(plain, 128, 64, bits, 80)
        for version in (80,) if bits == 2 else (80, 90):
            arrays[f"sm{version}_{bits}"] = CudaQuantizer.prepack_matmulnbits_weight(plain, 64, 128, bits, version)
    return arrays


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    _build("hybrid", _hybrid())
    _build("sliding", _sliding())
    np.savez(FOLDER / "prepacked.npz", **_prepacked())
