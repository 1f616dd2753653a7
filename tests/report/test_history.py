"""A history names what changed before each trouble began, and calls nothing well that is not."""

import re

import pytest
from support.hosts import fail, node, set_speed
from support.reports import merge

from pytest_gpucompat.model.reports import Report
from pytest_gpucompat.report.history import history_html, history_markdown, history_of, history_text


def history(reports, days=None):
    for report, day in zip(reports, days or range(1, 32)):
        report.created = f"2026-03-{day:02}T02:00:00+00:00"
    return history_of((f"n{number}", report) for number, report in enumerate(reports))


def spans(found):
    return [(episode.first_bad.report, episode.recovered and episode.recovered.report) for episode in found.episodes]


def night(*faults, first=0):
    """A fleet of four, in which the host at each position fails for its cause, if it has one."""
    reports = [node(first + number) for number in range(4)]
    for report, cause in zip(reports, faults):
        if cause:
            fail(report, cause)
    return merge(reports)


@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize("nightly_share", [0.97, 0.99])
def test_a_slide_is_compared_with_the_night_before_it_began(nightly_share, delay):
    reports = [node(1, driver="535"), node(1, driver="550"), node(1), node(1), node(1)]
    for number in range(20):
        speed = 700 * nightly_share ** (number + 1 - delay)
        reports.append(set_speed(set_speed(node(1, driver="580"), speed), speed * 0.98 ** bool(number), gpu=1))
    found = history(reports)
    (episode,) = found.episodes
    assert episode.last_good.report == "n4" and [str(change) for change in episode.changes] == [
        "suspect: driver 550.54 -> 580"
    ]
    assert "still slow" in history_text(found)


def test_a_steady_loss_of_14_percent_is_no_recovery():
    speeds = [700, 590, 602, 594, 602]
    assert spans(history([set_speed(node(1), speed) for speed in speeds])) == [("n1", None)]
    assert spans(history([set_speed(node(1), speed) for speed in [*speeds, 690]])) == [("n1", "n5")]


def test_a_second_host_that_breaks_as_the_first_is_repaired_is_told():
    found = history([night(), night("hardware-fault"), night(None, "hardware-fault")])
    assert spans(found) == [("n1", "n2"), ("n2", None)] and "gpu0001" in found.episodes[1].detail


def test_a_change_of_cause_is_told():
    found = history([night(), night("abi-mismatch"), night("hardware-fault"), night()])
    assert spans(found) == [("n1", "n3"), ("n2", "n3")] and "hardware-fault" in found.episodes[1].detail


def test_hosts_with_new_names_every_night_do_not_break_anew():
    nights = [night(first=0), *(night("abi-mismatch", first=first) for first in (10, 20, 30)), night(first=40)]
    assert spans(history(nights)) == [("n1", "n4")]


def test_killed_nights_are_not_called_well():
    found = history([node(1), *(Report({"a": {"machine": "a"}}, interrupted=True) for _ in range(5))])
    for render in (history_text, history_markdown, history_html):
        assert "5 of 6 nights were interrupted" in render(found) and "no check broke" not in render(found)
    assert found.stack_changes == [] and "no check broke or slowed" in history_text(history([node(1)]))


def test_a_plot_follows_the_dates_and_marks_all_but_routine_changes():
    reports = [node(1, driver="580" if number > 2 else "550", labels={"commit": str(number)}) for number in range(5)]
    page = history_html(history(reports, days=[1, 2, 3, 10, 11]))
    assert re.findall(r'<circle[^>]* cx="([\d.]+)%', page) == ["0.0", "10.0", "20.0", "90.0", "100.0"]
    assert re.findall(r'class="change"><title>(.*?)</title><line x1="([\d.]+)', page) == [
        ("driver 550 -&gt; 580", "90.0")
    ]
