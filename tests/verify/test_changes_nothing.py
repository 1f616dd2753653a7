"""Each program gives the same bits, and leaves the same random state, with and without verification."""

import copy
import io

import pytest

pytestmark = pytest.mark.filterwarnings("ignore")


def training(torch):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.LazyLinear(3))
    model(torch.randn(2, 2, 5, 5))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(2):
        with torch.autocast("cpu"):
            loss = model(torch.randn(2, 2, 5, 5)).square().mean()
        loss.backward()
        optimizer.step()
    return list(copy.deepcopy(model).state_dict().values())


def zeros_and_overflows(torch):
    """Nearly every call is also tried on made-up inputs."""
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(36, 3))
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[4].weight)
    states = []
    for options in ({"foreach": True}, {"foreach": False}, {"fused": True}):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0, **options)
        model(torch.randn(2, 2, 5, 5)).square().mean().backward()
        optimizer.step()
        states += [tensor for state in optimizer.state.values() for tensor in state.values()]
    values, indices = torch.zeros(2), torch.zeros(2, dtype=torch.int64)
    torch.max(torch.zeros(2, 9), 1, out=(values, indices))
    gradients, found = [torch.tensor([1, torch.inf])], torch.zeros(1)
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, torch.tensor([0.5]))
    return [*model.state_dict().values(), *states, values, indices, *gradients, found]


def inference(torch):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(2, 30, 8)
    with torch.inference_mode(), torch.autocast("cpu"):
        view = x.reshape(60, 8)
        assert view._base is x
        return [layer(x), torch.cdist(x, x), torch.nn.GRU(8, 4)(x)[0], torch.tensordot(x, x, 3), torch.inner(x, x)]


def lazy_conjugates(torch):
    z = torch.randn(4, 4, dtype=torch.complex64)
    return [torch.linalg.pinv(z), torch.fft.hfft(z), z.mH @ z, torch.linalg.solve(z.mH, z), torch.cholesky_inverse(z)]


def lazy_values_in_kernels_that_stand_alone(torch):
    z = torch.randn(4, 4, dtype=torch.complex64)
    results = []
    for lazy in (z.conj(), z.conj().imag, torch._efficientzerotensor(4, 4)):
        results += [lazy.to(torch.complex128), lazy.sum(0), lazy.mean(), torch.cat([lazy, lazy]), lazy @ lazy]
        results += [lazy * 2, lazy + lazy, lazy - z, -lazy, lazy.t().reshape(-1)]
    return [result + torch.zeros(()) for result in results]


def odd_arguments_of_common_operators(torch):
    x, one = torch.randn(3, 3), torch.randn(())
    results = [one.view(()), one.permute(()), one.expand(()), x[:1].expand(2, -1), x.view(torch.int32), x.select(1, -1)]
    results += [torch.add(2, x), torch.sub(x, one, alpha=3), torch.mul(2, 3), x * True, x.half() * 1e5, x + 1j]
    return [*results, torch.addmm(one, x, x, beta=0.5, alpha=2), x.to_sparse().t().mm(x), x.long() + 2**62]


def checkpoints_and_second_derivatives(torch):
    from torch.utils.checkpoint import checkpoint

    x = torch.randn(4, 4, requires_grad=True)
    y = checkpoint(lambda x: torch.dropout(x @ x, 0.5, True).tanh(), x, use_reentrant=False)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return [first, *torch.autograd.grad(first.square().sum(), x)]


def function_transforms(torch):
    x = torch.randn(3, 4)
    return [torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x), torch.func.jacfwd(lambda x: x * x + 1)(x)]


def subclasses(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    calls = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.randn(3).as_subclass(Logged).requires_grad_()
    (x * x).sum().backward()
    pair = TwoTensor(torch.randn(3), torch.randn(3)).exp()
    nested = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)]).relu()
    return [torch.tensor(len(calls)), x.grad.as_subclass(torch.Tensor), pair.a, pair.b, *nested.unbind()]


def other_modes(torch):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        product = torch.randn(4, 4) @ torch.randn(4, 4)
    with torch.device("meta"):
        assert torch.nn.Linear(2, 2)(torch.ones(2)).is_meta
    return [product, torch.tensor(counter.get_total_flops())]


def an_extension_under_autocast(torch):
    with torch.library._scoped_library("gpucompat_test", "DEF") as library:
        name = library.define(f"square{torch._C._len_torch_dispatch_stack()}(Tensor x) -> Tensor")
        library.impl(name, lambda x: x @ x, "CPU")
        with torch.autocast("cpu"):
            return [getattr(torch.ops.gpucompat_test, name)(torch.randn(4, 4))]


def traced_and_saved(torch):
    model, x, file = torch.nn.Linear(3, 3), torch.randn(2, 3), io.BytesIO()
    torch.save(x.to_sparse(), file)
    file.seek(0)
    return [torch.jit.trace(model, x)(x), torch.load(file).to_dense()]


def compiled(torch):
    graphs = []
    torch.compiler.reset()

    def function(x):
        y = x.sin() + 1
        torch._dynamo.graph_break()
        return torch.cond(y.sum() > 0, torch.cos, torch.tan, (y * y.sum().item(),))

    result = torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.randn(4))
    return [result, torch.tensor(len(graphs))]


@pytest.mark.parametrize(
    "program",
    [
        training,
        zeros_and_overflows,
        inference,
        lazy_conjugates,
        lazy_values_in_kernels_that_stand_alone,
        odd_arguments_of_common_operators,
        checkpoints_and_second_derivatives,
        function_transforms,
        subclasses,
        other_modes,
        an_extension_under_autocast,
        traced_and_saved,
        pytest.param(compiled, marks=pytest.mark.slow),
    ],
)
def test_results_are_the_same(torch, verified, program):
    expected = [*program(torch), torch.get_rng_state()]
    torch.manual_seed(0)
    with verified() as block:
        actual = [*program(torch), torch.get_rng_state()]
        torch.ones(2).exp()  # An extension alone does not count as compared.
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert [(row.outcome, row.reason) for row in block.rows] == [("passed", None)]
    assert torch._C._len_torch_dispatch_stack() == 0
