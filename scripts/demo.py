"""Install anygpu into .venv, and rank sentences by meaning with a pretrained model.

Arguments go to examples/sentence_similarity.py: a question, and then the sentences to rank.
"""

import subprocess
import sys

from environment import PYTHON, ROOT, announce, install


def main() -> int:
    install("demo", "--editable", ".[examples]")
    announce("Running examples/sentence_similarity.py. The first run downloads a 90 MB model from Hugging Face")
    return subprocess.call([str(PYTHON), str(ROOT / "examples" / "sentence_similarity.py"), *sys.argv[1:]])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
