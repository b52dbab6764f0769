"""The debug log, the output of -v, and the masking of secrets in both."""

import logging

import pytest

from dlctl.records import debug_log
from dlctl.records.debug_log import add_secrets, log_to_file, log_verbosely, mask_secrets

logger = logging.getLogger("dlctl.hosts.example")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("-i https://me:p@ss@pypi.example/simple", "-i https://***@pypi.example/***"),
        ("-i https://me:ab/cd@pypi.example/simple x", "-i https://***@pypi.example/*** x"),
        ("['-i https://dl.example/AbCdEf123/simple', 'x']", "['-i https://dl.example/***', 'x']"),
        ("p @ https://h.example/p.whl?key=abc", "p @ https://h.example/***"),
        ("git+https://abc123@git.example/a.git@v1", "git+https://***@v1"),
        ("/a?sig=abc&key=abc&v=1", "/a?sig=***&key=***&v=1"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
        ("HF_TOKEN=abc WANDB_API_KEY='abc'", "HF_TOKEN=*** WANDB_API_KEY='***'"),
        ("{'token': 'abc', 'port': 22}", "{'token': '***', 'port': 22}"),
        ("rejected hf_" + "x" * 30, "rejected hf_***"),
        ("me@gpu1: the host key is unknown", "me@gpu1: the host key is unknown"),
    ],
)
def test_what_looks_like_a_secret_is_masked(text, masked):
    assert mask_secrets(text) == masked


def test_both_outputs_mask_a_known_secret_in_arguments_and_tracebacks(tmp_path):
    secret, printed = "correct horse battery", []
    add_secrets([secret])
    with log_to_file(path := tmp_path / "logs/debug.log"), log_verbosely(printed.append):
        logger.debug("100%% of %s", secret, exc_info=ValueError(secret))
    logger.debug("too late")
    for text in (path.read_text(), *printed):
        assert text.strip().endswith("dlctl.hosts.example: 100% of ***\nValueError: ***")
    assert len(printed) == 1


def test_the_debug_log_is_bounded_and_keeps_the_newest_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(debug_log, "MAX_FILE_BYTES", 20_000)
    with log_to_file(tmp_path / "debug.log"):
        for number in range(1000):
            logger.debug("line %d", number)
        logger.debug("x" * 100_000)
        logger.debug("the last line")
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes.keys() == {"debug.log", "debug.log.1"} and max(sizes.values()) <= 20_000
    assert (tmp_path / "debug.log").read_text().endswith("the last line\n")


def test_a_log_that_cannot_be_written_is_silent(tmp_path, capsys):
    (tmp_path / "logs").touch()
    with log_to_file(tmp_path / "logs/debug.log"):
        logger.debug("connecting")
    assert capsys.readouterr() == ("", "")


def test_the_calling_program_gets_only_the_levels_that_it_asked_for(tmp_path):
    seen, handler, root = [], logging.Handler(), logging.getLogger()
    handler.emit = lambda record: seen.append(record.getMessage())
    root.addHandler(handler)
    try:
        with log_to_file(tmp_path / "debug.log"):
            logger.debug("a detail")
            logger.warning("a warning")
        logger.debug("a later detail")
        logger.warning("a later warning")
    finally:
        root.removeHandler(handler)
    assert seen == ["a warning", "a later warning"]
    assert len((tmp_path / "debug.log").read_text().splitlines()) == 2
