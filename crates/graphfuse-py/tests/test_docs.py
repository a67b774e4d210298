"""Every Python example in the manual runs, each on its own."""

import doctest
import re
import runpy
from pathlib import Path

import graphfuse
import pytest

ROOT = Path(__file__).parents[3]
EXAMPLES = {
    f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}": found[1]
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
    for text in [page.read_text(encoding="utf-8")]
    for found in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
}


@pytest.mark.parametrize("place", EXAMPLES)
def test_example(place, request, tmp_path, monkeypatch):
    for library in ("torch", "cupy"):
        if re.search(rf"^(import|from) .*\b{library}\b", EXAMPLES[place], re.MULTILINE):
            request.getfixturevalue(library)
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[place], place, "exec"), {"__name__": "__main__"})  # noqa: S102


def test_the_modules_own_example():
    failed, attempted = doctest.testmod(graphfuse)
    assert attempted and not failed and EXAMPLES


@pytest.mark.parametrize("name", ["paged_decode", "vector_env"])
def test_a_whole_example_agrees_with_pytorch(name, capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py"), run_name="__main__")
    assert "the same" in capsys.readouterr().out
