"""Fused arithmetic gives NumPy's results to the last bit, on every backend."""

import os

import pytest
from chains import Chains, FloatChains, IntegerChains

pytestmark = pytest.mark.slow

KINDS: dict[str, type[Chains]] = {
    "int64": IntegerChains,
    "uint64": IntegerChains,
    "float64": FloatChains,
    "float32": FloatChains,
}
SEEDS = range(int(os.environ.get("CHAIN_SEEDS", "4")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", KINDS)
def test_random_chains(backend, dtype, seed):
    chains = KINDS[dtype](seed, dtype)
    chains.check(backend(chains.model, chains.feeds))
