"""The tests of the benchmarks' own code are isolated from the user's files, as all tests are."""

from tests.conftest import isolated_environment  # noqa: F401
