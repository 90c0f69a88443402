import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from lowbit.cli import app

TEXT = "</pre><script>alert(1)</script>[/red] $x^$ &amp;"
KERNEL = f"""
from lowbit.conformance import Unsupported
from lowbit.conformance.mutants.kernels import softmax_topk as router

ARRAYS = "numpy"

def softmax_topk(logits, k, ties, renormalize):
    if ties == "first":
        raise Unsupported({TEXT!r})
    return router.softmax_topk(logits, k, ties, renormalize)

def softmax_topk_dense(**_):
    raise ValueError({TEXT!r} + "\\x1b\\0\\udc80")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    (folder / "<b>[red],.py").write_text(KERNEL)
    files = [f"--{kind}={folder / kind}" for kind in ("json", "junit", "html")]
    options = ["--backend", str(folder / "<b>[red],.py"), "--cases=2", "--jobs=0", "--no-shrink"]
    result = CliRunner().invoke(app, ["conform", *options, *files])
    assert (result.exit_code, TEXT in result.output, "\x1b" in result.output) == (1, True, False)
    return folder


def test_junit_counts_what_json_lists(folder):
    statuses = [outcome["status"] for outcome in json.loads((folder / "json").read_text())["outcomes"]]
    assert sorted(statuses) == ["failed", "failed", "passed", "passed", "skipped"]
    root = ElementTree.parse(folder / "junit").getroot()
    assert [root.get(name) for name in ("tests", "failures", "skipped", "errors")] == ["5", "2", "1", "0"]
    assert root.find(".//skipped").get("message") == TEXT
    assert TEXT in root.find(".//failure").text


def test_the_page_stands_alone_and_a_kernels_words_stay_text(folder):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((folder / "html").read_text(encoding="utf-8"))
    assert not {"script", "b", "link"} & {name for name, _ in tags}
    links = [value for _, attributes in tags for name, value in attributes if name in ("src", "href")]
    assert {link[:5] for link in links} == {"data:", "#fail"}
    assert sum(TEXT in text for text in texts) == 4
