"""model.js, and the files that it lists: each variant's plans and weights, and the runtime."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

from anygpu.export.assets import asset
from anygpu.export.tiers import Tier
from anygpu.export.weights import SharedWeights
from anygpu.plan.encoding import Json, Weights, compact
from anygpu.version import __version__

File = tuple[str, bytes]

_HEAD = "// Made by anygpu {version}.\nconst exported = {backends};\nconst listed = [\n{files}];\n"
# Bundlers need literal addresses. Some leave no `import.meta.url`, so these are not worked out until they are needed.
_ENTRY = '  ["{name}", {size}, () => new URL("./{name}", import.meta.url)],\n'


class Variant(NamedTuple):
    """`documents` encodes its plans. A page fetches the others only when it needs them, unless it `is_eager`."""

    backend: str
    tier: Tier
    documents: Callable[[Weights], list[Json]]
    is_eager: bool


def module_files(
    variants: Sequence[Variant], runtimes: Mapping[str, str], text: Json | None = None
) -> Generator[File, None, Json]:
    """Each file comes before those that refer to it. Returns the first backend's description of the model."""
    sizes: dict[str, int] = {}

    def listed(name: str, content: bytes, places: list[int]) -> Iterator[File]:
        name = name.format(hashlib.sha256(content).hexdigest()[:16])
        if name not in sizes:
            sizes[name] = len(content)
            yield name, content
        places.append(list(sizes).index(name))

    weights, documents = SharedWeights(), []
    for weights.user, variant in enumerate(variants):
        documents.append(variant.documents(weights))
    entries: list[Json] = [{**variant.tier.needs(), "plans": [], "shards": []} for variant in variants]
    numbers: list[list[int]] = [[] for _ in variants]
    for users, own, shards in weights.groups():
        places: list[int] = []
        for shard in shards:
            yield from listed("weights-{}.bin", shard, places)
        for user in users:
            numbers[user] += own
            entries[user]["shards"] += places

    backends: Json = {name: {"code": [], "variants": []} for name in runtimes}
    for variant, plans, entry, own in zip(variants, documents, entries, numbers):
        facts = {"features": entry["features"], "shards": len(entry["shards"])}
        plans[0]["model"] |= {**facts, "numbers": own, "weights": [weights.sizes[number] for number in own]}
        for plan in plans:
            yield from listed("plan-{}.json", compact(plan), entry["plans"])
        entry["eager"] = len(plans) if variant.is_eager else 1
        backends[variant.backend]["variants"].append(entry)
    for name, runtime in runtimes.items():
        yield from listed(f"{runtime}.js", asset(f"{runtime}.min.js"), backends[name]["code"])
        if "decoding" not in documents[0][0]["model"]:
            yield from listed("profiler.js", asset("profiler.min.js"), backends[name]["code"])
        if text is not None:
            yield from listed("runtime-text.js", asset("runtime-text.min.js"), backends[name]["code"])
            yield from listed("text-{}.json", compact(text), backends[name].setdefault("data", []))
            yield "runtime-text.LICENSE.txt", asset("runtime-text.LICENSE.txt")
    files = "".join(_ENTRY.format(name=name, size=size) for name, size in sizes.items())
    head = _HEAD.format(version=__version__, backends=json.dumps(backends, separators=(",", ":")), files=files)
    yield "model.js", head.encode() + asset("model.min.js")
    description: Json = documents[0][0]["model"]
    return description
