"""A Triton launch is held to an interpretation of its source. Without a GPU, plain torch stands in for the launch."""

import functools

import pytest

from pytest_gpucompat.verify.events import CallJudged


@pytest.fixture
def kernels(torch):
    pytest.importorskip("triton", "3.0")
    from support import triton_kernels

    return triton_kernels


@pytest.fixture
def launch_as(torch, kernels, monkeypatch):
    """Have every launch call `device(arguments)`, with the arguments by name."""
    from pytest_gpucompat.verify.child.patches import hooking, triton_launch, unseen_work

    def launch_as(device):
        def run(kernel, *args, grid, warmup, **kwargs):
            with torch._C._DisableTorchDispatch():
                device({**dict(zip(kernel.arg_names, args)), **kwargs, "grid": grid})

        def timed(*args, **kwargs):
            return unseen_work.run_unseen(unseen_work._triton_launch(args), run, args, kwargs)

        triton_launch.watch_launches()
        hooked = hooking.with_hook(triton_launch.observed_launch, timed)
        monkeypatch.setattr(type(kernels.softmax_kernel), "run", hooked)

    return launch_as


def reasons(block):
    return [event.unverified for event in block.log.of_type(CallJudged) if event.call.kind == "triton"]


def attention(x):
    keys = x[:, :32]
    scores = (keys @ keys.T * 0.05).exp2().tril()
    return scores / scores.sum(1, keepdim=True) @ keys


def scan(x):
    values = x[:, :64]
    states = [values[:, 0]]
    for column in values.T[1:]:
        states.append(states[-1] * column.sigmoid() + column)
    return x.new_tensor([state.tolist() for state in states]).T + values.cumsum(1) + values.sort().values


EXPECTED = {
    "softmax": lambda x: x.softmax(1),
    "matmul": lambda x: x @ x.T,
    "attention": attention,
    "column_sums": lambda x: x.sum(0),
    "scan": scan,
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("factor", [1, 1.03])
def test_a_launch_must_compute_what_its_source_says(torch, verified, kernels, launch_as, name, dtype, factor):
    x = torch.rand(3 if name == "scan" else 35, 70).to(getattr(torch, dtype))

    def device(arguments):
        arguments["out"].copy_(EXPECTED[name](x.double()) * factor)
        if name == "scan":  # Triton's division rounds towards zero.
            arguments["places"].copy_(x[:, :64].argmax(1) + torch.arange(len(x)) // 3)

    launch_as(device)
    with verified() as block:
        getattr(kernels, name)(x)
    assert reasons(block) == [None]
    assert [found.culprit for found in block.findings] == [f"triton.{name}_kernel"] * (factor != 1)


def test_a_fault_under_one_configuration_comes_with_one_that_is_right(torch, verified, kernels, launch_as):
    def device(arguments):
        arguments["out"].copy_(arguments["x"].softmax(1))
        if arguments["num_warps"] == 4:
            arguments["out"][-1, -1] = 0

    launch_as(device)
    x = torch.randn(100, 8)
    with verified() as block:
        for warps in (2, 4):
            kernels.softmax(x, num_warps=warps)
    (found,) = block.findings
    assert found.fix_verified and "num_warps=2" in found.fix
    assert "in program [99, 0, 0]" in str(found.evidence) and "triton_kernels.py:" in str(found.evidence)


@pytest.mark.parametrize("wide", [True, False])
@pytest.mark.parametrize("stride", [2**30, 2**31 - 1])
def test_an_offset_that_overflows_32_bits_is_found(torch, verified, kernels, launch_as, wide, stride):
    launch_as(lambda arguments: arguments["out"].fill_(1))
    x = torch.empty_strided([3, 1], [stride, 1], dtype=torch.int8).fill_(1)  # Only three pages are ever touched.
    with verified() as block:
        kernels.row_starts(x, wide)
    assert block.has_failed != wide
    assert wide or f"the offset {2 * stride:,} into x overflows" in str(block.findings[0].evidence)


@pytest.mark.parametrize(
    ("name", "reason"), [("scatter_with_repeats", "same addresses"), ("sum_under_a_lock", "order")]
)
def test_programs_that_share_memory_are_no_alarm_and_no_pass(torch, verified, kernels, launch_as, name, reason):
    launch_as(lambda arguments: arguments["out"].view(-1, 32)[:5].copy_(arguments["x"][5, :32]))
    with verified() as block:
        getattr(kernels, name)(torch.randn(12, 32))
    assert not block.has_found_faults and reason in reasons(block)[0]


@pytest.mark.parametrize("factor", [1, 1.03])
def test_atomic_sums_over_a_large_grid_are_tried_on_a_small_one(torch, verified, kernels, launch_as, factor):
    launch_as(lambda arguments: arguments["out"].add_(arguments["x"][: arguments["grid"][0]].sum(0) * factor))
    with verified() as block:
        sums = kernels.column_sums(x := torch.randn(50_000, 8))
    assert reasons(block) == [None] and block.has_failed == (factor != 1)
    assert torch.equal(sums, x.sum(0) * factor)


def test_random_numbers_follow_the_published_philox_vector(torch, kernels):
    import triton.language as tl

    from pytest_gpucompat.verify.triton_kernels import blocks, interpreter, language, memory

    program = language.GridProgram((0, 0, 0), (1, 1, 1), memory.ProgramMemory())
    philox = functools.partial(interpreter.run_function, tl.philox, program, float("inf"))
    words = philox(0, *[blocks.as_block(0, tl.uint32)] * 4)
    assert list(map(int, words)) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.slow
@pytest.mark.parametrize("style", ["function", "operator"])
@pytest.mark.parametrize("fault", [None, "lost write", "miscompile"])
def test_a_kernel_inside_compiled_code(torch, verified, kernels, launch_as, monkeypatch, style, fault):
    from torch._higher_order_ops import triton_kernel_wrap

    factor = 1.1 if fault == "miscompile" else 1.0
    launch_as(lambda given: given["out"].detach().copy_(given["x"].detach() * given["factor"] * factor))
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    # Without a GPU, torch cannot read from the kernel what it writes to.
    written = [] if fault == "lost write" else ["out"]
    monkeypatch.setattr(triton_kernel_wrap, "get_mutated_tensors", lambda *arguments, **keywords: written)
    tripled = kernels.Tripled.apply if style == "function" else kernels.tripled_by_an_operator()
    x = torch.randn(300, requires_grad=True)
    torch.compiler.reset()
    with verified() as block:
        torch.compile(lambda x: tripled(x.sin()).cos(), backend="aot_eager", fullgraph=True)(x).sum().backward()
    regions = [event.unverified for event in block.log.judged if event.call.kind == "compiled"]
    assert not [name for name in block.rows[0].details["operators"]["unverified"] if name.startswith("triton.")]
    assert set(regions) == {None} and len(regions) == (1 if fault == "lost write" else 2)
    culprits = {None: [], "lost write": ["torch.compile(<lambda>)"], "miscompile": ["triton.scale_kernel"]}
    assert [found.culprit for found in block.findings if found.is_error] == culprits[fault]
