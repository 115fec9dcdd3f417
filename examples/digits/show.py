"""Draw the first few held-out digits above what the model read, and score them all."""

import argparse
from pathlib import Path

import numpy as np

SHADES = " .+#"
SHOWN = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what `tilewright run` wrote for samples.npz")
    folder = Path(__file__).parent
    guesses = np.load(parser.parse_args().results)["probabilities"].reshape(-1, 10).argmax(axis=1)
    images, labels = np.load(folder / "samples.npz")["image"], np.load(folder / "labels.npy")
    for row in np.rint(images[:SHOWN, 0] * (len(SHADES) - 1)).astype(int).swapaxes(0, 1):
        print(" ".join("".join(SHADES[shade] for shade in pixels) for pixels in row))
    print(" ".join(f"{guess:^8}" for guess in guesses[:SHOWN]))
    print(f"{(guesses == labels).sum()} of {len(labels)} held-out digits are right")


if __name__ == "__main__":
    main()
