"""Score `gpucompat explain` on public reports.

    python benchmarks/diagnosis_accuracy.py FOLDER [--misses] [--without LAYER]

diagnosis_reports.tsv has each report's address and model-made labels. The texts are their authors', so they are not
here: save each report's error as FOLDER/OWNER_REPOSITORY_NUMBER.txt. Reports without a file are left out.

The rules were written from the set "development". "held-out" was measured once, before it was read. "ablation" was used
to switch off each layer of guessing in turn, as --without does. A layer stays only if the score falls without it.
"""

import argparse
import csv
import itertools
from collections import Counter
from pathlib import Path
from unittest import mock

from pytest_gpucompat.diagnosis.explaining import explain_log
from pytest_gpucompat.diagnosis.text.logs import read_log
from pytest_gpucompat.matrix.requirements import without_build

LABELS = Path(__file__).with_name("diagnosis_reports.tsv")
OWN_BUGS = {"not-environment", "bad-input"}
# Each layer's function, and what it returns when it finds nothing.
LAYERS = {
    "cuda-codes": ("text.wording.hits_of_cuda_codes", []),
    "missing-names": ("explaining.hits_of_missing_names", []),
    "message-families": ("text.wording._message_families", []),
    "hints": ("text.wording._weigh_hints", Counter()),
    "plain-errors": ("text.wording.hit_of_plain_error", None),
    "error-lines": ("text.wording.error_lines", []),
}


def file_name(address):
    owner, repository, _, number = address.split("/")[-4:]
    return f"{owner}_{repository}_{number}.txt"


def judge(report, findings):
    """Yield each question that applies to a report, and whether it came out well. The first label is the best."""
    causes = report["causes"].split()
    first = findings[0] if findings else None
    if report["text_decides"] == "yes":
        yield "the right cause comes first", bool(first) and first.cause in causes
        if report["culprit"]:
            named = without_build(first.culprit or "") if first else None
            yield "the culprit is the package to change", named == without_build(report["culprit"])
    if causes[0] in OWN_BUGS:
        blames = [found for found in findings if found.cause not in OWN_BUGS and found.confidence != "possible"]
        yield "an own bug is not blamed on the stack", not blames


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--misses", action="store_true", help="list the reports that came out badly")
    parser.add_argument("--without", choices=LAYERS, action="append", default=[], help="switch a layer off")
    options = parser.parse_args()
    for layer in options.without:
        function, nothing = LAYERS[layer]
        mock.patch(f"pytest_gpucompat.diagnosis.{function}", return_value=nothing).start()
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
                    got = [f"{found.cause} ({found.confidence.value}, {found.culprit})" for found in findings]
                    print(f"  {report['address']}: wanted {report['causes']} ({report['culprit']}), got {got}")
        print(f"{name}: {len(present)} reports")
        for question, answers in results.items():
            print(f"  {question}: {sum(answers)} of {len(answers)}")


if __name__ == "__main__":
    main()
