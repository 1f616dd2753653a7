"""Send calls on the CPU down the path of those on a GPU, where they are held and looked at later."""


def hold_calls(monkeypatch):
    from pytest_gpucompat.verify.child import distinct
    from pytest_gpucompat.verify.child.later import instrument, known_calls

    usual = distinct.DistinctCall.__init__

    def as_if_on_a_gpu(call, number, device):
        usual(call, number, device)
        call.is_on_gpu = True

    monkeypatch.setattr(distinct.DistinctCall, "__init__", as_if_on_a_gpu)
    for module in (instrument, known_calls):
        monkeypatch.setattr(module, "is_on_default_stream", lambda device: True)
    monkeypatch.setattr(instrument, "_memory_of", lambda device: 64 * 20_000)
