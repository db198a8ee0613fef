"""Makes a numbered mutant. The same seeds, format and number always give the same one."""

from random import Random

from fuzzing import language_mutations, onnx_mutations, tfjs_mutations, tflite_mutations
from fuzzing.samples import MODEL_FILES
from fuzzing.values import changed_bytes

# Each changes the files in place, and returns whether it can be applied to them again.
_MUTATE = {
    "onnx": onnx_mutations.mutate,
    "tfjs": tfjs_mutations.mutate,
    "layers": tfjs_mutations.mutate_layers,
    "tflite": tflite_mutations.mutate,
    "gguf": language_mutations.mutate_gguf,
    "safetensors": language_mutations.mutate_folder,
    "shards": language_mutations.mutate_folder,
}
_SHARE_OF_BYTES = 0.25


def mutant(seeds, format, number):
    """It always differs from its seed."""
    random = Random(f"{format} {number}")
    seed = random.choice(seeds[format])
    files, by_bytes = dict(seed.files), random.random() < _SHARE_OF_BYTES
    changes = random.choice((1, 1, 1, 2, 3))
    while changes > 0 or files == seed.files:
        changes -= 1
        if by_bytes:
            name = MODEL_FILES[format] if random.random() < 0.8 else random.choice(sorted(files))
            files[name] = changed_bytes(random, files[name])
        elif not _MUTATE[format](random, files, seed.feeds):
            changes, by_bytes = 0, True
    return seed._replace(files=files)
