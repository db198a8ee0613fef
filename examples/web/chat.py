"""Export a language model, beside a page that chats with it in a worker."""

import argparse

from writing import main

import anygpu


def export(options: argparse.Namespace) -> None:
    # An export is the same from every device, so this needs no GPU.
    with anygpu.LanguageModel(options.model, "numpy") as model:
        if not model.has_chat_template:
            raise anygpu.UnsupportedError("the model has no chat template.")
        model.export(options.output / "model")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("model", nargs="?", default=default, help="a .gguf file or a folder (default: %(default)s)")
    main(parser, "chat", export)
