"""The manual's code runs, its links lead somewhere, and the README's output is real."""

import re
from pathlib import Path

import pytest

import funcgrad
from tests.processes import torchrun

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(<!-- torchrun -->\n)?```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL
)
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def without_noise(text):
    """Figures at rounding level depend on the processor. All others must match."""
    text = re.sub(
        r"\d\.\d+e-(0[6-9]|1\d)|(?<= )\d\.\d(?= +[a-z_]+$)", "#", text, flags=re.MULTILINE
    )
    return text.split()


@pages
def test_code(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for needs_ranks, code, output in BLOCK.findall(page.read_text()):
        script = tmp_path / "example.py"
        script.write_text(code)
        if needs_ranks:
            torchrun(script)
            continue
        capsys.readouterr()
        exec(compile(code, script, "exec"), namespace)
        if output:
            assert without_noise(capsys.readouterr().out) == without_noise(output)


@pages
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [
        name for name in funcgrad.__all__ if not getattr(funcgrad, name) or name not in text
    ] == []
