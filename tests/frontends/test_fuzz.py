"""A short run of tests/fuzz.py, and proof that its workers notice what they watch for."""

import multiprocessing
import os
from collections import Counter

import pytest
from fuzzing import seeds
from fuzzing.mutants import mutant
from fuzzing.samples import CRASH, EXCEPTION, FAILURES, MODEL_FILES, REFUSED, RESULT, TOO_LARGE, TOO_SLOW, outcome_of
from fuzzing.workers import trials

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def all_seeds():
    return seeds.quick()


def test_mutated_files_end_in_a_result_or_an_error(all_seeds, device, tmp_path):
    for format in MODEL_FILES:
        numbers = range(200) if device == "numpy" else range(200, 225)
        outcomes = {number: outcome_of(mutant(all_seeds, format, number), tmp_path, device) for number in numbers}
        assert not {number: outcome for number, outcome in outcomes.items() if outcome[0] in FAILURES}, format
        kinds = Counter(kind for kind, _ in outcomes.values())
        assert min(kinds[RESULT], kinds[REFUSED]) > len(numbers) // 10, kinds


def test_workers_notice_exceptions_crashes_time_and_memory(all_seeds):
    sound = all_seeds["onnx"][0]
    earlier = set(multiprocessing.active_children())

    class Fatal:
        """Ends the worker that unpickles it."""

        def __reduce__(self):
            return os._exit, (3,)

    samples = [sound, sound._replace(files={"model.onnx": None}), sound._replace(name=Fatal())]
    assert [trial.kind for trial in trials(enumerate(samples), "numpy", 1)] == [RESULT, EXCEPTION, CRASH]
    assert [trial.kind for trial in trials([(0, sound)], "numpy", 1, seconds=0)] == [TOO_SLOW]
    assert [trial.kind for trial in trials([(0, sound)], "numpy", 1, most_bytes=1)] == [TOO_LARGE]
    assert set(multiprocessing.active_children()) <= earlier
