"""`reference_for`: a function, a class or an operator is compared with its reference on the program's own calls."""

import sys
import textwrap

import pytest

from pytest_gpucompat import reference_for
from pytest_gpucompat.verify import references
from pytest_gpucompat.verify.events import CallJudged

KERNELS = """
    import torch

    FORWARD = BACKWARD = 1.0

    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x.sigmoid() @ weight * FORWARD

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            opened = x.sigmoid()
            return gradient @ weight.T * opened * (1 - opened) * BACKWARD, opened.T @ gradient

    applied = Gate.apply

    def gate(x, weight, unused=None):
        return applied(x * 1, weight).view(len(x), -1)

    class Layer(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.weight = weight

        def forward(self, x):
            return applied(x, self.weight)

    def scale_in_place(x, other):
        x.mul_(2 * FORWARD)
        other.mul_(BACKWARD)

    def leaky(x, weight):
        global kept
        kept = x.sigmoid()
        return kept @ weight

    def both(x, weight):
        opened = x.sigmoid()
        return opened, opened @ weight
"""


@pytest.fixture
def write(torch, tmp_path, monkeypatch):
    """Write the module `my_kernels`. It and the references are forgotten after the test."""
    before = dict(references.registered)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_kernels.py").write_text(textwrap.dedent(KERNELS))
    yield
    sys.modules.pop("my_kernels", None)
    for name, reference in list(references.registered.items()):
        if not reference.is_built_in and name not in before:
            del references.registered[name]


@pytest.fixture
def kernels(write):
    import my_kernels

    return my_kernels


def plain_gate(x, weight):
    return x.sigmoid() @ weight


def inputs(torch, dtype="float32"):
    return [torch.nn.Parameter(torch.randn(24, 24).to(getattr(torch, dtype))) for _ in range(2)]


def judged(block):
    """Return the reason for which each function's call was not compared, or None."""
    events = [event for event in block.log.of_type(CallJudged) if event.call.kind == "function"]
    return {event.call.name.rpartition(".")[2]: event.unverified for event in events}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["Gate", "applied", "gate"])
@pytest.mark.parametrize("fault", [None, "FORWARD", "BACKWARD"])
def test_results_and_gradients_are_compared_through_earlier_aliases(torch, verified, kernels, name, dtype, fault):
    reference_for(f"my_kernels.{name}")(plain_gate)
    alias = kernels.gate
    if fault:
        setattr(kernels, fault, 1.001 if dtype == "float32" else 1.06)
    with verified() as block:
        alias(*inputs(torch, dtype)).square().sum().backward()
    assert judged(block) == {name: None, f"{name} backward": None}
    assert [found.culprit for found in block.findings] == [f"my_kernels.{name}"] * bool(fault)
    assert not fault or ("the gradient of x" in str(block.findings[0].evidence)) == (fault == "BACKWARD")


def test_a_module_that_is_imported_later_is_found_and_left_as_it_was(torch, verified, write):
    reference_for("my_kernels.gate")(plain_gate)
    with verified() as block:
        from my_kernels import gate

        gate(*inputs(torch), unused=None)
    assert judged(block) == {"gate": None}
    assert gate.__code__.co_filename.endswith("my_kernels.py") and not vars(gate)


@pytest.mark.parametrize("name", ["Layer", "Layer.forward"])
def test_a_method_is_compared_with_the_gradients_of_its_parameters(torch, verified, kernels, name):
    reference_for(f"my_kernels.{name}")(
        lambda self, x: plain_gate(x, self.weight.detach() + (self.weight - self.weight.detach()) * 2)
    )
    x, weight = inputs(torch)
    with verified() as block:
        kernels.Layer(weight)(x).sum().backward()
    assert "the gradient of self.weight" in str(block.findings[0].evidence)


@pytest.mark.parametrize("name", ["torch.ops.my_ops.scaled", "my_ops::scaled", "my_kernels.scaled"])
@pytest.mark.parametrize(("forward", "backward"), [(3, 3), (21, 3), (3, 2)])
def test_an_operator_is_compared_with_its_gradients(torch, verified, kernels, name, forward, backward):
    namespace = f"my_ops_{len(name)}_{forward}_{backward}"  # An operator cannot be undefined.

    @torch.library.custom_op(f"{namespace}::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * forward

    scaled.register_autograd(lambda ctx, gradient: gradient * backward)
    kernels.scaled = scaled
    reference_for(name.replace("my_ops", namespace))(lambda x: x * 3)
    with verified() as block:
        getattr(torch.ops, namespace).scaled(inputs(torch)[0]).sum().backward()
    assert judged(block) == {"scaled": None, "scaled backward": None}
    assert block.has_failed == ((forward, backward) != (3, 3))


@pytest.mark.parametrize("reference", [lambda x, other: x.mul_(2), lambda x, other: x * 2])
@pytest.mark.parametrize(("fault", "named"), [(None, None), ("FORWARD", "x"), ("BACKWARD", "other")])
def test_inputs_must_end_up_as_the_reference_leaves_them(torch, verified, kernels, reference, fault, named):
    reference_for("my_kernels.scale_in_place")(reference)
    if fault:
        setattr(kernels, fault, 1.01)
    with verified() as block:
        kernels.scale_in_place(*torch.randn(2, 9).unbind())
    assert judged(block) == {"scale_in_place": None} and block.has_failed == bool(fault)
    assert not fault or f"{named} after the call" in str(block.findings[0].evidence)


def test_an_input_can_be_declared_as_scratch_space(torch, verified, kernels):
    reference_for("my_kernels.scale_in_place", overwrites=["other"])(lambda x, other: x.mul_(2))
    kernels.BACKWARD = 0
    with verified() as block:
        kernels.scale_in_place(*torch.randn(2, 9).unbind())
    assert judged(block) == {"scale_in_place": None} and not block.has_failed


def test_unusual_backward_passes_are_no_alarm(torch, verified, kernels):
    reference_for("my_kernels.leaky")(plain_gate)
    reference_for("my_kernels.gate")(lambda x, weight: x.float().sigmoid() @ weight)
    reference_for("my_kernels.both")(lambda x, weight: (x.sigmoid(), plain_gate(x, weight)))
    x, weight = inputs(torch)
    with verified() as block:
        (kernels.leaky(x, weight).sum() + kernels.kept.sum()).backward()
        kernels.gate(x[:2], weight).relu_().sum().backward()
        kernels.gate(x, x).sum().backward()
        torch.autograd.grad(kernels.gate(x[:4], weight).sum(), x, create_graph=True)[0].sum().backward()
        sum(result.square().sum() for result in kernels.both(x, weight)).backward()
    assert not block.findings
    assert judged(block)["gate backward"] is judged(block)["both backward"] is None
    assert "leaky backward" not in judged(block)


def test_the_noise_keeps_probabilities_and_indexes_in_range(torch, verified, kernels):
    def loss(chances, table):
        places = (chances * (len(table) - 1)).long()
        return torch.nn.functional.binary_cross_entropy(chances, chances.round()) + table[places]

    kernels.loss = lambda chances, table: loss(chances.double(), table).bfloat16()
    reference_for("my_kernels.loss")(loss)
    with verified() as block:
        kernels.loss(torch.tensor([0, 1, 1, 0.75] * 20).bfloat16(), torch.ones(1025))
    assert judged(block) == {"loss": None} and not block.findings


def test_a_function_with_a_reference_still_compiles_whole(torch, verified, kernels):
    reference_for("my_kernels.gate")(plain_gate)
    x, weight = inputs(torch)
    with verified() as block:
        result = torch.compile(kernels.gate, backend="eager", fullgraph=True)(x, weight)
    assert not block.findings and torch.equal(result, plain_gate(x, weight))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_compiler_is_suspected_only_of_a_call_that_it_saw(torch, verified, kernels, monkeypatch, is_compiled):
    def forward(context, x, weight):
        torch._dynamo.graph_break()
        return plain_gate(x, weight) * 2

    monkeypatch.setattr(kernels.Gate, "forward", staticmethod(forward))
    reference_for("my_kernels.Gate")(plain_gate)
    with verified() as block:
        torch.compile(lambda *args: kernels.Gate.apply(*args), backend="eager", disable=not is_compiled)(*inputs(torch))
    (found,) = block.findings
    assert ("torch.compiler.disable" in found.fix) == is_compiled


def test_the_program_computes_the_same_bits(torch, verified, kernels):
    def train():
        torch.manual_seed(1)
        x, weight = inputs(torch)
        with torch.autocast("cpu"):
            result = kernels.leaky(x, weight)
        result.sum().backward()
        return result, x.grad, weight.grad, torch.rand(1)

    reference_for("my_kernels.leaky")(plain_gate)
    usual = train()
    with verified() as block:
        watched = train()
    assert judged(block) == {"leaky": None, "leaky backward": None} and not block.findings
    assert all(map(torch.equal, usual, watched))


@pytest.mark.parametrize(
    ("name", "reference", "message"),
    [
        ("my_kernels.gaet", plain_gate, "my_kernels has no gaet"),
        ("my_kernel.gate", plain_gate, "there is no module my_kernel"),
        ("torch.ops.my_ops.nothing", plain_gate, "there is no operator"),
        ("my_kernels.FORWARD", plain_gate, "it is a float"),
        ("my_kernels.gate", lambda x, weight: 1 / 0, "it raised ZeroDivisionError"),
        ("my_kernels.gate", lambda x: x, "it raised TypeError"),
        ("my_kernels.gate", lambda x, weight: None, "it returned no tensor"),
        (
            "my_kernels.gate",
            lambda x, weight: sys.modules["my_kernels"].gate(x, weight),
            "calls my_kernels.gate itself",
        ),
    ],
)
def test_a_reference_that_cannot_be_used_fails_the_run(torch, verified, kernels, name, reference, message):
    reference_for(name)(reference)
    with verified() as block:
        kernels.gate(*inputs(torch))
    assert block.has_failed and block.findings[0].cause == "bad-reference"
    assert message in block.findings[0].evidence[0]


@pytest.mark.parametrize("name", ["gate", "my kernels.gate", plain_gate])
def test_a_name_must_be_a_full_one(name):
    with pytest.raises((TypeError, ValueError), match="reference_for takes"):
        reference_for(name)


def test_a_file_of_references_reaches_a_script_and_its_spawned_ranks(torch, project):
    project.write(
        "references.py",
        """
        from pytest_gpucompat import reference_for

        @reference_for("train.double")
        def double(x):
            return x + x
        """,
    )
    project.write(
        "train.py",
        """
        import torch

        def double(x):
            return x * 2.1

        def work(rank):
            double(torch.randn(8))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
        """,
    )
    run = project.cli("verify", "--references", "references.py", "--report", "report.json", "train.py")
    assert run.code == 1 and run.report["checks"][0]["findings"][0]["culprit"] == "train.double"
