"""The images that the examples classify: scikit-learn's digits, or MNIST-format files."""

import gzip
from pathlib import Path

import numpy as np


def digits() -> list[np.ndarray]:
    """Training images, test images, training labels and test labels, from scikit-learn."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    return train_test_split(np.float32(images / 16), labels, train_size=1440, random_state=0)


def read_idx(folder: Path, name: str) -> np.ndarray:
    """One MNIST-format file of bytes, gzipped or not, with a row for each item."""
    path = next(folder.glob(f"{name}*ubyte*"), None)
    if path is None:
        raise SystemExit(f"{folder} has no MNIST-format file named {name}-idx?-ubyte[.gz]")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape[0], -1)


def mnist(folder: Path) -> list[np.ndarray]:
    """The same four arrays as `digits`."""
    images = [read_idx(folder, f"{part}-images") / np.float32(255) for part in ("train", "t10k")]
    return images + [read_idx(folder, f"{part}-labels")[:, 0] for part in ("train", "t10k")]
