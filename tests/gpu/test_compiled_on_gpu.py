"""Compiled code on a real GPU: Triton, CUDA graphs, flex attention, DDP and FSDP2."""

import copy
import fcntl

import pytest
from support.blocks import verified

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def fresh_compiler(gpu_lock):
    torch.compiler.reset()
    torch.manual_seed(0)


def verify(program):
    with verified(device="cuda") as block:
        result = program()
    return block, result


def assert_all_compared(block, at_least):
    assert block.findings == []
    reasons = [event.unverified for event in block.log.judged if event.call.kind == "compiled"]
    assert len(reasons) >= at_least and set(reasons) == {None}
    assert [
        name
        for name in block.rows[0].details["operators"]["unverified"]
        if name.startswith(("torch.compile", "triton."))
    ] == []


class Layers(nn.Sequential):
    """Dynamo starts no graph in the `forward` of one of torch's own modules."""

    def forward(self, batch):
        for layer in self:
            batch = layer(batch)
        return batch


def small_model(dropout=0.0):
    return Layers(nn.Linear(256, 512), nn.GELU(), nn.Dropout(dropout), nn.LayerNorm(512), nn.Linear(512, 256))


def train(model, compiled, steps=4):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(torch.randn(64, 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
    return [*(weight.detach() for weight in model.parameters()), torch.cuda.get_rng_state()]


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune"])
def test_training_with_dropout_is_compared_and_stays_the_same(gpu_lock, mode):
    from torch._inductor.utils import fresh_cache

    if mode:  # On a busy GPU, torch's first replay of a CUDA graph may draw other random numbers.
        fcntl.flock(gpu_lock, fcntl.LOCK_EX)

    def run():
        torch.compiler.reset()
        model = copy.deepcopy(untrained)
        return train(model, torch.compile(model, mode=mode))

    untrained = small_model(0.2).cuda()
    # A run that tunes its kernels may differ from later ones even without us. Those find its choices in the cache,
    # which no other test may write to.
    with fresh_cache():
        compiling_block, _ = verify(run)
        expected = run()
        block, actual = verify(run)
    assert_all_compared(compiling_block, 2)
    assert_all_compared(block, 2)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_cuda_graph_that_replays_old_inputs_is_caught(monkeypatch):
    from torch._inductor.cudagraph_trees import CUDAGraphNode

    compiled = torch.compile(lambda x: x.sin() + 1, mode="reduce-overhead")
    monkeypatch.setattr(CUDAGraphNode, "_copy_inputs_and_remove_from_src", lambda node, targets, sources: None)

    def program():
        for _ in range(3):
            compiled(torch.randn(64, device="cuda"))

    block, _ = verify(program)
    (found,) = block.findings
    assert found.cause == "wrong-result" and "triton.cudagraphs" in found.fix and found.fix_verified


@pytest.mark.parametrize("second", [lambda x: x, lambda x: x.view_as(x)], ids=["twice", "view"])
def test_a_function_that_is_given_one_tensor_twice(second):
    class Blend(torch.autograd.Function):
        @staticmethod
        def forward(context, left, right):
            return left + 3 * right

        @staticmethod
        def backward(context, gradient):
            return gradient, 3 * gradient

    x = torch.randn(8, device="cuda", requires_grad=True)
    compiled = torch.compile(lambda x: Blend.apply(x, second(x)).sum(), backend="aot_eager")
    block, _ = verify(lambda: compiled(x).backward())
    # torch 2.11 gives 3 for the tensor itself.
    assert block.has_failed == bool((x.grad != 4).any())
    assert not block.has_failed or ("view_as" in block.findings[0].fix and second(x) is x)


@pytest.mark.parametrize("has_own_gradients", [False, True])
def test_a_cuda_graph_that_overwrites_accumulated_gradients(has_own_gradients):
    model, batches = small_model().cuda(), torch.randn(4, 64, 256, device="cuda")
    compiled = torch.compile(lambda batch: model(batch).square().mean(), mode="reduce-overhead")

    def accumulate():
        for batch in batches[:3]:  # Until the graphs are recorded, torch itself would raise.
            compiled(batch).backward()
            model.zero_grad()
        for weight in model.parameters() if has_own_gradients else ():
            weight.grad = torch.zeros_like(weight)
        for batch in batches:
            compiled(batch).backward()

    expected = sum(torch.autograd.grad(model(batch).square().mean(), model[0].weight)[0] for batch in batches)
    block, _ = verify(accumulate)
    assert torch.allclose(model[0].weight.grad, expected, atol=1e-5) == has_own_gradients
    assert block.has_failed != has_own_gradients
    assert has_own_gradients or "zeros_like" in block.findings[0].fix


def test_a_backward_pass_that_draws_its_dropout_mask_anew():
    weight = torch.randn(64, 64, device="cuda", requires_grad=True)
    compiled = torch.compile(lambda rows: nn.functional.dropout(rows @ weight))
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        block, _ = verify(lambda: compiled(torch.eye(64, device="cuda")).sum().backward())
    (found,) = block.findings
    assert "draws new random numbers" in "".join(found.evidence) and "activation_memory_budget" in found.fix


def test_an_illegal_address_is_put_down_to_its_region(project):
    script = """
        import torch

        @torch.compile(options={"assert_indirect_indexing": False})
        def look_up(table, places):
            return table[places]

        print(look_up(torch.randn(8, device="cuda"), torch.full([8], 1 << 40, device="cuda")))
    """
    project.write("train.py", script)
    result = project.cli("verify", "--report", "report.json", "train.py")
    assert result.code == 1 and "torch.compile(look_up) raised" in result.rows["verify-train.py"]["reason"]


def test_code_that_was_compiled_earlier_is_compared():
    model = small_model(0.2).cuda()
    compiled = torch.compile(model)
    train(model, compiled, steps=1)
    block, _ = verify(lambda: train(model, compiled, steps=1))
    assert block.findings == []
    assert [event.unverified for event in block.log.judged if event.call.kind == "compiled"] == [None, None]


def test_flex_attention_is_compared_in_both_directions():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    inputs = [torch.randn(1, 2, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    mask = create_block_mask(lambda batch, head, row, column: column <= row, None, None, 256, 256)

    def soft_cap(score, batch, head, row, column):
        return 5 * torch.tanh(score / 5)

    block, _ = verify(lambda: torch.compile(flex_attention)(*inputs, soft_cap, mask).square().sum().backward())
    assert_all_compared(block, 2)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_distributed_wrappers_raise_no_alarm(wrapper, tmp_path):
    from torch.distributed.fsdp import fully_shard

    model = Layers(small_model(), small_model()).cuda()
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "ddp":  # Small buckets have the graph cut into parts.
            compiled = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        else:
            for layer in model:
                layer.compile()
                fully_shard(layer)
            compiled = fully_shard(model)
        block, _ = verify(lambda: train(model, compiled, steps=2))
    finally:
        torch.distributed.destroy_process_group()
    assert_all_compared(block, 2)


@pytest.mark.parametrize("style", ["function", "operator"])
@pytest.mark.parametrize("loses_the_write", [False, True])
def test_a_triton_kernel_inside_a_region(monkeypatch, style, loses_the_write):
    from support import triton_kernels
    from torch._higher_order_ops import triton_kernel_wrap

    if loses_the_write:
        monkeypatch.setattr(triton_kernel_wrap, "get_mutated_tensors", lambda *arguments, **keywords: [])
    tripled = triton_kernels.Tripled.apply if style == "function" else triton_kernels.tripled_by_an_operator()
    model = small_model().cuda()
    compiled = torch.compile(lambda batch: model(tripled(model(batch))), fullgraph=True)
    with torch.compiler.config.patch(force_disable_caches=True):
        block, _ = verify(lambda: train(model, compiled, steps=2))
    if loses_the_write:
        assert [found.culprit for found in block.findings if found.is_error] == ["torch.compile(<lambda>)"]
    else:
        assert_all_compared(block, 2)
        assert {event.unverified for event in block.log.judged if event.call.kind == "triton"} == {None}
