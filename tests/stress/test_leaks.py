"""Models that are made and dropped leave neither memory nor threads behind."""

import json
import sys

import numpy as np
import pytest

from tests.helpers import run_python

CHURN = """
import copy, gc, json, os, pathlib, sys, threading
import numpy as np, fastnn
from fastnn.cpu.runtime import sharing

sharing._MEETING_WORK, sharing._BARRIER = 1, 0  # so that small models use the helpers
rng = np.random.default_rng(0)
data = rng.standard_normal((40, 100), np.float32)

def live(i):
    '''Widths, rates and options are new each time, so that no cache may keep them.'''
    fastnn.set_num_threads(1 if i % 10 else 3)
    inputs, width = rng.integers(8, 100, 2)
    x, norm = data[:, :inputs], [None, "batch", "layer", "weight"][i % 4]
    model = fastnn.mlp([inputs, width, 2], norm=norm, dropout=rng.uniform(0, 0.5))
    optimizer = fastnn.Adam(fastnn.schedules.Exponential(rng.uniform(1e-4, 1e-3), 0.9))
    model.fit(x, x[:, :2], loss=fastnn.Huber(rng.uniform(1, 2)), optimizer=optimizer, epochs=1)
    fastnn.ops.relu(model.predict(x[: 1 + i % 40]))
    if i % 25 == 0:
        model.save({path!r})
        thread = threading.Thread(target=copy.deepcopy(fastnn.load({path!r})).predict, args=[x])
        thread.start()
        thread.join()

def held():
    status = pathlib.Path("/proc/self/status").read_text()
    kilobytes = int(status.split("RssAnon:")[1].split()[0])
    cycles = gc.collect()  # the collector sees no arrays' sizes, so nothing may wait for it
    helpers, files = threading.active_count(), len(os.listdir("/proc/self/fd"))
    blocks = sys.getallocatedblocks()
    return dict(kilobytes=kilobytes, blocks=blocks, cycles=cycles, threads=helpers, files=files)

gc.disable()
rounds = []
for _ in range(5):
    for i in range({count} // 5):
        live(i)
    rounds.append(held())
print(json.dumps(rounds))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_thousands_of_models(tmp_path, request):
    """A leak shows in every round. A kernel that is first needed late shows in one."""
    count = 2000 * request.config.getoption("--stress")
    rounds = json.loads(run_python(CHURN.format(count=count, path=str(tmp_path / "model"))))
    growth = {key: np.diff([each[key] for each in rounds]) for key in rounds[0]}
    print(growth)
    assert not growth["threads"].any() and not growth["files"].any()
    assert min(each["cycles"] for each in rounds) == 0
    assert growth["blocks"].min() < 400
    assert growth["kilobytes"].min() < 1000
