"""The links, code blocks and documented output of the README, the changelog and docs/.

A `text` block directly below a `python` block is its output. A `console` block is one command and
its output.
"""

import re
from pathlib import Path

import pytest
import torch
from support.samples import build_tiny_gpt, generate_multiclass_data

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# The code on these pages defines every name that it uses.
SELF_CONTAINED_PAGES = ("README.md", "command-line.md")
DECIMAL_PATTERN = re.compile(r"\d+\.\d+")
LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
CODE_PATTERN = re.compile(r"```(python|console)\n(.*?)```(?:\n```text\n(.*?)```)?", re.DOTALL)


def find_matches_by_page(pattern):
    """Return a `(page, matches)` test case for each page that contains `pattern`."""
    cases = [
        pytest.param(page, matches, id=page.name)
        for page in PAGES
        if (matches := pattern.findall(page.read_text("utf-8")))
    ]
    assert cases, f"no page contains {pattern.pattern}"
    return cases


def matches_documented_output(actual, expected):
    """Return whether the words are equal, and the decimals equal up to rounding differences."""
    actual_words, expected_words = (
        DECIMAL_PATTERN.sub("#", text).split() for text in (actual, expected)
    )
    actual_numbers, expected_numbers = (
        list(map(float, DECIMAL_PATTERN.findall(text))) for text in (actual, expected)
    )
    return actual_words == expected_words and actual_numbers == pytest.approx(
        expected_numbers, 1e-3
    )


def build_example_namespace():
    """Return the variables that docs/recipes.md assumes the reader has."""
    logits, target = generate_multiclass_data(400, 5)
    model = torch.nn.Linear(5, 5, bias=False)
    torch.nn.init.eye_(model.weight)
    loader = list(zip(logits.split(100), target.split(100), strict=True))
    language_model, input_ids = build_tiny_gpt()
    return {
        "torch": torch,
        "model": model,
        "val_loader": loader,
        "test_loader": loader,
        "x": logits,
        "logits": logits,
        "target": target,
        "lm": language_model,
        "input_ids": input_ids,
    }


def test_output_comparison_ignores_rounding_and_detects_other_differences():
    assert matches_documented_output("T = 2.5001 on 9 rows", "T = 2.5000 on  9 rows\n")
    for actual in ("T = 2.51 on 9 rows", "T = 2.5 on 8 rows", "T = 2.5", ""):
        assert not matches_documented_output(actual, "T = 2.5 on 9 rows")


@pytest.mark.parametrize(("page", "links"), find_matches_by_page(LINK_PATTERN))
def test_relative_links_resolve_to_a_file_and_heading(page, links):
    for path, anchor in links:
        linked_path = page.parent / path if path else page
        assert linked_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs


@pytest.mark.parametrize(("page", "code_blocks"), find_matches_by_page(CODE_PATTERN))
def test_code_blocks_run_and_print_the_documented_output(page, code_blocks, run_cli, capsys):
    namespace = {} if page.name in SELF_CONTAINED_PAGES else build_example_namespace()
    for language, code, expected_output in code_blocks:
        if language == "console":
            command, _, expected_output = code.removeprefix("$ tempscale ").partition("\n")
            exit_status, output, error_output = run_cli(command)
            assert exit_status == (3 if "check failed" in expected_output else 0), error_output
            assert matches_documented_output(output + error_output, expected_output), output
        else:
            exec(code, namespace)
            output = capsys.readouterr().out
            assert not expected_output or matches_documented_output(output, expected_output), output
