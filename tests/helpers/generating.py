"""What the tests of exported language models share."""

import anygpu

# `all` gives a generator's pieces, and `whole` what it returns too.
COLLECT = """const whole = async (pieces) => {
        for (const seen = []; ; ) {
            const { done, value } = await pieces.next();
            if (done) return [seen, value];
            seen.push(value);
        }
    };
    const all = async (pieces) => (await whole(pieces))[0];"""

# `costs` gets the bytes that each step copies and uploads. A step ends by mapping its token.
COUNT_BYTES = """let copied = 0;
    const costs = [], { mapAsync } = GPUBuffer.prototype;
    GPUBuffer.prototype.mapAsync = function (...rest) {
        return costs.push(copied), (copied = 0), mapAsync.apply(this, rest);
    };
    for (const [owner, name] of [[GPUCommandEncoder, "copyBufferToBuffer"], [GPUQueue, "writeBuffer"]]) {
        const original = owner.prototype[name];
        owner.prototype[name] = function (...rest) {
            copied += rest[4] ?? rest[2].byteLength;
            return original.apply(this, rest);
        };
    }"""


def exported(source, folder, **options):
    """The model on NumPy, which is also the reference."""
    model = anygpu.LanguageModel(source, "numpy", **options)
    model.export(folder)
    return model


def greedy(model, prompt, count, **options):
    return list(model.generate(prompt, count, temperature=0, ignore_end=True, **options))
