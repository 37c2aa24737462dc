import os
import re

import pytest

import torchdist as td
from tests import pool, snippets
from tests.gpu.marks import gpus
from tests.snippets import ROOT
from tests.strategies.loops import run_loop
from tests.strategies.test_same_answer import TOLERANCE, assert_same, oracle

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
TESTED_APART = ("architecture", "tutorial", "recipes")
# What a page's first snippet follows, where that is not the README's loop.
BEFORE = {"README.md": "", "docs/parameter-servers.md": "", "docs/migrating.md": "", "docs/embeddings.md": ""}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets.of(page) and not any(map(page.count, TESTED_APART))]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpus(2))])
def test_its_snippets_run_on_two_ranks(tasks, tmp_path, page, device):
    """Returns normally only if every line has run."""
    source = "\n".join([snippets.GIVEN, BEFORE.get(page, snippets.of("README.md")[0]), *snippets.of(page)])

    def work(strategy):
        os.chdir(tmp_path)
        exec(compile(source.replace("50_000_000", "50"), page, "exec"), {"__name__": "snippet"})
        return True

    options = {"consistency": "async"} if "servers" in page else {"strategy": "mirrored", "servers": 0}
    assert tasks(work, ranks=1 if "launching" in page else 2, device=device, **options).results()[0]


def test_the_architectures_strategy_trains():
    def work(_):
        exec(snippets.of("docs/architecture.md")[0], names := {})
        return run_loop(names["Simple"](device="cpu"), "ragged", False)

    assert_same(pool.run(work, device="cpu"), [oracle("ragged")] * 2, TOLERANCE)


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    members = [
        name
        for kind in (td.Strategy, td.Checkpointer, td.Coordinator, td.Variable, td.Group)
        for name in dir(kind)
    ]
    names = [*td.__all__, *td.utils.__all__, *td.optim.__all__, *td.memory.__all__, *members]
    assert [name for name in names if name[0] != "_" and not re.search(rf"\b{name}\b", reference)] == []


def test_every_kind_of_error_has_its_cure():
    page = (ROOT / "docs/errors.md").read_text()
    assert [
        name
        for name in (*td.__all__, *td.memory.__all__)
        if name.endswith(("Error", "Warning")) and name not in page
    ] == []


@pytest.mark.parametrize("page", PAGES)
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        text = ((ROOT / page).parent / target if target else ROOT / page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-")
            for each in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings, (target, anchor)
    assert page == "README.md" or f"({page})" in (ROOT / "README.md").read_text()
