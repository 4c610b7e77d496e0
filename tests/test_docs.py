"""The examples in the README and the docs run as written, and their links have targets.

A comment after ``print(...)``, on its line or alone on the next, is the expected output. If it
starts with "about", each number in it may differ by `RELATIVE_TOLERANCE`.
"""

import inspect
import re
import shlex
from pathlib import Path

import pytest

from napari_o2p.cli.arguments import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WINDOW_PAGES = {"widgets.md"}  # run by tests/widgets
RELATIVE_TOLERANCE = 0.1
NUMBER = re.compile(r"-?\d+\.?\d*")
OUTPUT_COMMENT = re.compile(r"print\(.*\)(?:  |\n)# (about )?(.*)")


def find_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run_example(code):
    """Run `code`, and compare what it prints with its comments. Return the number of checks."""
    lines, check_count = code.splitlines(), 0

    def check_output(*values):
        nonlocal check_count
        line_index = inspect.currentframe().f_back.f_lineno - 1
        match = OUTPUT_COMMENT.match("\n".join(lines[line_index:]).lstrip())
        if not match:
            return
        actual, expected = " ".join(map(str, values)), match[2]
        if match[1]:
            actual_numbers, expected_numbers = (
                [float(number) for number in NUMBER.findall(text)] for text in (actual, expected)
            )
            assert actual_numbers == pytest.approx(expected_numbers, rel=RELATIVE_TOLERANCE)
            actual, expected = (re.sub(r"[-\d.\s]", "", text) for text in (actual, expected))
        assert actual == expected
        check_count += 1

    exec(code, {"print": check_output})
    return check_count


@pytest.mark.parametrize(
    "code", ["print(1)  # 2", "print(1.5)\n# about 1", "print(1)  # about a 1"]
)
def test_wrong_output_is_detected(code):
    with pytest.raises(AssertionError):
        run_example(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_exist(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "pretrained.md":
        pytest.importorskip("timm", reason="the example in pretrained.md needs the deep extra")
    if page.name not in WINDOW_PAGES:
        code = "\n".join(find_examples(page, "python"))
        assert run_example(code) == len(OUTPUT_COMMENT.findall(code))
    for line in "".join(find_examples(page, "sh")).splitlines():
        if line.startswith("o2p "):
            build_parser().parse_args(shlex.split(line, comments=True)[1:])
    for link in re.findall(r"]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists()
