"""Compiled code is held to eager code. Most faults are put into a backend that needs no C++ compiler."""

import copy
import runpy

import pytest
from support.stack import MATRIX

from pytest_gpucompat.verify.compiled.schedule import RegionSchedule

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler(torch):
    if not MATRIX.satisfies("torch>=2.8"):
        pytest.skip("needs torch 2.8")
    torch.compiler.reset()


def replacing(old, new, direction="forward"):
    """Return a backend that puts one operator, or a function, in the place of another."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def spoil(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=old):
            node.target = new
        graph.recompile()
        return make_boxed_func(graph.forward)

    def leave(graph, inputs):
        return make_boxed_func(graph.forward)

    if direction == "forward":
        return aot_autograd(fw_compiler=spoil, bw_compiler=leave)
    return aot_autograd(fw_compiler=leave, bw_compiler=spoil)


def compared(block):
    """List, for each region and direction, why it was not compared, or None."""
    return [event.unverified for event in block.log.judged if event.call.kind == "compiled"]


def only_fault(block):
    (found,) = [found for found in block.findings if found.is_error]
    assert found.cause == "wrong-result"
    return found, "\n".join(found.evidence)


def test_a_wrong_output_names_its_line_and_gets_a_proved_fix_and_a_script(torch, verified, tmp_path):
    def wave(x):
        return x.sin() * 2

    with verified() as block:
        torch.compile(wave, backend=replacing(torch.ops.aten.sin.default, torch.ops.aten.tanh.default))(torch.randn(9))
    found, evidence = only_fault(block)
    assert found.culprit == "torch.compile(wave)"
    assert "return x.sin() * 2" in evidence
    assert found.fix_verified and "backend='aot_eager'" in found.fix
    (script,) = tmp_path.rglob("repro_*.py")
    assert "gpucompat" not in script.read_text()


def test_a_fix_is_proved_for_a_graph_that_dynamo_cannot_trace_again(torch, verified):
    def wave(x):
        return x.sin() * torch.func.grad(lambda y: y.square().sum())(x)

    backend = replacing(torch.ops.aten.sin.default, torch.ops.aten.tanh.default)
    with verified() as block:
        torch.compile(wave, backend=backend, fullgraph=True)(torch.randn(9))
    found, _ = only_fault(block)
    assert found.fix_verified and "backend='aot_eager'" in found.fix


def test_a_checkpointed_region_of_a_custom_backend_is_compared(torch, verified):
    from torch.utils.checkpoint import checkpoint

    def wave(x):
        return checkpoint(lambda y: y.sin(), x, use_reentrant=False)

    with verified() as block:
        torch.compile(wave, backend=replacing(torch.ops.aten.sin.default, torch.ops.aten.tanh.default))(torch.randn(9))
    assert only_fault(block)[0].culprit == "torch.compile(wave)"


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_state_and_weights_of_a_compiled_optimizer_are_compared(torch, verified, is_wrong):
    weight = torch.nn.Parameter(torch.randn(9))
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9, foreach=False)
    add, sub = torch.ops.aten.add.Tensor, torch.ops.aten.sub.Tensor
    step = torch.compile(optimizer.step, backend=replacing(add, sub if is_wrong else add))
    with verified() as block:
        for _ in range(2):
            weight.grad = torch.randn(9)
            step()
    assert block.has_failed == is_wrong and set(compared(block)) == {None}


def test_a_wrong_gradient_is_found_in_the_programs_own_backward_pass(torch, verified):
    backend = replacing(torch.ops.aten.cos.default, torch.ops.aten.sin.default, "backward")
    weight = torch.randn(5, requires_grad=True)
    with verified() as block:
        torch.compile(lambda weight: weight.sin().view(5, 1), backend=backend)(weight).sum().backward()
    found, evidence = only_fault(block)
    assert "the gradient of weight" in evidence
    assert found.fix_verified


@pytest.mark.parametrize(
    "code, words",
    [
        (lambda x: (x + 1,), "the updated input x"),
        (lambda x: (x.add_(1),), "shares its memory with the input x"),
        (lambda x: (x.add_(1).double(),), "is float64[4], where eager code gives float32[4]"),
        (lambda x: (x.add_(1) / 0 * 0,), "is nan"),
    ],
)
def test_writes_aliases_types_and_nans_are_held_to_eager_code(torch, verified, code, words):
    with verified() as block:
        torch.compile(lambda x: x.add_(1).clone(), backend=lambda graph, inputs: code)(torch.randn(4))
    assert words in only_fault(block)[1]


def test_a_stale_guard_is_found_without_running_the_function_twice(torch, verified):
    calls = []

    class RegionSchedule:
        rate = 2

    def scale(x):
        calls.append(1)
        return x * RegionSchedule.rate

    def no_guards(guards):
        return [False] * len(guards)

    compiled = torch.compile(scale, backend="aot_eager", options={"guard_filter_fn": no_guards})
    with verified() as block:
        compiled(torch.randn(3))
        compiled(torch.randn(3))
        RegionSchedule.rate = 3
        compiled(torch.randn(3))
    found, evidence = only_fault(block)
    assert "guards" in evidence and "Schedule.rate (from 2 to 3)" in evidence
    assert found.fix_verified
    assert len(calls) <= 3


def test_a_stale_guard_on_a_method_of_torchs_own(torch, verified):
    def combining(method):
        return lambda x: method(x, x)

    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    with verified() as block:
        for method in (torch.Tensor.add, torch.Tensor.mul):
            torch.compile(combining(method), backend="aot_eager", options=options)(torch.randn(3))
    assert "what changed is method" in only_fault(block)[1]


def test_a_layer_that_is_unfrozen_late_behind_a_stale_guard(torch, verified):
    def no_guards(guards):
        return [False] * len(guards)

    frozen, trained = torch.randn(3), torch.randn(3, requires_grad=True)
    compiled = torch.compile(lambda a, b: (a * b).sum(), backend="aot_eager", options={"guard_filter_fn": no_guards})
    with verified() as block:
        for step in range(20):
            compiled(frozen.requires_grad_(step == 19), trained).backward()
    found, evidence = only_fault(block)
    assert "what changed is requires_grad of a" in evidence and found.fix_verified


def test_an_output_that_is_cut_off_from_its_inputs_is_wrong(torch, verified):
    def cuts_the_history(graph, inputs):
        return lambda *args: [output.detach().requires_grad_() for output in graph(*args)]

    with verified() as block:
        torch.compile(lambda x: x.sin(), backend=cuts_the_history)(torch.randn(4, requires_grad=True))
    assert "output 0 has no gradient, where eager code gives it one" in only_fault(block)[1]


@pytest.mark.parametrize(("digits", "is_wrong"), [(0, False), (-1, True)])
def test_dynamos_arithmetic_on_dynamic_sizes_is_held_to_static_ones(torch, verified, digits, is_wrong):
    # In torch 2.11 to 2.13, rounding a dynamic size does nothing.
    compiled = torch.compile(lambda x: x / round(len(x), digits), backend="aot_eager", dynamic=True)
    with verified() as block:
        for size in (10, 14):
            compiled(torch.randn(size))
    assert block.has_failed == is_wrong
    if is_wrong:
        found, evidence = only_fault(block)
        assert "Dynamo, with dynamic sizes" in evidence and "dynamic=False" in found.fix and found.fix_verified


def test_a_function_that_writes_to_its_result_keeps_its_gradient_in_the_reference(torch):
    """This is the graph that torch 2.11 captures for `y = x * 2; y += 1; return y` in an autograd.Function."""
    from pytest_gpucompat.verify.compiled.dynamo_graphs import DynamoGraph
    from pytest_gpucompat.verify.compiled.shadow import Shadow

    def forward(x):
        y = x * 2
        return (y.add_(1), y), ()

    root = torch.nn.Module()
    root.forward_body = torch.fx.symbolic_trace(forward)
    root.backward_body = torch.fx.symbolic_trace(lambda gradient, unused_0: (gradient * 2,))
    graph = torch.fx.Graph()
    arguments = graph.placeholder("x"), graph.get_attr("forward_body"), graph.get_attr("backward_body")
    options = {"non_differentiable_idx": [], "saved_for_backward_idx": []}
    apply = torch._functorch.autograd_function.autograd_function_apply
    graph.output((graph.call_function(apply, (*arguments[1:], arguments[0]), options),))
    module = torch.fx.GraphModule(root, graph)

    def gradient_of(run):
        x = torch.ones(3, requires_grad=True)
        return torch.autograd.grad(run(x)[0][0].sum(), x)[0].tolist()

    captured = DynamoGraph(module, bool)
    assert gradient_of(module) == [0, 0, 0]
    assert gradient_of(lambda x: captured.run([x], Shadow({}))) == [2, 2, 2]
    assert gradient_of(captured.new_mended_module()) == [2, 2, 2]


def test_autocast_in_the_backward_pass_is_named_when_it_overflows(torch, verified):
    def in_float32(x, weight):
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    compiled = torch.compile(in_float32, backend="aot_eager")
    with verified() as block, torch._functorch.config.patch(backward_pass_autocast="same_as_forward"):
        with torch.autocast("cpu", torch.float16):
            output = compiled(torch.randn(4, 8), torch.randn(8, 8, requires_grad=True))
        (output * 3e5).sum().backward()
    found, _ = only_fault(block)
    assert "backward_pass_autocast = 'off'" in found.fix and found.fix_verified


@pytest.mark.parametrize("is_wrong", [False, True])
def test_exact_numbers_that_are_read_as_another_type_are_compared(torch, verified, is_wrong):
    mul, add = torch.ops.aten.mul.Tensor, torch.ops.aten.add.Tensor
    compiled = torch.compile(lambda x: (x * 3).view(torch.uint8), backend=replacing(mul, add if is_wrong else mul))
    with verified() as block:
        compiled(torch.arange(8, dtype=torch.int32))
    assert block.has_failed == is_wrong and compared(block) == [None]


def test_a_wrong_decomposition_is_named_and_its_script_shows_it(torch, verified, monkeypatch, tmp_path):
    from torch._inductor import decomposition

    from pytest_gpucompat.verify.compiled.cures import CureSearch

    # Without a C++ compiler, this backend stands in for Inductor.
    usual = CureSearch._trial
    cheap = "aot_eager_decomp_partition"
    monkeypatch.setattr(CureSearch, "_search", lambda search, *_: search._without_decompositions())
    monkeypatch.setattr(CureSearch, "_trial", lambda search, backend: usual(search, cheap))
    monkeypatch.setitem(decomposition.decompositions, torch.ops.aten.silu.default, lambda x: x * x.sigmoid() * 1.01)
    decomposition.fast_random_decomps.cache_clear()
    try:
        with verified() as block:
            torch.compile(lambda x: torch.nn.functional.silu(x.square()), backend=cheap)(torch.randn(9))
        (script,) = tmp_path.rglob("repro_*.py")
        with torch._inductor.config.patch(fallback_random=False), pytest.raises(SystemExit, match="True"):
            runpy.run_path(str(script))
    finally:
        monkeypatch.undo()
        decomposition.fast_random_decomps.cache_clear()
    found, evidence = only_fault(block)
    assert "the decomposition of aten.silu.default" in evidence
    assert "decompositions.pop(torch.ops.aten.silu.default)" in found.fix
    with torch._inductor.config.patch(fallback_random=False), pytest.raises(SystemExit, match="False"):
        runpy.run_path(str(script))


def test_training_is_the_same_bit_for_bit_and_raises_no_alarm(torch, verified):
    nn = torch.nn
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)]
    original = nn.Sequential(*layers)

    def train():
        torch.manual_seed(1)
        model = copy.deepcopy(original)

        def loss(images):
            scores = model(images)
            torch._dynamo.graph_break()
            return (nn.functional.dropout(scores, 0.5) + scores).square().mean(), scores.softmax(1)

        compiled = torch.compile(loss, backend="aot_eager_decomp_partition")
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                value, _ = torch.utils.checkpoint.checkpoint(compiled, torch.randn(4, 3, 8, 8), use_reentrant=False)
            value.backward()
        return [*model.buffers(), *(weight.grad for weight in model.parameters()), torch.get_rng_state()]

    with verified() as block:
        actual = train()
    torch.testing.assert_close(actual, train(), rtol=0, atol=0)
    assert block.findings == []
    assert compared(block).count(None) >= 3


def test_a_custom_operator_is_not_run_twice(torch, verified):
    calls = []

    @torch.library.custom_op("gpucompat_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    counted.register_fake(torch.empty_like)
    compiled = torch.compile(lambda x: counted(x @ x) @ x)
    x = torch.randn(32, 32)
    with verified() as block:
        compiled(x)
        runs = len(calls)
    with verified():
        counted(x)
    assert runs == len(calls) - runs
    assert compared(block) == [None]


def test_a_lost_copy_for_a_custom_operator_is_the_compilers_fault(torch, verified):
    @torch.library.custom_op("gpucompat_tests::reverse", mutates_args=["target"])
    def reverse(source: torch.Tensor, target: torch.Tensor) -> None:
        target.zero_().add_(source.flip(0))

    def lose_the_copy(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
            node.replace_all_uses_with(node.args[0])

    compiled = torch.compile(lambda x: reverse(x.clone(), x), options={"joint_custom_post_pass": lose_the_copy})
    with verified() as block:
        compiled(torch.randn(8))
    found, evidence = only_fault(block)
    assert found.culprit == "torch.compile(<lambda>)" and "one tensor both to read and to write to" in evidence

    x = torch.randn(8)
    with verified() as block:
        reverse(x, x)  # The program may do that itself.
    assert block.findings == []


def test_a_wrong_extension_is_caught_on_separate_parts_of_one_buffer(torch, verified):
    @torch.library.custom_op("gpucompat_tests::add_into", mutates_args=["target"])
    def add_into(source: torch.Tensor, target: torch.Tensor) -> None:
        target.add_(source, alpha=2 if target.dtype == torch.float32 else 1)

    with verified() as block:
        add_into(*torch.randn(2, 8))
    assert only_fault(block)[0].culprit == "gpucompat_tests.add_into"


def test_a_torch_with_other_internals_only_goes_unverified(torch, verified, monkeypatch):
    from pytest_gpucompat.verify.compiled.shadow import Shadow

    monkeypatch.setattr(Shadow, "active", None)
    x = torch.randn(3, requires_grad=True)
    with verified() as block:
        torch.compile(torch.sin, backend="aot_eager")(x).sum().backward()
    assert torch.equal(x.grad, x.cos())
    assert not block.has_failed
    assert all(reason.startswith("the reference failed") for reason in compared(block)) and compared(block)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_nan_is_traced_to_its_node(torch, verified, direction):
    weight = torch.nn.Parameter(torch.tensor([1.0, 4.0]))
    optimizer = torch.optim.SGD([weight], 0.0)

    def loss(shift):
        scores = (weight * 2).masked_fill(shift > 9, float("-inf")).softmax(0)
        return (scores + (weight - shift).sqrt()).sum()

    compiled = torch.compile(loss, backend="aot_eager")
    with verified() as block:
        for shift in [0.0, 2.0 if direction == "forward" else 1.0]:
            compiled(torch.tensor([shift, 0.0])).backward()
            optimizer.step()
    (found,) = block.findings
    evidence = "\n".join(found.evidence)
    assert found.cause == "non-finite" and found.culprit.startswith("torch.compile(loss)")
    assert "node sqrt" in evidence and ".sqrt()).sum()" in evidence
    assert ("SqrtBackward0" in evidence) == (direction == "backward")


@pytest.mark.parametrize("has_time", [True, False])
def test_inductors_float32_fault_is_seen_in_bfloat16(torch, verified, monkeypatch, has_time):
    from torch._inductor import lowering

    from pytest_gpucompat.verify.compiled import cures

    if not has_time:  # As for a large model, which takes minutes to compile
        monkeypatch.setattr(cures, "SECONDS_FOR_TRIALS", 0.01)

    def normalised(x):
        wide = x.float()
        scale = (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (wide * scale).to(x.dtype)

    rsqrt, multiply = torch.ops.aten.rsqrt.default, lowering.lowerings[torch.ops.aten.mul.Tensor]
    usual = lowering.lowerings[rsqrt]
    monkeypatch.setitem(lowering.lowerings, rsqrt, lambda tensor: multiply(usual(tensor), 1.02))
    x = torch.randn(4, 64, dtype=torch.bfloat16, requires_grad=True)
    no_caches = torch._inductor.config.patch(fx_graph_cache=False)
    with no_caches, torch._functorch.config.patch(enable_autograd_cache=False), verified() as block:
        torch.compile(normalised)(x)
    found, evidence = only_fault(block)
    assert "the first wrong node is rsqrt (aten.rsqrt)" in evidence and "scale = (wide" in evidence
    assert found.fix_verified and "the stage at fault is Inductor" in evidence
    assert ("make_fallback(torch.ops.aten.rsqrt.default" if has_time else "backend='aot_eager'") in found.fix


def test_a_slow_region_is_compared_at_first_after_a_change_and_then_seldom():
    schedule = RegionSchedule(now=0.0)
    due = []
    for call in range(1, 5000):
        if schedule.is_due((call >= 10,), now=call * 0.1):
            schedule.seconds_spent += 4
            due.append(call)
    assert due[:2] == [1, 10]
    assert 3 <= len(due) <= 6


def test_wrong_code_from_the_cache_is_blamed_on_the_cache(torch, verified, monkeypatch):
    """As with torch 2.11, whose cache gives code for bfloat16 to a run in float16."""
    from torch._inductor import decomposition, utils

    def product(left, right):
        return left @ right

    inputs = torch.randn(32, 32), torch.randn(32, 32)
    with utils.fresh_cache():
        with monkeypatch.context() as patch:
            wrong = {torch.ops.aten.mm.default: lambda left, right: torch.addmm(left, left, right)}
            patch.setattr(decomposition, "fast_random_decomps", lambda: wrong)
            torch.compile(product)(*inputs)
        torch.compiler.reset()
        with verified() as block:
            torch.compile(product)(*inputs)
    found, evidence = only_fault(block)
    assert "the stage at fault is the compiler's cache" in evidence and "its code came from the cache" in evidence
    assert found.fix_verified and "TORCHINDUCTOR_AUTOGRAD_CACHE=0" in found.fix and "script" not in found.fix


def test_a_fault_that_comes_and_goes_is_not_blamed_on_the_cache(torch, verified, monkeypatch):
    from torch._inductor import select_algorithm, utils

    def product(left, right):
        return left @ right

    def wrong_once(left, right, out):
        monkeypatch.setattr(select_algorithm.extern_kernels, "mm", torch.mm)
        torch.mm(left, right, out=out)[3, 4].add_(9)

    inputs = torch.randn(32, 32), torch.randn(32, 32)
    with utils.fresh_cache():
        torch.compile(product)(*inputs)
        torch.compiler.reset()
        monkeypatch.setattr(select_algorithm.extern_kernels, "mm", wrong_once)
        with verified() as block:
            torch.compile(product)(*inputs)
    found, evidence = only_fault(block)
    assert "comes and goes" in evidence and "cache" not in evidence and not found.fix_verified
