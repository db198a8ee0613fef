"""Export NanoDet with its decoding and suppression, beside a page that runs it on a picture or the camera."""

import argparse
import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np

import anygpu

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import pretrained  # noqa: E402
from detect_objects import COCO_CLASSES, OUTPUTS, SIDE, detector  # noqa: E402


def export(folder: Path, models: Path) -> None:
    # An export is the same from every device, so this needs no GPU.
    nanodet = anygpu.load(pretrained.model_path("nanodet", models), device="numpy", outputs=OUTPUTS)
    # The example fixes the input's size, to which the page's runtime resizes any picture.
    detector(nanodet).export(folder / "model", {"pixels": np.zeros((SIDE, SIDE, 3), np.uint8)})
    (folder / "classes.json").write_text(json.dumps(COCO_CLASSES.split()), encoding="utf-8")
    shutil.copytree(HERE / "page", folder, dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=pretrained.BUILD / "web-detector", help="default: %(default)s")
    pretrained.add_models_option(parser)
    options = parser.parse_args()
    try:
        export(options.output, options.models)
    except (anygpu.Error, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote the page. Serve it with:\n  anygpu serve {shlex.quote(str(options.output))}")


if __name__ == "__main__":
    main()
