"""Uses Ray as a user's script would, and saves what it saw. test_ray.py runs it, in a folder with affine.onnx."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import anygpu
from anygpu.tools.batching.connection import connected
from anygpu.tools.workers.cards import assigned_ids


class Telling(anygpu.Predictor):
    def __call__(self, batch):
        facts = json.dumps([os.getpid(), id(self.model), assigned_ids()])
        return super().__call__(batch) | {"worker": [facts] * len(batch["x"])}


def rows(dataset):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in dataset.take_all()]


def main():
    import ray

    items = [{"x": np.array([number, 0, -number], np.float32), "name": f"row {number}"} for number in range(24)]
    table = ray.data.from_items(items, override_num_blocks=8)
    pool = ray.data.ActorPoolStrategy(size=2)
    arguments = {"fn_constructor_args": ("affine.onnx",), "fn_constructor_kwargs": {"device": "numpy"}}
    arguments |= {"num_gpus": 1, "batch_size": 3}
    seen = {"driver": assigned_ids(), "class": rows(table.map_batches(Telling, compute=pool, **arguments))}
    used = Telling("affine.onnx", "webgpu")
    used({"x": np.zeros((1, 3), np.float32)})
    seen["instance"] = rows(table.map_batches(used, batch_size=2, num_cpus=2))
    line = f"batch affine.onnx in -o out -d webgpu --workers 1 --ray {ray.get_runtime_context().gcs_address}".split()
    done = subprocess.run([sys.executable, "-m", "anygpu", *line], capture_output=True, text=True)
    seen["command"] = [done.returncode, done.stdout, done.stderr]
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    with connected("local", num_cpus=2, num_gpus=2, object_store_memory=100 << 20):
        main()
