"""A history as text, JSON, Markdown and a page."""

from __future__ import annotations

from dataclasses import asdict
from typing import Iterator

from .history import Episode, History
from .html import filled
from .markdown import plain
from .plots import course_plot
from .text_safety import printable, printable_json

_MOST_CHECKS_OF_A_STORY = 10
_ALL_WELL = "no check broke or slowed"


def _title(story: list[Episode]) -> str:
    return f"{story[0].trouble} on {story[0].first_bad}; {story[0].course()}"


def _lines(story: list[Episode]) -> list[str]:
    lines = [f"{each.id}: {each.detail}" for each in story[:_MOST_CHECKS_OF_A_STORY]]
    if len(story) > _MOST_CHECKS_OF_A_STORY:
        lines.append(f"and {len(story) - _MOST_CHECKS_OF_A_STORY} more checks; --json lists all")
    return lines + story[0].change_lines()


def history_text(history: History) -> str:
    lines = [history.headline()]
    for story in history.stories():
        lines += [_title(story), *(f"  {line}" for line in _lines(story))]
    if not history.episodes:
        lines.append(_ALL_WELL)
    lines += [f"{each.label}: {each}" for each in history.series]
    return printable("\n".join(lines))


def history_json(history: History) -> str:
    measurements = [
        {"id": check, "name": name, "unit": unit, "card": card, "problem": problem, "points": list(map(asdict, points))}
        for (check, name, unit, card, problem), points in ((each.quantity, each.points) for each in history.series)
    ]
    nights, episodes = list(map(asdict, history.nights)), list(map(asdict, history.episodes))
    return printable_json({"nights": nights, "episodes": episodes, "measurements": measurements})


def history_markdown(history: History) -> str:
    return "\n\n".join(_markdown_blocks(history)) + "\n"


def _markdown_blocks(history: History) -> Iterator[str]:
    yield "## gpucompat history"
    yield plain(history.headline())
    for story in history.stories():
        yield f"### {plain(_title(story))}"
        yield "\n".join(f"- {plain(line)}" for line in _lines(story))
    if not history.episodes:
        yield _ALL_WELL
    if history.series:
        lines = (f"| {plain(each.label)} | {plain(str(each))} |" for each in history.series)
        yield "\n".join(["| Figure | Course |", "| --- | --- |", *lines])


def history_html(history: History) -> str:
    plots = [(each, course_plot(each, history.nights)) for each in history.series]
    return filled("history.html.jinja", history=history, plots=plots, all_well=_ALL_WELL)


HISTORY_RENDERERS = {".json": history_json, ".md": history_markdown, ".html": history_html}
