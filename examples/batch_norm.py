"""The first experiment of the Batch Normalization paper (Ioffe and Szegedy, 2015).

Three hidden layers of 100 sigmoids learn to classify images by plain SGD on batches of 60, with and
without batch norm.
"""

import argparse
import gzip
import time
from pathlib import Path

import numpy as np

import fastnn

BATCH = 60


def digits() -> list[np.ndarray]:
    """Training images, test images, training labels and test labels, from scikit-learn."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    return train_test_split(np.float32(images / 16), labels, train_size=24 * BATCH, random_state=0)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of MNIST-format files")
    parser.add_argument("--steps", type=int, help="default: 50,000 with --data, or else 4,800")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    x, x_test, y, y_test = mnist(args.data) if args.data else digits()
    epoch_steps = -(-len(x) // BATCH)
    epochs = max(1, round((args.steps or (50_000 if args.data else 4_800)) / epoch_steps))
    print(f"{len(x):,} images, {epochs * epoch_steps:,} steps")

    sizes = [x.shape[1], 100, 100, 100, int(y.max()) + 1]
    training = {"loss": "cross_entropy", "optimizer": fastnn.SGD(lr=0.1), "batch_size": BATCH}
    for label, norm in [("without batch norm", None), ("with batch norm", "batch")]:
        warm_up, model = (
            fastnn.mlp(sizes, activation="sigmoid", norm=norm, seed=0, device=args.device)
            for _ in range(2)
        )
        warm_up.fit(x[:600], y[:600], epochs=1, progress=False, **training)  # compiles, once ever
        start = time.perf_counter()
        model.fit(x, y, epochs=epochs, **training)
        seconds = time.perf_counter() - start
        accuracy = np.mean(model.predict(x_test).argmax(1) == y_test)
        print(f"{label:>18}: test accuracy {accuracy:.1%} after {seconds:.2f} s")


if __name__ == "__main__":
    main()
