"""Reaches under the public interface, to see a model's plan or to choose its kernels."""

import dataclasses

from anygpu import frontends
from anygpu.codegen.target import Target
from anygpu.compiler import compile_graph, first_candidate
from anygpu.graph.precision import FULL
from anygpu.runtime import select
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.engine.tracing import examples_of, trace


def plan_of(model, feeds, target=None, choose=first_candidate, earlier=(), outputs=None):
    """Compile with no device, by default for a GPU at browser limits. Sizes that differ in `earlier` are symbolic."""
    source = frontends.read(model, outputs)
    traced = trace(source, examples_of(feeds), [info.name for info in source.outputs], earlier)
    return compile_graph(traced.graph, traced.signature, target or Target(), choose).plan


def kernels_of(model, feeds, **options):
    """The family of each dispatch."""
    return [step.kernel.split(":")[0] for step in plan_of(model, feeds, **options).steps]


class Runner:
    """A model on an adapter, with its kernels picked by `choose` from those that a real GPU would be offered."""

    def __init__(self, model, device="webgpu", choose=first_candidate, precision=FULL):
        source = frontends.read(model)
        self.engine = GpuEngine(source, select(device), precision, choose)
        self.engine.target = dataclasses.replace(self.engine.target, is_software=False)
        self.outputs = tuple(info.name for info in source.outputs)

    def run(self, feeds):
        return list(self.engine.run(feeds, self.outputs).values())

    def plan(self, feeds):
        return self.engine.variant_for(feeds, self.outputs)[0].plan

    def compiled(self, feeds):
        """A plan that is not handed to the device."""
        engine = self.engine
        traced = engine.trace(examples_of(feeds), self.outputs)
        return compile_graph(traced.graph, traced.signature, engine.target, engine.choose, engine.precision).plan


def plans_for(model, all_feeds):
    """The plans that these runs need for their guards' sake, compiled with no device."""
    plans, earlier = [], []
    for feeds in all_feeds:
        shapes = {name: value.shape for name, value in feeds.items()}
        if all(plan.bind(shapes) is None for plan in plans):
            plans.append(plan_of(model, feeds, earlier=earlier))
            earlier.append(shapes)
    return plans
