"""The examples in the README and the docs run, and their links lead somewhere."""

import re
from itertools import pairwise

import pytest
from distributed import LocalCluster

import fmdscale as fs
from fmdscale.cli import app
from tests.pages import GUIDES, ROOT, blocks, commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ALL_PAGES = [*PAGES, *sorted(GUIDES.glob("*.md"))]  # test_guides.py follows each guide from start to end
# These need what a test cannot make quickly, so they are only parsed.
UNRUNNABLE = re.compile(r"\.nd2|/shared/|--pattern|--minutes|--weights")
LONE_COMMANDS = [command for page in ALL_PAGES for text in blocks(page, "", "sh") for command in commands(text)]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scheduler():
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names := {})
    assert "fs" in names


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh tested")], ids=lambda page: page.name)
def test_a_walk_through_runs_in_its_order(page, cli):
    for command in commands("".join(blocks(page, "sh tested"))):
        assert cli(*command).error is None, command


@pytest.mark.parametrize("command", LONE_COMMANDS, ids=" ".join)
def test_a_lone_command_runs_on_the_sources_that_it_names(command, cli, request):
    """A folder stands in for a bucket, and a local cluster for any other."""
    app.parse_args(command, exit_on_error=False)
    if UNRUNNABLE.search(" ".join(command)):
        return
    command = [word.removeprefix("s3://") for word in command]
    assert not any("://" in word and not word.startswith("tcp://") for word in command)
    raw = fs.simulate("nuclei", captures=3, shape=(64, 64)).raw.assign_coords(sample=["MICE"])
    for before, word in pairwise(command):
        if before in (command[0], "--denoised"):
            fs.save(raw, word)
    command = [request.getfixturevalue("scheduler") if word.startswith("tcp://") else word for word in command]
    assert cli(*command).error is None


def test_links_lead_somewhere():
    links = [(page, link) for page in ALL_PAGES for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
