import sys
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from funcgrad.report.html import blocks_html
from funcgrad.report.tables import Table
from tests.report.samples import MARKUP, MATH, MISMATCH


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("render", ["to_html", "_repr_html_"])
def test_names_stay_text(render):
    page = Page(getattr(MISMATCH, render)())
    assert not {"b", "i", "script"} & set(page.tags)
    assert {MARKUP, MATH, "Divide by 2.", "Note: Größe & <script>.", "naive"} <= set(page.texts)


def test_the_page_is_self_contained_and_has_every_row():
    rows = {f"层{i}": MISMATCH.parameters[MATH] for i in range(250)}
    source = replace(MISMATCH, parameters=rows).to_html()
    page = Page(source)
    assert source.isascii()
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"]
    assert set(rows) <= set(page.texts)


def test_without_matplotlib_the_page_and_plot_name_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "funcgrad.report.canvas", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    page = Page(MISMATCH.to_html())
    assert "img" not in page.tags
    assert any('pip install ".[plot]"' in text for text in page.texts)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        MISMATCH.plot()


def test_blocks_are_escaped_and_bounded():
    page = Page(blocks_html(["<b>", Table(["<i>"], [["a"], ["b"], ["c"]], max_rows=2)]))
    assert {"<b>", "<i>", "b", "... 1 more"} <= set(page.texts)
    assert "c" not in page.texts
