"""anygpu computes no gradients. Results that need them are tied to PyTorch, which computes them if it is asked to."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygpu.errors import AnygpuWarning, UnsupportedError

# From the leaves of the arguments to those of the result, in PyTorch. None where a second run would differ.
Rerun = Callable[[list[Any]], Sequence[Any]] | None


def attached(results: list[Any], arguments: Sequence[Any], weights: Sequence[Any], rerun: Rerun) -> list[Any]:
    """The results, which require gradients if an argument or a weight does."""
    if not torch.is_grad_enabled():
        return results
    places = [place for place, x in enumerate(arguments) if isinstance(x, torch.Tensor)]
    tensors = [*(arguments[place] for place in places), *{id(x): x for x in weights}.values()]
    chosen = [
        at for at, x in enumerate(results) if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
    ]
    if not chosen or not any(x.requires_grad for x in tensors):
        return results
    others = [None if isinstance(x, torch.Tensor) else x for x in arguments]

    def gradients(saved: Sequence[Any], seeds: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
        if rerun is None:
            raise UnsupportedError(
                "anygpu computes no gradients, and PyTorch cannot repeat this call to do so: it draws random numbers, "
                "or changes tensors in place. Train the module itself."
            )
        message = "anygpu computes no gradients, so PyTorch runs the module again for them. Train the module itself."
        warnings.warn(message, AnygpuWarning, stacklevel=2)
        # Detached, so that no path from one argument to another is counted twice.
        own = [
            x.detach().requires_grad_(need) if at < len(places) else x for at, (x, need) in enumerate(zip(saved, needs))
        ]
        given = dict(zip(places, own))
        with torch.enable_grad():
            again = rerun([given.get(place, x) for place, x in enumerate(others)])
        pairs = [(again[at], seed) for at, seed in zip(chosen, seeds) if seed is not None and again[at].requires_grad]
        if not pairs:
            return [None] * len(own)
        outputs, seeds = zip(*pairs)
        found = iter(torch.autograd.grad(outputs, [x for x, need in zip(own, needs) if need], seeds, allow_unused=True))
        return [next(found) if need else None for need in needs]

    tied = dict(zip(chosen, _Tie.apply([results[at] for at in chosen], gradients, rerun is not None, *tensors)))
    return [tied.get(at, x) for at, x in enumerate(results)]


class _Tie(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, results: list[Any], gradients: Any, saves: bool, *tensors: Any) -> tuple[Any, ...]:
        context.gradients = gradients
        context.set_materialize_grads(False)
        # PyTorch then refuses the backward pass if one of them has changed.
        context.save_for_backward(*(x.clone() if x.is_inference() else x for x in tensors if saves))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *seeds: Any) -> tuple[Any, ...]:
        return None, None, None, *context.gradients(context.saved_tensors, seeds, context.needs_input_grad[3:])
