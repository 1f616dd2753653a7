"""A replay of the program's own CUDA graph is compared with its calls on the current inputs."""

import pytest
from support.blocks import verified


@pytest.fixture
def torch(gpu_lock):
    return pytest.importorskip("torch", "2.4")


def graph_judgements(block):
    from pytest_gpucompat.verify.events import CallJudged

    return [event.unverified for event in block.log.of_type(CallJudged) if event.call.kind == "graph"]


def captured(torch, step):
    """Warm up on a side stream, capture, and return the graph with what the step returned."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


def small_model(torch):
    nn = torch.nn
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 8)).cuda()


def train_in_one_graph(torch):
    model, batch = small_model(torch), torch.randn(32, 64, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph, loss = captured(torch, step)
    for _ in range(5):
        batch.normal_()
        graph.replay()
    return [loss, *model.state_dict().values(), torch.cuda.get_rng_state()]


def train_graphed_callable(torch):
    model, batch = small_model(torch), torch.randn(32, 64, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    graphed = torch.cuda.make_graphed_callables(model, (batch,))
    for _ in range(5):
        optimizer.zero_grad()
        graphed(torch.randn_like(batch)).square().mean().backward()
        optimizer.step()
    return [*model.state_dict().values(), torch.cuda.get_rng_state()]


@pytest.mark.parametrize(("train", "graphs"), [(train_in_one_graph, 1), (train_graphed_callable, 2)])
def test_healthy_graphs_are_compared_and_give_the_same_bits(torch, train, graphs):
    usual = train(torch)
    with verified(device="cuda") as block:
        watched = train(torch)
    assert not block.has_failed, block.findings
    assert graph_judgements(block) == [None] * graphs
    assert all(map(torch.equal, usual, watched))


@pytest.mark.parametrize("has_own_gradients", [False, True])
def test_a_graphed_callable_that_overwrites_accumulated_gradients(torch, has_own_gradients):
    layer, batches = torch.nn.Linear(64, 32).cuda(), torch.randn(3, 16, 64, device="cuda")
    expected = sum(torch.autograd.grad(layer(batch).square().sum(), layer.weight)[0] for batch in batches)
    with verified(device="cuda") as block:
        graphed = torch.cuda.make_graphed_callables(layer, (batches[0].clone(),))
        for weight in layer.parameters() if has_own_gradients else ():
            weight.grad = torch.zeros_like(weight)
        for batch in batches:
            graphed(batch).square().sum().backward()
    assert torch.allclose(layer.weight.grad, expected, atol=1e-2) == has_own_gradients
    assert block.has_failed != has_own_gradients
    assert has_own_gradients or "zeros_like" in block.findings[0].fix


def test_sums_in_any_order_are_no_alarm(torch):
    values, places = torch.randn(1 << 20, device="cuda"), torch.randint(64, [1 << 20], device="cuda")
    with verified(device="cuda") as block:
        graph, _sums = captured(torch, lambda: values.new_zeros(64).index_add_(0, places, values))
        graph.replay()
    assert not block.has_failed and graph_judgements(block) == [None]


@pytest.mark.parametrize(("grad", "is_subclass"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("cache", [True, False])
def test_a_weight_that_autocast_cached_goes_stale(torch, cache, grad, is_subclass):
    layer, batch = torch.nn.Linear(64, 64).cuda(), torch.randn(16, 64, device="cuda")
    if is_subclass:
        layer.weight = type("Weight", (torch.nn.Parameter,), {})(layer.weight.data)
    with verified(device="cuda") as block, torch.set_grad_enabled(grad), torch.autocast("cuda", cache_enabled=cache):
        graph, _output = captured(torch, lambda: layer(batch))
        for _ in range(2):
            graph.replay()
        layer.weight.data.mul_(1.01)
        graph.replay()
    assert block.has_failed == cache
    assert not cache or "cache_enabled=False" in block.findings[0].fix


@pytest.mark.parametrize("mistake", ["scalar on the CPU", "other memory"])
def test_an_input_that_the_graph_cannot_see_is_named(torch, mistake):
    batch, factor = torch.randn(64, device="cuda"), torch.tensor(2.0)
    with verified(device="cuda") as block:
        graph, _output = captured(torch, lambda: batch * factor)
        if mistake == "other memory":
            batch.data = torch.randn_like(batch)
        else:
            factor.fill_(3)
        graph.replay()
    assert block.findings[0].culprit == "torch.cuda.CUDAGraph"
    assert {"other memory": "other memory", "scalar on the CPU": "holds its old value"}[mistake] in str(
        block.findings[0].evidence
    )


def test_graphs_that_share_a_pool_are_no_alarm(torch):
    batch = torch.randn(4096, device="cuda")
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with verified(device="cuda") as block:
        with torch.cuda.graph(first):
            hidden = batch.exp().add(1).log()
        with torch.cuda.graph(second, pool=first.pool()):
            _output = hidden.sin().mul(2)
        for graph in (first, second, first, second):
            batch.normal_()
            graph.replay()
    assert not block.has_found_faults and graph_judgements(block) == [None, None]


def test_a_replay_that_differs_from_its_calls_is_wrong(torch, monkeypatch):
    batch = torch.randn(4096, device="cuda")
    with verified(device="cuda") as block:
        graph, _output = captured(torch, batch.exp)
        graph.replay()
        batch.normal_()
        monkeypatch.setattr(torch._C._CUDAGraph, "replay", lambda graph: None)
        graph.replay()
    assert "in replay 2" in str(block.findings[0].evidence)


def test_a_graph_with_unseen_kernels_is_not_blamed(torch):
    batch = torch.randn(64, device="cuda")

    def step():
        doubled = batch * 2
        with torch._C._DisableTorchDispatch():
            doubled.add_(1)
        return doubled.exp()

    with verified(device="cuda") as block:
        graph, _output = captured(torch, step)
        graph.replay()
    assert not block.has_found_faults and "do not pass through" in graph_judgements(block)[0]


def test_a_triton_kernel_in_a_graph_is_made_again(torch):
    pytest.importorskip("triton")
    from support import triton_kernels

    batch = torch.randn(64, 100, device="cuda")
    with verified(device="cuda") as block:
        graph, _output = captured(torch, lambda: triton_kernels.softmax(batch * 2))
        graph.replay()
    assert not block.has_failed and graph_judgements(block) == [None]
