"""How a model's own files say that it should generate."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygpu.api.decoding.continuation import Sampling
from anygpu.api.language.files import read_settings
from anygpu.api.language.gguf_tokenizer import end_tokens
from anygpu.errors import AnygpuWarning, InputError, ModelError
from anygpu.frontends.language.settings import Settings

# Ways of picking tokens that anygpu lacks, each with the value that turns it off.
_OTHER_METHODS: Mapping[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "presence_penalty", "frequency_penalty"), 0),
    **{key: [] for key in ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **{f"general.sampling.{key}": 0 for key in ("min_p", "xtc_probability", "mirostat")},
    "general.sampling.penalty_last_n": -1,
}


@dataclass(frozen=True)
class Defaults:
    sampling: Sampling
    end_tokens: frozenset[int]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


def gguf_defaults(metadata: Settings) -> Defaults:
    keys = {"temp": 0, "top_k": 0, "top_p": 1, "penalty_repeat": 1}
    values = (_number(metadata, f"general.sampling.{key}", default) for key, default in keys.items())
    return Defaults(_sampling(metadata, *values), end_tokens(metadata))


def folder_defaults(folder: Path) -> Defaults:
    generation, genai = (read_settings(folder / f"{name}_config.json") for name in ("generation", "genai"))
    config = read_settings(folder / "config.json")
    places = genai.section("model"), generation, config, config.section("text_config")
    ends = next((found for place in places if (found := _one_or_more(place, "eos_token_id", int))), [])

    search = genai.section("search") if genai.values else generation
    samples = search.flag("do_sample")
    temperature, top_k = _number(search, "temperature", 1), _number(search, "top_k", 50 if samples else 0)
    if not samples:
        # A top_k of 1 only says "greedy" again, and would undo a caller's temperature.
        temperature, top_k = 0, 0 if top_k == 1 else top_k
    sampling = _sampling(
        search, temperature, top_k, _number(search, "top_p", 1), _number(search, "repetition_penalty", 1)
    )
    max_tokens = search.count("max_new_tokens") if search.has("max_new_tokens") else None
    stop = tuple(filter(None, _one_or_more(search, "stop_strings", str)))
    return Defaults(sampling, frozenset(ends), max_tokens, stop)


def _number(settings: Settings, key: str, default: int) -> Any:
    if settings.has(key) and type(settings.values[key]) not in (int, float):
        raise settings.invalid(key, "a number")
    return settings.values[key] if settings.has(key) else default


def _one_or_more(settings: Settings, key: str, kind: type) -> list[Any]:
    return [settings.values[key]] if type(settings.values.get(key)) is kind else settings.items(key, kind)


def _sampling(settings: Settings, temperature: float, top_k: int, top_p: float, penalty: float) -> Sampling:
    if others := [key for key, off in _OTHER_METHODS.items() if settings.values.get(key) not in (None, off)]:
        message = f"{settings.subject} asks for {', '.join(others)}, which anygpu does not apply."
        warnings.warn(message, AnygpuWarning, stacklevel=4)
    try:
        # Files also say "off" with a negative number.
        return Sampling(max(temperature, 0), max(top_k, 0), top_p, penalty)
    except InputError as error:
        raise ModelError(f"in {settings.subject}, {error}") from error
