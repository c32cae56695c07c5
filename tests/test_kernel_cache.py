"""A cached kernel is recompiled when anything that it is compiled from changes, and only then."""

import json
import os
import subprocess
import sys

HEADER = "import numpy as np\nfrom numba import njit\n"
SOURCES = {
    "toy_constants": "SCALE = 2\nTABLE = np.zeros(2000)\nUNRELATED = 0\n",
    "toy_inner": "@njit\ndef get_offset():\n    return 10\n",
    "toy_outer": "from beamzero import toy_inner\n@njit\ndef add_offset(x):\n    return x + toy_inner.get_offset()\n",
    "toy_options": "kernel = njit(cache=True, error_model='python')\n",
    "toy_records": "import collections\nPair = collections.namedtuple('Pair', 'first second')\n",
    "toy_unrelated": "@njit\ndef get_one():\n    return 1\n",
    "toy_kernels": """
from beamzero import toy_constants, toy_unrelated
from beamzero.toy_constants import SCALE
from beamzero.toy_options import kernel
from beamzero.toy_outer import add_offset
@njit(cache=True)
def constant(pair):
    return SCALE
@njit(cache=True)
def array(pair):
    return toy_constants.TABLE[1000]
@njit(cache=True)
def callee(pair):
    return add_offset(1)
@kernel
def options(pair):
    return 1.0 / pair[0]
@njit(cache=True)
def fields(pair):
    return pair.first
""",
}
UPGRADE = [
    ("toy_constants", "SCALE = 2", "SCALE = 3"),
    ("toy_constants", "UNRELATED", "TABLE[1000] = 4\nUNRELATED"),
    ("toy_inner", "10", "20"),
    ("toy_options", "python", "numpy"),
    ("toy_records", "first second", "second first"),
]
SCRIPT = """
import json, sys, {first_import}, beamzero
beamzero.__path__.append(sys.argv[1])
from beamzero import toy_kernels, toy_records
outcomes = dict()
for name in ("constant", "array", "callee", "options", "fields"):
    kernel = getattr(toy_kernels, name)
    try:
        value = kernel(toy_records.Pair(0.0, 7.0) if name == "fields" else (0.0,))
    except ZeroDivisionError:
        value = None
    outcomes[name] = value, bool(kernel.stats.cache_hits)
print(json.dumps(outcomes))
"""


def test_only_a_change_to_a_dependency_recompiles_a_kernel(tmp_path):
    def run_kernels(first_import, edits):
        """Apply `edits`, then return each kernel's value in a new process, and the kernels that came from the cache."""
        for module, old, new in edits:
            path = tmp_path / f"{module}.py"
            path.write_text(path.read_text().replace(old, new))
        command = [sys.executable, "-B", "-c", SCRIPT.format(first_import=first_import), tmp_path]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONHASHSEED": "random"}
        outcomes = json.loads(subprocess.check_output(command, env=environment))
        return [value for value, _ in outcomes.values()], [name for name, (_, hit) in outcomes.items() if hit]

    for module, source in SOURCES.items():
        (tmp_path / f"{module}.py").write_text(HEADER + source)
    assert run_kernels("beamzero", []) == ([2, 0, 11, None, 0], [])
    unrelated_edits = [("toy_unrelated", "1", "100"), ("toy_constants", "UNRELATED = 0", "UNRELATED = 100")]
    values, cached = run_kernels("numba", unrelated_edits)
    assert values == [2, 0, 11, None, 0] and len(cached) == 5
    values, cached = run_kernels("beamzero", UPGRADE)
    assert values == [3, 4, 21, float("inf"), 7] and cached == []
