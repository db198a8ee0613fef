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

# `copied` grows by the bytes of each copy and upload.
COUNT_BYTES = """let copied = 0;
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
