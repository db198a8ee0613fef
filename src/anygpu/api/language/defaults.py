"""How a model's own files say that it should generate."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from anygpu.api.decoding.continuation import Sampling
from anygpu.api.language.settings import Settings, end_tokens, read_settings
from anygpu.errors import AnygpuWarning, InputError, ModelError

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
    temperature = metadata.get("general.sampling.temp", float, 0.0)
    top_k, top_p = metadata.get("general.sampling.top_k", int, 0), metadata.get("general.sampling.top_p", float, 1.0)
    penalty = metadata.get("general.sampling.penalty_repeat", float, 1.0)
    return Defaults(_sampling(metadata, max(temperature, 0.0), top_k, top_p, penalty), end_tokens(metadata))


def folder_defaults(folder: Path) -> Defaults:
    generation, genai = (read_settings(folder / f"{name}_config.json") for name in ("generation", "genai"))
    config = read_settings(folder / "config.json")
    places = genai.section("model"), generation, config, config.section("text_config")
    ends = next((found for place in places if (found := place.items("eos_token_id", int))), [])

    search = genai.section("search") if genai.values else generation
    samples = search.get("do_sample", bool, False)
    temperature, top_k = search.get("temperature", float, 1.0), search.get("top_k", int, 50 if samples else 0)
    if not samples:
        # A top_k of 1 only says "greedy" again, and would undo a caller's temperature.
        temperature, top_k = 0.0, 0 if top_k == 1 else top_k
    top_p, penalty = search.get("top_p", float, 1.0), search.get("repetition_penalty", float, 1.0)
    if (max_tokens := search.get("max_new_tokens", int, None)) is not None and max_tokens < 1:
        search.refuse("max_new_tokens", "at least 1")
    stop = tuple(filter(None, search.items("stop_strings", str)))
    return Defaults(_sampling(search, temperature, top_k, top_p, penalty), frozenset(ends), max_tokens, stop)


def _sampling(settings: Settings, temperature: float, top_k: int, top_p: float, penalty: float) -> Sampling:
    if others := [key for key, off in _OTHER_METHODS.items() if settings.values.get(key) not in (None, off)]:
        message = f"{settings.origin} asks for {', '.join(others)}. anygpu generates without."
        warnings.warn(message, AnygpuWarning, stacklevel=4)
    try:
        return Sampling(temperature, max(top_k, 0), top_p, penalty)
    except InputError as error:
        raise ModelError(f"in {settings.origin}, {error}") from error
