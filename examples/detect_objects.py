"""Draw NanoDet's boxes on a photo. Resizing, the model, decoding and suppression compile to one plan."""

import numpy as np
import pretrained
from PIL import Image, ImageDraw, ImageFont

import anygpu
from anygpu import Tensor, ops

SIDE = 416
STRIDES = (8, 16, 32)
LEAST_SCORE = 0.4
# The model takes blue first, standardised by ImageNet's statistics.
MEAN = np.array([103.53, 116.28, 123.675], np.float32)
DEVIATION = np.array([57.375, 57.12, 58.395], np.float32)
# The class scores at each stride, and then the distances.
OUTPUTS = ["Identity", *(f"Identity_{index}" for index in range(1, 6))]
COCO_CLASSES = """
    person bicycle car motorcycle airplane bus train truck boat traffic-light fire-hydrant stop-sign parking-meter bench
    bird cat dog horse sheep cow elephant bear zebra giraffe backpack umbrella handbag tie suitcase frisbee skis
    snowboard sports-ball kite baseball-bat baseball-glove skateboard surfboard tennis-racket bottle wine-glass cup fork
    knife spoon bowl banana apple sandwich orange broccoli carrot hot-dog pizza donut cake chair couch potted-plant bed
    dining-table toilet tv laptop mouse remote keyboard cell-phone microwave oven toaster sink refrigerator book clock
    vase scissors teddy-bear hair-drier toothbrush
"""


def decode(bins: Tensor, stride: int) -> Tensor:
    """Boxes (left, top, right, bottom) from 0 to 1. Each cell has a distribution over its distance to each edge."""
    cells = SIDE // stride
    rows, columns = np.divmod(np.arange(cells * cells, dtype=np.float32), cells)
    centres = np.stack([columns, rows], axis=1) + 0.5
    weights = ops.softmax(bins.reshape(cells * cells, 4, -1))
    distances = (weights * np.arange(weights.shape[2], dtype=np.float32)).sum(axis=2)
    return ops.clip(ops.concat([centres - distances[:, :2], centres + distances[:, 2:]], axis=1) / cells, 0, 1)


def detector(nanodet: anygpu.Model) -> anygpu.Function:
    """From uint8 pixels of shape (height, width, 3) to 50 rows of results, of which the first `count` hold objects."""

    @anygpu.jit
    def detect(pixels: Tensor) -> dict[str, Tensor]:
        image = (ops.resize(pixels[None, ..., ::-1], SIDE, half_pixel_centers=True) - MEAN) / DEVIATION
        outputs = nanodet(image.transpose(0, 3, 1, 2))
        scores = ops.concat(outputs[:3], axis=1)[0]
        boxes = ops.concat([decode(bins, stride) for bins, stride in zip(outputs[3:], STRIDES)], axis=0)
        chosen, best, count = ops.non_max_suppression(boxes, scores.max(axis=1), 50, 0.5, LEAST_SCORE)
        classes = ops.gather(scores, chosen).argmax(axis=1)
        return {"boxes": ops.gather(boxes, chosen), "classes": classes, "scores": best, "count": count}

    return detect


def annotate(photo: Image.Image, load: pretrained.Load) -> None:
    nanodet = load("nanodet", OUTPUTS)
    found = detector(nanodet)(np.asarray(photo))
    boxes, classes, scores, count = (np.asarray(found[name]) for name in ("boxes", "classes", "scores", "count"))

    names, unit = COCO_CLASSES.split(), max(1, max(photo.size) // 256)
    draw, font = ImageDraw.Draw(photo), ImageFont.load_default(9 * unit)
    print(f"Found {count} object(s) on {nanodet.device}")
    for box, index, score in zip(boxes[:count] * (photo.size * 2), classes, scores):
        label = f"{names[index]} {score:.2f}"
        print(f"  {label} at {box.round().astype(int).tolist()}")
        draw.rectangle(box.tolist(), outline="lime", width=unit)
        draw.text((box[0] + 2 * unit, box[1] + unit), label, "lime", font, stroke_width=unit, stroke_fill="black")


if __name__ == "__main__":
    pretrained.run(annotate, __doc__, "objects.png")
