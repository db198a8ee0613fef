"""Draw 468 landmarks on the clearest face in a photo.

One model finds the face, which is then turned upright and cut out for a second. All of it compiles to one plan.
"""

import sys

import numpy as np
import pretrained
from PIL import Image, ImageDraw

import anygpu
from anygpu import Tensor, ops

DETECTOR_SIDE, MESH_SIDE = 128, 192
# The centre (x, y) of each of the detector's anchors, from 0 to 1.
ANCHORS = np.array(
    [
        ((column + 0.5) / cells, (row + 0.5) / cells)
        for cells, anchors_in_a_cell in ((16, 2), (8, 6))
        for row, column, _ in np.ndindex(cells, cells, anchors_in_a_cell)
    ],
    np.float32,
)


def find_face(detector: anygpu.Model, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The best face's score, its centre and size as fractions of the square image, and the slope of its eyes."""
    # A row has a score, a centre, a size, and six points that start with the eyes.
    rows = detector(ops.resize(image, DETECTOR_SIDE, half_pixel_centers=True) * 2 - 1)[0]
    best = rows[:, 0].argmax()
    face = ops.gather(rows, best)
    centre = ops.gather(ANCHORS, best) + face[1:3] / DETECTOR_SIDE
    across, down = face[7:9] - face[5:7]
    return ops.sigmoid(face[0]), centre, face[3:5].max() / DETECTOR_SIDE, ops.arctan2(down, across)


def annotate(photo: Image.Image, load: pretrained.Load) -> None:
    detector, mesh = load("facemesh-detection-short", ["Identity"]), load("facemesh", ["Identity_2"])
    side = max(photo.size)

    @anygpu.jit
    def find_landmarks(pixels: Tensor) -> tuple[Tensor, Tensor]:
        image = ops.pad(pixels, [(0, side - photo.height), (0, side - photo.width), (0, 0)])[None] / 255
        score, centre, size, angle = find_face(detector, image)

        # The second model wants a margin around the face.
        size = size * 1.5
        box = ops.concat([centre[::-1] - size / 2, centre[::-1] + size / 2], axis=0)
        upright = ops.rotate_with_offset(image, angle, center=centre)
        points = mesh(ops.crop_and_resize(upright, box[None], [0], MESH_SIDE)).reshape(-1, 3)

        x, y = ((points[:, :2] / MESH_SIDE - 0.5) * size).T
        cos, sin = ops.cos(angle), ops.sin(angle)
        return score, (centre + ops.stack([x * cos - y * sin, x * sin + y * cos], axis=1)) * side

    score, points = map(np.asarray, find_landmarks(np.asarray(photo)))
    if score < 0.5:
        sys.exit("Found no face. The detector is made for faces within about two metres of the camera.")

    print(f"Found a face with a score of {score:.2f} on {mesh.device}")
    draw, radius = ImageDraw.Draw(photo), np.ptp(points, axis=0).max() / 250
    for x, y in points:
        draw.rectangle((x - radius, y - radius, x + radius, y + radius), fill="lime")


if __name__ == "__main__":
    pretrained.run(annotate, __doc__, "landmarks.png")
