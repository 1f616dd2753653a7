"""Print docs/causes.md from the catalogue: python docs/generate_causes.py > docs/causes.md"""

from pytest_gpucompat.model.causes import causes
from pytest_gpucompat.model.words import Blame, Confidence

HEADINGS = {
    Blame.HOST: "For whoever runs the machine (`blame: host`)",
    Blame.IMAGE: "For whoever builds the environment (`blame: environment`, or `image` in JSON)",
    Blame.PROJECT: "For whoever writes the code (`blame: project`)",
    None: "Other causes",
}
INTRODUCTION = """\
<!-- Generated from pytest_gpucompat/model/causes/ by: python docs/generate_causes.py > docs/causes.md -->

# Causes

A failed check names a cause, such as `driver-too-old`. Look it up here to see what it means and how to fix it.
To find the cause of an error in a log of your own, run `gpucompat explain job.log`.

[Diagnosis](diagnosis.md) says how a cause is chosen. Each cause's file in `pytest_gpucompat/model/causes/` lists all
its error texts, and where some of them were read. The others come from public reports or from memory, and have not all
been compared with the code that raises them."""


def example(cause):
    """Return the first error text that decides the cause and has no wildcard, or None."""
    for errors in cause.errors:
        for text in errors.texts:
            if errors.confidence != Confidence.POSSIBLE and "*" not in text and " ... " not in text:
                return text
    return None


def section(cause):
    meaning = cause.meaning
    if text := example(cause):
        meaning += f" Example: `{text}`."
    return f"### {cause.id}\n\n{meaning}\n\n**Fix:** {cause.fix}"


def page():
    parts = [INTRODUCTION]
    for blame, heading in HEADINGS.items():
        parts.append(f"## {heading}")
        parts += [section(cause) for cause in causes().values() if cause.blame == blame]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
