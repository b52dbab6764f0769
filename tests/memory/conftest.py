import pytest


@pytest.fixture
def fixed_baseline(monkeypatch):
    """Fix the baseline RAM, as the test process grows while a real tracing process is fresh."""
    monkeypatch.setattr(
        "dlctl.memory.trace.process_baseline.ProcessBaseline.size", lambda self: 256 << 20
    )
