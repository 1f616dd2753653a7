import pytest


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    # Here, since a conftest also loads where the tests' own dependencies are not installed.
    from support.reports import enter_with_two_reports

    enter_with_two_reports(tmp_path, monkeypatch)
