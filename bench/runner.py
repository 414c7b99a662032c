"""Times each contender in its own process, since one library's idle threads slow another's."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from bench import cases

FOLDER = Path(__file__).parent
Times = dict[str, dict[str, float]]  # microseconds, by "group/case" and contender


class Contender(NamedTuple):
    title: str
    module: str  # NAME of bench/with_NAME.py
    peer: bool = False
    only: tuple[str, ...] = ("",)  # what the keys of its cases start with
    environment: tuple[tuple[str, str], ...] = ()


_AVX2 = (
    ("NUMBA_CPU_NAME", "haswell"),
    ("NUMBA_CPU_FEATURES", "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2"),
    ("OPENBLAS_CORETYPE", "Haswell"),
)
_MATMULS = "kernels/matmul", "products/matmul"
CONTENDERS = {
    "fastnn": Contender("fastnn", "fastnn"),
    "one_thread": Contender("on one thread", "fastnn"),
    "jax": Contender("JAX", "jax", peer=True),
    "torch": Contender("PyTorch", "torch", peer=True),
    # It takes seconds to compile each network, so it has only the headline cases.
    "torch_compiled": Contender("torch.compile", "torch_compiled", True, ("training/",)),
    "numpy": Contender("NumPy", "numpy", peer=True),
    "onnxruntime": Contender("ONNX Runtime", "onnxruntime", peer=True),
    "openvino": Contender("OpenVINO", "openvino", peer=True),
    "sklearn": Contender("scikit-learn", "sklearn", peer=True),
    "fastnn_avx2": Contender("fastnn", "fastnn", False, _MATMULS, _AVX2),
    "numpy_avx2": Contender("OpenBLAS", "numpy", False, _MATMULS, _AVX2),
}
ON_A_GPU = "fastnn", "jax", "torch", "torch_compiled"


def keys_of(groups: Collection[str], pattern: str = "", device: str = "cpu") -> list[str]:
    """The key, "group/case", of each case in these groups whose name matches `pattern`."""
    table = {title: group for title, group in cases.groups_on(device).items() if title in groups}
    return [f"{t}/{name}" for t in table for name in table[t].cases if re.search(pattern, name)]


def run_pytest(*arguments: str, device: str, precision: str, **environment: str) -> int:
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"--device={device}",
        f"--precision={precision}",
    ]
    environment = os.environ | {"JAX_PLATFORMS": device} | environment
    return subprocess.run([*command, *arguments], env=environment, stdout=2).returncode


def measure(
    keys: list[str],
    names: list[str],
    rounds: int = 1,
    seconds: float = 0.15,
    device: str = "cpu",
    precision: str = "float32",
) -> Times:
    """The least of the rounds' medians, of about `seconds` of calls each."""
    # Thread counts share a process and take turns, since the machine's speed drifts.
    threads = {0: "fastnn", 1: "one_thread"}
    shared = {count: name for count, name in threads.items() if name in names}
    processes = [shared] * bool(shared) + [{0: n} for n in names if n not in threads.values()]
    times: Times = {key: {} for key in keys}
    for process in processes * rounds:
        contender = CONTENDERS[next(iter(process.values()))]
        options = [f"--threads={count}" for count in process] + [f"--benchmark-max-time={seconds}"]
        for result in _results(contender, keys, options, device, precision):
            row, name = times[result["params"]["key"]], process[result["params"]["threads"]]
            took = 1e6 * result["stats"]["median"] / result["extra_info"].get("count", 1)
            row[name] = min(took, row.get(name, math.inf))
    return times


def _results(
    contender: Contender, keys: list[str], options: list[str], device: str, precision: str
) -> list[dict]:
    chosen = [f"--case={key}" for key in keys if key.startswith(contender.only)]
    if not chosen:
        return []
    # OpenBLAS's threads spin for a while after a product, such as those that check a result.
    quiet = {} if contender.module in ("numpy", "sklearn") else {"OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.json"
        failed = run_pytest(
            str(FOLDER / "test_peers.py"),
            f"--contender={contender.module}",
            *chosen,
            *options,
            "--benchmark-quiet",
            "--benchmark-min-time=0.002",
            "--benchmark-min-rounds=3",
            f"--benchmark-json={path}",
            device=device,
            precision=precision,
            **dict(contender.environment),
            **quiet,
        )
        if failed:
            raise RuntimeError(f"{contender.title} failed")
        # There is no file if the contender takes no part in any of the cases.
        return json.loads(path.read_text())["benchmarks"] if path.exists() else []


def speedup(row: dict[str, float]) -> float:
    """The fastest peer's time over fastnn's, or NaN without both."""
    peers = [took for name, took in row.items() if CONTENDERS[name].peer]
    return min(peers, default=math.nan) / row.get("fastnn", math.nan)
