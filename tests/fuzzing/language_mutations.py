"""Changes to a language model's settings and to its list of tensors. Weights are nearly all of a file's bytes."""

import json
import re
import struct

from fuzzing.values import change_list, changed_bytes, integer, number

_NAME = re.compile(rb"[a-z][a-z0-9_]{2,}(?:\.[a-z0-9_]+)+")
_FLOAT32 = 6
_ODD = (None, True, False, "", "x", [], [1], [[]], {}, {"a": 1}, 0, 1.5, 10**9, 10**400, "sliding_attention")
_WORDS = "llama mistral qwen2 qwen3 qwen3_moe gemma3 gemma3_text phi3 default linear dynamic yarn longrope llama3 su "
_WORDS += "gelu F32 F16 BF16 I64 BOOL config.json model.safetensors ../model.safetensors full_attention"
_KEYS = "head_dim sliding_window layer_types rope_theta rope_scaling rope_parameters partial_rotary_factor factor "
_KEYS += "attention_factor beta_fast mscale num_local_experts decoder_sparse_step sliding_window_pattern hidden_act "
_KEYS += "text_config quantization_config tie_word_embeddings rms_norm_eps original_max_position_embeddings"


def mutate_gguf(random, files, feeds):
    data = bytearray(files["model.gguf"])
    # In the seeds, the header ends within this.
    names = list(_NAME.finditer(bytes(data[:8192])))
    keys = [name for name in names if not name[0].endswith((b".weight", b".bias"))]
    name = random.choice(keys if keys and random.random() < 0.6 else names)
    match random.randrange(8):
        case 0:
            files["model.gguf"] = changed_bytes(random, data[: name.end()]) + data[name.end() :]
            return False
        case 1:
            alike = [other[0] for other in names if len(other[0]) == len(name[0])]
            data[name.start() : name.end()] = random.choice(alike)
        case 2:
            # The version, the counts, or the length of a name.
            _change_word(random, data, random.choice((4, 8, 12, 16, 20, name.start() - 8, name.start() - 4)))
        case 3:
            _change_word(random, data, name.end() + 4 * random.randrange(8))
        case _ if data[name.end()] == _FLOAT32:
            struct.pack_into("<f", data, name.end() + 4, number(random, 0.0))
        case _:
            _change_word(random, data, name.end() + 4)
    files["model.gguf"] = bytes(data)
    return True


def mutate_folder(random, files, feeds):
    name = "config.json" if random.random() < 0.7 else random.choice(sorted(files))
    data = files[name]
    if name.endswith(".json"):
        files[name] = _changed_json(random, data)
        return True
    end = 8 + int.from_bytes(data[:8], "little")
    if random.random() < 0.3:
        files[name] = changed_bytes(random, data[:end]) + data[end:]
        return False
    header = _changed_json(random, data[8:end])
    files[name] = len(header).to_bytes(8, "little") + header + data[end:]
    return True


def _change_word(random, data, at):
    struct.pack_into("<i", data, at, integer(random, struct.unpack_from("<i", data, at)[0], 32))


def _changed_json(random, text):
    owner = document = json.loads(text)
    while owner:
        key = random.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
        value, kind = owner[key], random.randrange(10)
        if kind == 0:
            del owner[key]
        elif kind == 1:
            owner[key] = random.choice(_ODD)
        elif kind == 2 and isinstance(owner, dict):
            owner[random.choice(_KEYS.split())] = random.choice((number(random, 0.0), integer(random, 4), *_ODD[:8]))
        elif isinstance(value, list) and kind < 6:
            change_list(random, value)
        elif isinstance(value, dict | list):
            owner = value
            continue
        else:
            owner[key] = random.choice(_WORDS.split()) if isinstance(value, str) else number(random, value or 0)
        break
    return json.dumps(document).encode()
