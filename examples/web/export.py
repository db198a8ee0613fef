"""Export NanoDet with its decoding and suppression, beside a page that runs it on a picture or the camera."""

import argparse
import json

import numpy as np
from writing import main, pretrained

import anygpu


def export(options: argparse.Namespace) -> None:
    from detect_objects import COCO_CLASSES, OUTPUTS, SIDE, detector

    # An export is the same from every device, so this needs no GPU.
    nanodet = anygpu.load(pretrained.model_path("nanodet", options.models), device="numpy", outputs=OUTPUTS)
    # The example fixes the input's size, to which the page's runtime resizes any picture.
    detector(nanodet).export(options.output / "model", {"pixels": np.zeros((SIDE, SIDE, 3), np.uint8)})
    (options.output / "classes.json").write_text(json.dumps(COCO_CLASSES.split()), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    pretrained.add_models_option(parser)
    main(parser, "detector", export)
