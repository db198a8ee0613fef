"""Export a filter that blurs all but the people in a picture, beside a page that runs it on the camera."""

import argparse

import numpy as np
from writing import main, pretrained

import anygpu
from anygpu import Tensor, ops

HEIGHT, WIDTH = 360, 640
# The side of the segmenter's input, and by how much the background is shrunk before it is blurred.
SIDE, SHRINKING = 256, 4


def blurring(segmenter: anygpu.Model) -> anygpu.Function:
    """From a frame with values between 0 and 1 to the picture to show. All of it compiles to one plan."""

    def enlarged(x: Tensor) -> Tensor:
        return ops.resize(x, (HEIGHT, WIDTH), half_pixel_centers=True)

    @anygpu.jit
    def blur(frame: Tensor, strength: float) -> dict[str, Tensor]:
        person = enlarged(segmenter(ops.resize(frame, SIDE, half_pixel_centers=True)))
        person = ops.clip(2.5 * person - 0.75, 0, 1)
        # Each pixel counts as far as it is background, or the person's colours would make a halo.
        weight = 1.001 - person
        soft = ops.avg_pool(ops.concat([frame * weight, weight], axis=3), SHRINKING)
        for _ in range(2):
            soft = ops.avg_pool(soft, 7, stride=1, padding="same")
        background = enlarged(soft[..., :3] / soft[..., 3:])
        return {"picture": frame + (background - frame) * (1 - person) * strength}

    return blur


def export(options: argparse.Namespace) -> None:
    # An export is the same from every device, so this needs no GPU.
    segmenter = anygpu.load(pretrained.model_path("selfie", options.models), device="numpy")
    example = {"frame": np.zeros((1, HEIGHT, WIDTH, 3), np.float32), "strength": 1.0}
    blurring(segmenter).export(options.output / "model", example)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained.add_models_option(parser)
    main(parser, "blur", export)
