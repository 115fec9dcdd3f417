"""Build the benchmark models, save example inputs beside them, and print the paths."""

import argparse

import numpy as np

from benchmarks.models import Unavailable
from benchmarks.models.catalogue import add_selection, select
from benchmarks.models.storage import cache_folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add_selection(parser, default="all")
    for model in select(parser.parse_args().models):
        try:
            path = model.path()
            inputs = cache_folder() / f"{model.name}.npz"
            np.savez(inputs, **model.inputs())
            print(f"{model.name}: {model.description}\n  {path}\n  {inputs}")
        except Unavailable as reason:
            print(f"{model.name}: {reason}")


if __name__ == "__main__":
    main()
