"""The GPU's time for the draw calls of a WebGL export, through EGL."""

from anygpu.api.opening import read_model
from benchmarks import egl, gles
from benchmarks.results import Cell
from benchmarks.webgl.subjects import Subject, fault

_SECONDS, _MOST_REPLAYS = 0.3, 2000


def facts() -> dict[str, str]:
    with gles.current():
        renderer, version = gles.renderer()
        return {
            "renderer": renderer,
            "driver": version,
            "timed by": "timer queries" if gles.has_timers() else "glFinish",
        }


def measure(subject: Subject, quick: bool) -> dict[str, Cell]:
    source = read_model(subject.model, subject.outputs)
    feeds = {source.inputs[0].name: subject.case.input()}
    with egl.exported(source, feeds) as executor:
        results = executor.run(feeds)
        if failure := fault(subject, [results[output.name] for output in source.outputs]):
            return {"anygpu-egl": Cell(failure=failure)}
        seconds = executor.seconds(1)
        # The first round lets the GPU raise its clock.
        for _ in range(0 if quick else 2):
            seconds = executor.seconds(min(int(_SECONDS / seconds) + 1, _MOST_REPLAYS))
        return {"anygpu-egl": Cell({"seconds": seconds, "draws": len(executor.draws)})}
