"""The memory report's page is self-contained, and its chart and rows add up."""

import re
from html.parser import HTMLParser

import pytest

from dlctl.views.memory_page import memory_page
from dlctl.views.memory_summary import layer_rows
from tests.memory.reports import report_of, shallow_settings


@pytest.fixture(scope="module")
def report():
    return report_of(shallow_settings(1024, cache={"layers": {"1-4": "none"}}))


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_the_page_is_offline_and_keeps_text_as_text(report):
    page = memory_page(report, "<script>alert(1)</script>")
    assert not [
        tag
        for tag, attributes in Tags(page).found
        if tag == "script" or {"src", "href"} & set(attributes)
    ]
    assert not re.search(r"https?:|url\(", page)


def test_the_stacked_areas_reach_the_peaks_mark(report):
    tags = Tags(memory_page(report, "run.yaml")).found
    corners = " ".join(attributes["points"] for tag, attributes in tags if tag == "polygon").split()
    [mark] = [attributes for tag, attributes in tags if tag == "circle"]
    assert min(float(corner.split(",")[1]) for corner in corners) == float(mark["cy"])


@pytest.mark.parametrize("most", [4, 40])
def test_folded_rows_lose_no_bytes(report, most):
    root, *rows = layer_rows(report, most)
    assert len(rows) < most
    assert root.peak_bytes == report.peak_bytes
    assert sum(row.peak_bytes for row in rows if row.depth == 1) == root.peak_bytes


def test_only_identical_blocks_fold_together(report):
    rows = [(row.name, row.cache_mode) for row in layer_rows(report, 40) if row.depth == 1]
    assert rows == [
        *(("0", "device"), ("1-4", "none"), ("5-10", "device"), ("11", "device")),
        ("(outside the layers)", ""),
    ]
