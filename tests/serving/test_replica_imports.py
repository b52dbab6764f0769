"""A replica imports only what inference needs."""

import subprocess
import sys

import pytest

from dlctl.serving.replicas.remote import PRELOAD_MODULES

pytestmark = pytest.mark.processes


def test_a_replica_does_not_import_torchs_compiler():
    code = f"import sys, {', '.join(PRELOAD_MODULES)}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in modules
    assert "torch._dynamo" not in modules
