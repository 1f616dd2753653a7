"""Our -k against pytest's own."""

import pytest
from _pytest.mark import KeywordMatcher
from _pytest.mark.expression import Expression
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_gpucompat.options import OptionError
from pytest_gpucompat.run.selection import parse_keywords

NAMES = ["inverse-cpu-float32-single", "import-Pillow", "binary-nvidia.dali+x", "nccl-cuda-all_reduce"]
WORDS = "inverse INV cpu-float pillow a.dali+ l_r GPU compat gpucompat::inverse None True é a[0] a/b a\\b no".split()
PIECES = st.sampled_from([*WORDS, *"and or not AND ( ) ( ) = , ' > *".split(), " ", " ", "\t", "\n"])
WELL_FORMED = st.recursive(
    st.sampled_from(WORDS),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} and {}", "{} or {}", "not {}", "({})", "not({})or({})"]), inner, inner
    ),
)


def by_pytest(text):
    if not text.lstrip():
        return NAMES
    try:
        expression = Expression.compile(text.lstrip())
    except Exception:  # Its type differs between versions of pytest.
        return "refused"
    return [name for name in NAMES if expression.evaluate(KeywordMatcher({"gpucompat", name}))]


def by_us(text):
    try:
        return list(filter(parse_keywords(text), NAMES))
    except OptionError:
        return "refused"


@settings(max_examples=400)
@given(WELL_FORMED | st.builds(str.join, st.sampled_from(["", " "]), st.lists(PIECES, max_size=6)))
@example("inverse or pillow and nothing")
@example("not inverse and cuda")
def test_an_expression_means_what_it_does_to_pytest(text):
    assert by_us(text) == by_pytest(text)


@pytest.mark.parametrize("text, words", [("a and", "column 6: expected a word"), ("(" * 5000, "levels of nesting")])
def test_a_bad_expression_is_explained(text, words):
    with pytest.raises(OptionError, match=words):
        parse_keywords(text)
