import pytest

from tests.docs.follow import agrees, rewrite, samples
from tests.docs.pages import GUIDES, Block, blocks, name


@pytest.mark.parametrize("page", GUIDES, ids=name)
def test_a_guide_shows_what_the_product_prints(page):
    found = samples(page)
    assert found
    for block, printed in found:
        if not agrees(block, printed):
            assert block.text == printed, "`python -m tests.docs.follow` rewrites the samples"


@pytest.mark.parametrize("page", GUIDES, ids=name)
def test_a_guide_names_each_file_that_the_reader_must_save(page):
    text = page.read_text(encoding="utf-8")
    files = [block.marks["file"] for block in blocks(page) if "file" in block.marks]
    assert [file for file in files if f"`{file}`" not in text] == []


def test_rewriting_changes_only_the_samples(tmp_path):
    page = tmp_path / "guide.md"
    start = "```text file=a.txt\none\n\ntwo\n```\n\n```sh\ncat a.txt\n```\n\n"
    rest = "```text paragraphs=2\n{}```\n\n```sh download\ncat b.txt\n```\n\n```text\nkept\n```\n"
    page.write_text(start + rest.format("stale\nlines\n"))
    rewrite(page)
    assert page.read_text() == start + rest.format("two\n")


def test_a_wrong_exit_status_fails(tmp_path):
    page = tmp_path / "guide.md"
    page.write_text("```sh\nnnprec analyze missing.yaml\n```\n")
    with pytest.raises(AssertionError, match="exits with 2"):
        samples(page)


def test_a_guide_whose_test_fails_is_caught(tmp_path):
    page = tmp_path / "guide.md"
    test = "```python file=test_wrong.py\ndef test_wrong():\n    assert False\n```\n\n"
    page.write_text(test + "```sh\npytest test_wrong.py\n```\n")
    with pytest.raises(AssertionError, match="exits with 1"):
        samples(page)


@pytest.mark.parametrize(
    ("marks", "printed", "same"),
    [
        ({}, "fc1 keeps 2.51", False),
        ({"varies": ""}, "fc1 keeps 2.51", True),
        ({"varies": ""}, "fc1 keeps 2.52", False),
        ({"varies": ""}, "fc2 keeps 2.50", False),
        ({"varies": ""}, "fc1 keeps 2.50 of 3.0", False),
    ],
)
def test_only_a_marked_sample_may_differ_and_only_in_a_last_digit(marks, printed, same):
    assert agrees(Block("text", marks, "fc1 keeps 2.50", slice(0)), printed) == same
