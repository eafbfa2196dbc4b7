import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_kernels_compile_once_for_all_lengths(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    process = subprocess.run([sys.executable, script, str(capability)], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert [kernel["name"] for kernel in result["kernels"][len(result["kernels"]) - result["recompiled"] :]] == []
    assert max(kernel["shared"] for kernel in result["kernels"]) <= SHARED_MEMORY_KIB[capability] * 1024
    if capability == 90:
        assert {"matmul", "_flash"} <= {kernel["name"] for kernel in result["kernels"] if kernel["wgmma"]}
