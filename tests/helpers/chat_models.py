"""Tiny language models with a tokenizer and a chat template: one with random weights, and ones that say set words."""

import json

import language_files
import numpy as np
import tokenizers
from text_cases import CHATML
from tokenizers import decoders, models, pre_tokenizers

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
START, END, BOS = 1, 2, 3
_WORDS = 320
# How a byte-level vocabulary spells each byte.
_SHIFTED = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_LETTERS = [chr(0x100 + _SHIFTED.index(byte) if byte in _SHIFTED else byte) for byte in range(256)]


def ids_of(text):
    return [len(CONTROLS) + byte for byte in text.encode()]


def write_folder(folder, answer=None, template=CHATML, **generation):
    """`answer` has the bytes of each token that the model says after a line feed, or a control token's id.

    Its layers then add nothing, so each token follows from the one before alone.
    """
    config = language_files.CONFIGS["llama"] | {"vocab_size": _WORDS, "tie_word_embeddings": False}
    weights, spellings = language_files.random_weights(config), [*CONTROLS, *_LETTERS]
    if answer is not None:
        said = [x if isinstance(x, int) else "".join(_LETTERS[byte] for byte in x) for x in answer]
        spellings += [x for x in dict.fromkeys(said) if isinstance(x, str) and x not in spellings]
        chain = [*ids_of("\n"), *(x if isinstance(x, int) else spellings.index(x) for x in said), END]
        weights = {name: x * ("o_proj" not in name and "down_proj" not in name) for name, x in weights.items()}
        weights["model.norm.weight"][:], weights["lm_head.weight"][:] = 1, 0
        table = weights["model.embed_tokens.weight"]
        np.add.at(weights["lm_head.weight"], chain[1:], np.sign(table[chain[:-1]]))
    language_files.write_folder(folder, config, weights=weights)

    # GGUF needs a merge. This one never applies, so a text's tokens are its bytes.
    tokenizer = tokenizers.Tokenizer(models.BPE({x: id for id, x in enumerate([*spellings, "ÿÿ"])}, [("ÿ", "ÿ")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": CONTROLS[BOS], "eos_token": CONTROLS[END]}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | ({"chat_template": template} if template else {})))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def write_gguf(folder, keys=None):
    return language_files.write_gguf(folder, folder.with_suffix(".gguf"), keys=keys)
