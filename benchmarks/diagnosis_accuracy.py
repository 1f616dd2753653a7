"""Score `gpucompat explain` on public reports: python benchmarks/diagnosis_accuracy.py FOLDER [--misses]

diagnosis_reports.tsv has each report's address and model-made labels. The texts are their authors', so they are not
here: save each report's error as FOLDER/OWNER_REPOSITORY_NUMBER.txt. Reports without a file are left out.
"""

import argparse
import csv
import itertools
from pathlib import Path

from pytest_gpucompat.diagnosis.explaining import explain_log
from pytest_gpucompat.diagnosis.text.logs import read_log
from pytest_gpucompat.matrix.package_names import without_build

LABELS = Path(__file__).with_name("diagnosis_reports.tsv")
OWN_BUGS = {"not-environment", "bad-input"}


def file_name(address):
    owner, repository, _, number = address.split("/")[-4:]
    return f"{owner}_{repository}_{number}.txt"


def judge(report, findings):
    """Whether each question that applies to this report came out well. The first of its causes is the best label."""
    causes, first = report["causes"].split(), findings[0] if findings else None
    if report["text_decides"] == "yes":
        yield "the right cause comes first", bool(first) and first.cause in causes
        if report["culprit"]:
            named = without_build(first.culprit or "") if first else None
            yield "the culprit is the package to change", named == without_build(report["culprit"])
    if causes[0] in OWN_BUGS:
        blames = [each for each in findings if each.cause not in OWN_BUGS and each.confidence != "possible"]
        yield "an own bug is not blamed on the stack", not blames


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--misses", action="store_true", help="list the reports that came out badly")
    options = parser.parse_args()
    with LABELS.open(newline="") as file:
        reports = list(csv.DictReader(file, delimiter="\t"))
    for name, group in itertools.groupby(reports, key=lambda report: report["set"]):
        present = [report for report in group if (options.folder / file_name(report["address"])).exists()]
        results = {}
        for report in present:
            findings = explain_log(read_log(str(options.folder / file_name(report["address"]))))
            for question, good in judge(report, findings):
                results.setdefault(question, []).append(good)
                if options.misses and not good:
                    got = [f"{each.cause} ({each.confidence.value}, {each.culprit})" for each in findings]
                    print(f"  {report['address']}: wanted {report['causes']} ({report['culprit']}), got {got}")
        print(f"{name}: {len(present)} reports")
        for question, answers in results.items():
            print(f"  {question}: {sum(answers)} of {len(answers)}")


if __name__ == "__main__":
    main()
