import pytest


@pytest.fixture
def fixed_interpreter(monkeypatch):
    """The test process grows as it runs, unlike the fresh one that a report is made in."""
    monkeypatch.setattr(
        "dlctl.memory.trace.process_baseline.ProcessBaseline.size", lambda self: 256 << 20
    )
