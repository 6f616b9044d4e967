"""Writes scikit-learn's digits as IDX files, for the C++ trainer.

The images are from "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI
Machine Learning Repository). Every fifth goes to the test set.
"""

import struct
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits


def export(folder: Path) -> None:
    digits = load_digits()
    images, labels = np.round(digits.images * 255 / 16), digits.target
    test = np.arange(len(labels)) % 5 == 0
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", ~test), ("t10k", test)):
        for kind, array in (("images", images[rows]), ("labels", labels[rows])):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte"
            path.write_bytes(header + array.astype(np.uint8).tobytes())


if __name__ == "__main__":
    export(Path(sys.argv[1]))
