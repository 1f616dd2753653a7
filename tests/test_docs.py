"""The manual's links lead somewhere, its recipes run, and it names everything that a user can type."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import pytest_gpucompat
from pytest_gpucompat.cli.commands import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]


def text_of(*pages):
    return "\n".join(page.read_text(encoding="utf-8") for page in pages)


def tokens(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def links(page):
    return [each.attrGet("href") for token in tokens(page) for each in token.children or () if each.type == "link_open"]


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    headings = [title.content for token, title in zip(found, found[1:]) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def undocumented(names):
    assert names
    manual = text_of(*PAGES)
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", manual)]


def help_of(capsys, *command):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    return capsys.readouterr().out


@pytest.fixture
def listing(capsys, tmp_path, monkeypatch):
    """What pytest prints for an option such as --markers, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def printed(option):
        assert pytest.main([option, "-p", "no:cacheprovider"]) == 0
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert [link for link in links(page) if "://" not in link and not resolves(link, page)] == []


def test_the_changelog_starts_with_this_release():
    releases = re.findall(r"^## (.*)", text_of(ROOT / "CHANGELOG.md"), re.M)
    assert releases[0] == pytest_gpucompat.__version__
    assert len(set(releases)) == len(releases)


def test_the_readme_lists_every_page():
    pages = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    assert {*pages, "CHANGELOG.md"} <= set(links(ROOT / "README.md"))


def test_the_documented_options_are_the_real_ones(listing):
    real = set(re.findall(r"^  (--gpucompat[\w-]*)", listing("--help"), re.M))
    assert set(re.findall(r"^\| `(--gpucompat[\w-]*)", text_of(ROOT / "docs/running.md"), re.M)) == real
    assert set(re.findall(r"--gpucompat(?:-[a-z]+)*", text_of(*PAGES))) == real


@pytest.mark.parametrize(
    ("option", "pattern"), [("--markers", r"^@pytest\.mark\.(gpucompat\w*)"), ("--fixtures", r"^(gpucompat_\w+)")]
)
def test_markers_and_fixtures_are_documented(listing, option, pattern):
    assert undocumented(re.findall(pattern, listing(option), re.M)) == []


def test_commands_and_their_options_are_documented(capsys):
    commands = re.search(r"\{(.*?)\}", help_of(capsys))[1].split(",")
    in_the_table = re.findall(r"^\| `gpucompat (\w+)", text_of(ROOT / "docs/running.md"), re.M)
    assert sorted(in_the_table) == sorted(commands)
    options = {option for name in commands for option in re.findall(r"--[a-z][a-z-]*[a-z]", help_of(capsys, name))}
    assert undocumented(options) == []


def test_public_names_are_documented():
    assert undocumented(pytest_gpucompat.__all__) == []


def test_the_recipes_for_process_groups_run_every_case(project):
    """A recipe is a block of migrating.md whose first line is a comment with its file's name."""
    for token in tokens(ROOT / "docs/migrating.md"):
        file_name = re.match(r"# (\w+\.py)\n", token.content)
        if token.type == "fence" and file_name:
            project.write(file_name[1], token.content)

    result = project.pytest("--strict-markers", "-v")

    passed = re.findall(r"::(\S+) PASSED", result.out)
    assert passed == ["test_broadcast[0]", "test_broadcast[1]", "test_startup"]
    assert result.code == 0
