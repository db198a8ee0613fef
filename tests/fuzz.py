"""Load and run mutated model files. Each must end in a result or an anygpu.Error, within 10 s and 2 GB.

The first use builds the seeds, which takes the tests' packages, and keeps them in build/fuzz-seeds.pickle.gz.
With that file, anygpu is all that it needs.
"""

import argparse
import os
import sys
import time
from collections import Counter
from pathlib import Path

from fuzzing import seeds
from fuzzing.samples import FAILURES, MODEL_FILES, NET, TOO_SLOW
from fuzzing.workers import SECONDS, trials


def fuzz(all_seeds, format, numbers, options):
    """Returns whether every file passed."""
    from fuzzing.mutants import mutant

    kinds, nets, slowest, peak, start = Counter(), {}, None, 0, time.monotonic()
    samples = ((number, mutant(all_seeds, format, number)) for number in numbers)
    for trial in _fair_trials(samples, options):
        kinds[trial.kind] += 1
        slowest, peak = max(slowest or trial, trial, key=lambda t: t.seconds), max(peak, trial.peak)
        if trial.kind == NET:
            nets.setdefault(trial.detail.partition(": ")[0], []).append(trial)
        # On a busy machine, `--seconds` is raised, and processor time shows what would be slow on any.
        if trial.kind in FAILURES or len(numbers) == 1 or trial.processor_seconds > SECONDS / 2:
            print(f"{trial.kind}: {_described(trial)}", flush=True)
            print(f"  python tests/fuzz.py {format} --first {trial.key} --count 1 --device {options.device}")
            if options.save:
                (folder := options.save / f"{format}-{trial.key}").mkdir(parents=True, exist_ok=True)
                trial.sample.save(folder)
    for alike in sorted(nets.values(), key=len, reverse=True) if options.nets else ():
        print(f"{len(alike)} like {_described(alike[0])}")
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())
    print(f"{format}: {len(numbers)} files in {time.monotonic() - start:.0f} s: {counts}")
    print(f"  slowest {slowest.seconds:.2f} s (number {slowest.key}), peak memory {peak / 1e6:.0f} MB", flush=True)
    return kinds.keys().isdisjoint(FAILURES)


def _fair_trials(samples, options):
    """Workers that share a GPU slow each other down, so a slow file is tried again alone."""
    slow = []
    for trial in trials(samples, options.device, options.jobs, options.seconds):
        if trial.kind == TOO_SLOW and options.jobs > 1:
            slow.append((trial.key, trial.sample))
        else:
            yield trial
    if slow:
        print(f"Trying {len(slow)} slow file(s) again, one at a time.", flush=True)
        yield from trials(slow, options.device, 1, options.seconds)


def _described(trial):
    text = f"{trial.sample.format} {trial.key} ({trial.sample.name}), {trial.seconds:.1f} s, {trial.peak / 1e6:.0f} MB"
    return ascii(f"{text}, {trial.processor_seconds:.1f} s of processor. {trial.detail}")[1:-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"among {', '.join(MODEL_FILES)} (default: all)")
    parser.add_argument("--count", type=int, default=1000, help="files of each format")
    parser.add_argument("--first", type=int, default=0, help="the first file's number, which seeds its mutations")
    parser.add_argument("--device", default="numpy", help="as in anygpu.load (default: numpy)")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time that a file may take")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the files that fail here")
    parser.add_argument("--nets", action="store_true", help="list the errors that no check foresaw, by origin")
    parser.add_argument("--rebuild", action="store_true", help="build the seeds again")
    options = parser.parse_args()
    if min(options.count, options.jobs) < 1 or not MODEL_FILES.keys() >= set(options.formats):
        parser.error(f"--count and --jobs must be at least 1, and a format one of {', '.join(MODEL_FILES)}")
    # Workers inherit this, and would otherwise each start a thread for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    all_seeds, numbers = seeds.cached(options.rebuild), range(options.first, options.first + options.count)
    passed = [fuzz(all_seeds, format, numbers, options) for format in options.formats or MODEL_FILES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
