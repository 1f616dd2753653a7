"""Faults that come after a call's first comparison, and steps that `--overhead` leaves alone."""

import contextlib

import pytest
from support.held_calls import hold_calls
from support.stack import needs

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["at once", "held"])
def is_held(request, torch, monkeypatch):
    if request.param == "held":
        hold_calls(monkeypatch)
    return request.param == "held"


@pytest.fixture
def change_products(torch, replace_kernel):
    """Pass each float32 product through a function, with the number of its call."""

    def change_products(change):
        calls = []

        def mm(left, right):
            product = torch.bmm(left[None], right[None])[0].clone()
            if left.dtype == torch.float32:
                calls.append(None)
                change(product, len(calls))
            return product

        replace_kernel("mm", mm)

    return change_products


def flip_a_bit(torch, product, bit):
    product.view(torch.int32)[1, 2] ^= 1 << bit


@pytest.mark.parametrize(("bit", "bad_run"), [(23, 1), (30, 1), (26, 2)])
def test_one_flipped_bit_is_a_fault_that_does_not_repeat(torch, verified, change_products, is_held, bit, bad_run):
    runs = []
    change_products(lambda product, call: runs and runs.pop(0) == bad_run and flip_a_bit(torch, product, bit))
    weight = torch.randn(8, 8, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.01)
    with verified() as block:
        for step in range(1, 13):
            runs += [1, 2] * (step == 11)
            (torch.randn(8, 8) @ weight).relu_().mean().backward()
            optimizer.step()
    (found,) = block.findings
    assert (found.cause, found.culprit, block.rows[0].intermittent) == ("wrong-result", "aten.mm", True)
    text = "\n".join(found.evidence)
    assert "result[1, 2]" in text and "in step 11, on cpu" in text and "points at the hardware" in text
    assert ("the program's own was right" in text) == (bad_run == 2)


def test_a_product_that_is_wrong_in_both_runs(torch, verified, change_products, is_held):
    """A small error needs the checksum, which a held call does not get."""
    is_wrong = []
    change_products(lambda product, call: is_wrong and product[1, 2].add_(1e6 if is_held else 0.01))
    with verified() as block:
        for step in range(1, 12):
            is_wrong += [True] * (step == 11)
            torch.randn(8, 8) @ torch.randn(8, 8)
    (found,) = block.findings
    assert found.culprit == "aten.mm" and "it is wrong again when repeated" in found.evidence


def test_a_kernel_whose_runs_differ_by_rounding_is_no_alarm(torch, verified, change_products, is_held):
    change_products(lambda product, call: product.mul_(1 + 1e-7 * (call % 3)))
    with verified() as block:
        for _ in range(30):
            torch.randn(8, 8) @ torch.randn(8, 8)
    assert (block.rows[0].outcome, block.findings) == ("passed", [])


@pytest.mark.parametrize("bad_call", [None, 25])
def test_tensors_that_are_overwritten_unseen_or_freed(torch, verified, change_products, monkeypatch, bad_call):
    hold_calls(monkeypatch)
    change_products(lambda product, call: call == bad_call and product.add_(1))
    with verified() as block:
        for _ in range(20):
            left, right = torch.randn(8, 8), torch.randn(8, 8)
            (left @ right).numpy()[:] = float("nan")
            left.numpy()[:] = 7
            right.untyped_storage().resize_(0)
    assert [found.cause for found in block.findings] == ["wrong-result"] * bool(bad_call)


def test_another_threads_write_to_an_input_is_no_alarm(torch, verified, change_products):
    import threading

    weight = torch.randn(8, 8)

    def update_meanwhile(product, call):
        if call > 10:
            thread = threading.Thread(target=weight.add_, args=[1.0])
            thread.start()
            thread.join()

    change_products(update_meanwhile)
    with verified() as block:
        for _ in range(20):
            torch.randn(8, 8) @ weight
    assert block.findings == []


def test_other_calls_are_compared_again_at_growing_intervals(torch, verified, replace_kernel):
    programs, references = [], []

    def cosh(x):
        (programs if x.dtype == torch.float32 else references).append(len(programs))
        return (x.exp() + (-x).exp()) * (0.51 if len(programs) > 40 and x.dtype == torch.float32 else 0.5)

    replace_kernel("cosh", cosh)
    x = torch.randn(4)
    with verified() as block:
        for _ in range(100):
            x.cosh()
    # The first call is made once more, in memory full of NaN.
    assert [count - 1 for count in sorted(set(references))[1:5]] == [8, 16, 32, 64]
    (found,) = block.findings
    assert found.culprit == "aten.cosh" and "it is wrong again when repeated" in found.evidence


@pytest.mark.parametrize("odd", ["shape", "strides", "offset"])
def test_a_foreach_call_with_one_odd_member_is_compared_as_a_new_one(torch, verified, monkeypatch, odd):
    hold_calls(monkeypatch)
    usual = [torch.rand(4, 4) for _ in range(3)]
    members = {"shape": torch.rand(4, 5), "strides": torch.rand(4, 4).t(), "offset": torch.rand(17)[1:].view(4, 4)}
    with verified() as block:
        for _ in range(4):
            torch._foreach_sqrt(usual)
        torch._foreach_sqrt([usual[0], members[odd], usual[2]])
    tally = block.rows[0].details["operators"]
    assert (tally["calls"], tally["distinct"]) == (5, 2)


def test_shapes_that_never_end_take_bounded_room(torch, verified, monkeypatch):
    from pytest_gpucompat.verify.child import distinct

    monkeypatch.setattr(distinct, "_MOST_DISTINCT_CALLS", 5)
    x = torch.rand(30)
    with verified() as block:
        for length in range(1, 30):
            x[:length].exp()
    tally = block.rows[0].details["operators"]
    assert (tally["calls"], tally["distinct"]) == (29, 5) and "further shapes" in tally["unverified"]


@pytest.mark.parametrize(("percent", "watched_seconds"), [(2, 3.0), (2, 30.0), (10, 1.5)])
def test_the_watched_steps_cost_no_more_than_was_allowed(torch, percent, watched_seconds):
    from pytest_gpucompat.verify.child.pace import StepBudget

    budget, now, is_watched, steps = StepBudget(percent), 0.0, True, 20_000
    for step in range(1, steps + 1):
        now += watched_seconds if is_watched else 1.0
        is_watched = budget.step_ended(step, now)
    first_steps = 3 * (watched_seconds - 1)
    assert percent / 3 < 100 * (now - first_steps - steps) / steps < percent


@contextlib.contextmanager
def watched_with_overhead():
    from pytest_gpucompat.verify.child.watching import ProcessWatch
    from pytest_gpucompat.verify.directory import VerifyOptions
    from pytest_gpucompat.verify.event_log import EventLog
    from pytest_gpucompat.verify.supervising.peers import Peers

    log = EventLog()
    with Peers().directory(VerifyOptions(("cpu",), overhead=20.0)) as directory:
        watch = ProcessWatch(directory)
        watch.start()
        try:
            yield log
        finally:
            watch.stop()
        log.read(directory)


def train(torch, steps, bad_steps=()):
    """Return the steps in which a mode was set, and the weights."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    watched = []
    for step in range(1, steps + 1):
        watched += [step] * torch._C._len_torch_dispatch_stack()
        targets = (torch.rand(4) - (2.0 if step in bad_steps else 0.0)).sqrt()
        (model(torch.randn(4)) - targets).square().sum().backward()
        optimizer.step()
    return watched, model.weight


def test_most_steps_have_no_mode_and_the_weights_are_the_same(torch):
    _, expected = train(torch, 40)
    with watched_with_overhead() as log:
        watched, weights = train(torch, 40)
    assert watched[:4] == [1, 2, 3, 21] and len(watched) < 10
    assert torch.equal(weights, expected) and not log.failures
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize(("bad_steps", "culprit"), [([9], None), (range(9, 99), "aten.sqrt")])
def test_a_nan_in_an_unwatched_step_is_noticed_and_traced_if_it_comes_again(torch, bad_steps, culprit):
    with watched_with_overhead() as log:
        train(torch, 15, bad_steps)
    (fault,) = log.failures
    assert (fault.cause, fault.culprit) == ("non-finite", culprit)
    assert "first Linear.weight, in step 9" in " ".join(fault.evidence)


@needs("torch>=2.4")
@pytest.mark.slow
def test_the_command_says_how_many_steps_were_watched_and_notices_a_late_nan(project):
    program = """
        import torch

        def main():
            model = torch.nn.Linear(4, 4)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for step in range(1, 901):
                optimizer.zero_grad()
                (model(torch.rand(4)).square() + (-9 if step == 900 else 1)).sqrt().sum().backward()
                optimizer.step()

        main()
    """
    project.write("train.py", program)
    result = project.cli("verify", "--device=cpu", "--overhead=2", "--report=report.json", "train.py")
    found, details = result.finding("verify-train.py"), result.report["checks"][0]["details"]
    assert (result.code, found["cause"]) == (1, "non-finite") and "step 900" in " ".join(found["evidence"])
    assert details["steps"] == 900 and 3 < details["watched_steps"] < 90
