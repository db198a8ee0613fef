"""The rates at which rotary position embedding turns each pair of features, under each way of scaling them."""

import math
from dataclasses import dataclass

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends.language.settings import Settings
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, Array
from anygpu.graph.expr import Dim

ORIGINAL_CONTEXT = "original_max_position_embeddings"

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
# Past this, float32 could not hold an angle.
_FASTEST = 1e20


@dataclass(frozen=True, eq=False)
class Rope:
    """`gain` scales the cosines and sines. A sequence of more than `short_context` tokens turns at `long_rates`."""

    rates: Array
    gain: float = 1.0
    long_rates: Array | None = None
    short_context: int | None = None
    most_keys: int | None = None
    # How far the scaling reaches, where the model's own context may not say.
    context: int = 0

    @property
    def width(self) -> int:
        return 2 * len(self.rates)

    def angles(self, positions: Node, keys: Dim, known_long: Node | None) -> tuple[Node, Node]:
        """The cosines and sines, at positions of shape (batch, length)."""
        if self.most_keys is not None and keys > self.most_keys:
            raise InputError(f"dynamic rope scaling is supported only up to {self.most_keys:,} positions.")
        rates = ir.constant(self.rates, FLOAT32)
        if self.short_context is not None:
            is_long = ir.reduce("max", positions, (0, 1)) >= self.short_context
            is_long = is_long if known_long is None else is_long | (known_long > 0)
            rates = ir.where(is_long, ir.constant(self.long_rates, FLOAT32), rates)
        angles = ir.cast(positions, FLOAT32)[..., None] * rates
        cos, sin = ir.elementwise("cos", angles), ir.elementwise("sin", angles)
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)


def rope_parameters(config: Settings) -> Settings:
    """transformers 5 writes one object. Version 4 has only the scaling there, under another name."""
    own = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    return own.over({key: config.values[key] for key in ("rope_theta", "partial_rotary_factor") if config.has(key)})


def read_rope(parameters: Settings, config: Settings, features: int, aliases: tuple[str, ...] = ()) -> Rope:
    """`aliases` are older names of LongRoPE."""
    named_by = "rope_type" if parameters.has("rope_type") else "type"
    kind = parameters.choice(named_by, (*_KINDS, *aliases), "default")
    base, width = parameters.number("rope_theta", 10_000), int(features * parameters.number("partial_rotary_factor", 1))
    if base <= 1:
        raise parameters.invalid("rope_theta", "more than 1")
    if not 0 < width <= features or width % 2:
        raise config.invalid("head_dim", f"such that an even number of its features is turned, and not {width}")
    context = config.count("max_position_embeddings")
    original = config.count(ORIGINAL_CONTEXT, parameters.count(ORIGINAL_CONTEXT, context))
    rates = base ** (-np.arange(0, width, 2) / width)
    match "longrope" if kind in aliases else kind:
        case "default":
            rope = Rope(rates)
        case "linear":
            rope = Rope(rates / parameters.number("factor"))
        case "dynamic":
            # It changes nothing within the context. Past that, cached keys would be turned at other rates.
            rope = Rope(rates, most_keys=context)
        case "llama3":
            rope = _llama3(parameters, rates, original)
        case "yarn":
            rope = _yarn(parameters, rates, base, original, context)
        case _:
            rope = _longrope(parameters, rates, original, context)
    if max(rope.rates.max(), 0 if rope.long_rates is None else rope.long_rates.max(), rope.gain) > _FASTEST:
        raise parameters.invalid(named_by, "given factors of a usual size")
    parameters.refuse_unread(("type", "factor", "finetuned"))
    return rope


def _llama3(parameters: Settings, rates: Array, original: int) -> Rope:
    """Slow pairs are slowed by the factor, fast ones are left, and those between are blended."""
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    if high < low:
        raise parameters.invalid("high_freq_factor", "at least low_freq_factor")
    turns = original * rates / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
    return Rope(rates * (kept + (1 - kept) / parameters.number("factor")))


def _yarn(parameters: Settings, rates: Array, base: float, original: int, context: int) -> Rope:
    factor, width = parameters.number("factor", context / original), 2 * len(rates)

    def optional(key: str, default: float) -> float:
        return parameters.number(key) if parameters.values.get(key) else default

    def pair_with(turns: float) -> float:
        return width * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(base))

    def gain_at(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(factor, 1))

    low, high = pair_with(optional("beta_fast", 32)), pair_with(optional("beta_slow", 1))
    if parameters.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    slowed = np.clip((np.arange(len(rates)) - float(low)) / (float(high - low) or 0.001), 0, 1)
    above, below = optional("mscale", 0), optional("mscale_all_dim", 0)
    gain = parameters.number("attention_factor", gain_at(above) / gain_at(below) if above and below else gain_at(1))
    return Rope(rates * (1 - slowed + slowed / factor), gain, context=int(original * factor))


def _longrope(parameters: Settings, rates: Array, original: int, context: int) -> Rope:
    short, long = (parameters.numbers(key, len(rates)) for key in ("short_factor", "long_factor"))
    factor = parameters.number("factor", context / original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    gain = parameters.number("attention_factor", usual)
    return Rope(rates / short, gain) if short == long else Rope(rates / short, gain, rates / long, original)
