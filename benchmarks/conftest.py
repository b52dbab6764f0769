"""The tests of the benchmarks' own code are isolated from the user's files, as all tests are."""

from tests.conftest import own_cache  # noqa: F401
