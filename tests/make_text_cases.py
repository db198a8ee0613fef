"""Writes helpers/text_cases.json. It needs transformers and gguf, and llama.cpp's llama-tokenize on the PATH."""

import json
import subprocess
import tempfile
from pathlib import Path

import tokenizers
import transformers
from helpers import text_cases as cases


def trained(kind):
    """With no splitting, merges cross every boundary. So a wrong pre-tokenizer gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    corpus = cases.texts(3000, 1, [bit for bit in cases.BITS + cases.MARKS_AND_SPACES if bit not in cases.ADDED])
    if kind == "gpt2":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    else:
        corpus, alphabet = [text.replace(" ", "▁") for text in corpus], {"limit_alphabet": 90}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, max_token_length=10, show_progress=False, **alphabet)
    tokenizer.train_from_iterator(corpus, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    pieces, types = sorted(model["vocab"], key=model["vocab"].get), list(cases.ADDED.values())
    if kind == "gpt2":
        # No merge makes the last one, so only a tokenizer that looks up whole words finds it.
        pieces.append("camelCaseHTTP")
        merges = list(map(" ".join, model["merges"]))
        return {"tokens": [*cases.ADDED, *pieces], "token_type": types + [1] * len(pieces), "merges": merges}
    # As in Llama 2, the runs of spaces share the lowest score.
    pieces = [piece for piece in pieces if "▁▁" not in piece] + ["▁" * count for count in (2, 4, 8, 3, 5, 6, 7)]
    scores = [-1e9 if "▁▁" in piece else -float(index) for index, piece in enumerate(pieces)]
    return {
        "tokens": [*cases.ADDED, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces],
        "token_type": types + [6] * 256 + [1] * len(pieces),
        "scores": [0.0] * (len(types) + 256) + scores,
    }


def tokenized(vocabularies, name):
    """All texts in one call, with <|endoftext|> between them."""
    with tempfile.TemporaryDirectory() as folder:
        model = cases.write_gguf(Path(folder, "model.gguf"), cases.metadata(vocabularies, name))
        (text := Path(folder, "text")).write_bytes("<|endoftext|>".join(cases.texts_for(name)).encode())
        command = ["llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape", "--log-disable"]
        return " ".join(map(str, json.loads(subprocess.run(command, capture_output=True, check=True).stdout)))


def rendered(template):
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=empty, bos_token="<s>", eos_token="</s>")
    return tokenizer.apply_chat_template(
        cases.MESSAGES, cases.TOOLS, chat_template=template, add_generation_prompt=True, tokenize=False
    )


if __name__ == "__main__":
    vocabularies = {kind: trained(kind) for kind in ("gpt2", "llama")}
    tokens = {name: tokenized(vocabularies, name) for name in cases.TOKENIZERS}
    chats = {name: rendered(template) for name, template in cases.TEMPLATES.items()}
    stored = {"vocabularies": vocabularies, "tokens": tokens, "chats": chats}
    cases.STORED.write_text(json.dumps(stored, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")
