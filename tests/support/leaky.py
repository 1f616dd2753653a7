"""A project's tests, of which exactly those named test_leak_* keep memory. DEVICE is put in front of them."""

import re

SUITE = """
import functools, pytest, torch

KEPT = {}

def mib(count):
    return torch.ones(count << 18, device=DEVICE)

@pytest.fixture(scope="session")
def model():
    return torch.nn.Linear(512, 512).to(DEVICE)

@pytest.fixture(scope="class")
def big():
    return mib(64)

@pytest.fixture
def own():
    return mib(8)

@functools.lru_cache(None)
def table():
    return mib(2)

def test_own_fixture(own): pass
def test_gradients_of_a_shared_model(model): model(mib(1).view(-1, 512)).sum().backward()
def test_cache(): table()

def test_cycle():
    circle = [mib(4)]
    circle.append(circle)

@pytest.mark.xfail
def test_failure():
    held = mib(16)
    assert False

def test_leak_after_a_failure(): KEPT["a"] = mib(16)
def test_replacing_a_leak(): KEPT["a"] = mib(16)
def test_leak_of_a_fixture(own): KEPT["b"] = own[:1]

class TestWider:
    def test_first(self, big): pass
    def test_leak_while_a_fixture_goes(self, big): KEPT["c"] = mib(32)

def test_peak(): mib(256)
"""
LEAKS = {
    "test_leak_after_a_failure": "16.0 MiB",
    "test_leak_of_a_fixture": "8.0 MiB",
    "test_leak_while_a_fixture_goes": "32.0 MiB",
}


def leaks_in(output):
    """From the errors' own sections: pytest 7.0 leaves their text out of the short summary."""
    sections = re.split(r"^_+ ERROR at \w+ of (\S+) _+$", output, flags=re.MULTILINE)
    names, texts = sections[1::2], sections[2::2]
    return {name.rpartition(".")[2]: re.search(r"kept (\S+ \S+)", text)[1] for name, text in zip(names, texts)}
