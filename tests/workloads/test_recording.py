"""What a recorded workload holds, and what it must not."""

import json

import pytest
from support.workloads import watched

from pytest_gpucompat.verify.workloads.reading import read_workload
from pytest_gpucompat.verify.workloads.recording import workload_of, write_workload
from pytest_gpucompat.verify.workloads.workload import WorkloadError, collectives_of


def training(torch, steps):
    def program():
        layers = [torch.nn.Linear(8, 8) for _ in range(3)]
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
        model(torch.ones(77, 8))  # An evaluation

    return program


def test_the_counts_are_of_one_step_without_the_start_or_what_follows(torch, tmp_path):
    write_workload(tmp_path / "a.json", [watched(training(torch, 2))])
    calls = read_workload(tmp_path / "a.json").calls
    (forward,) = [call for call in calls if call.name == "aten.addmm"]
    assert (forward.count, forward.site.module) == (3, "Sequential.0 (Linear)")
    assert not {"aten.uniform_", "aten.clone"} & {call.name for call in calls}

    write_workload(tmp_path / "b.json", [watched(training(torch, 7))])
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()


def test_a_program_without_an_optimizer_is_one_step_and_tests_add_up(torch):
    log = watched(lambda: torch.nn.Linear(8, 8)(torch.empty(4, 8)))
    assert [(call.name, call.count) for call in workload_of([log, log]).calls] == [("aten.addmm", 2)]


def test_no_value_path_or_source_text_is_written(torch, tmp_path):
    library = torch.library.Library("workload_test", "FRAGMENT")
    library.define("tagged(Tensor values, str note) -> Tensor")
    library.impl("tagged", lambda values, note: values + 1, "CPU")

    def program():
        private_name = torch.tensor([0.7315926, 48151623.0], dtype=torch.float64)
        torch.ones(3) * private_name[0].item()
        torch.full([3], int(private_name[1]))
        torch.ops.workload_test.tagged(private_name, str(tmp_path))
        torch.nn.functional.gelu(private_name, approximate="tanh")

    write_workload(tmp_path / "a.json", [watched(program)])
    library._destroy()
    text = (tmp_path / "a.json").read_text()
    assert '"tanh"' in text and "workload_test.tagged" in text
    assert not [word for word in ("7315", "4815", "/", ".py", "private_name") if word in text]


def test_the_attention_backend_that_the_program_forced_is_recorded_for_both_passes(torch):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def program():
        query = torch.ones(1, 2, 8, 8, requires_grad=True)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            output = torch.nn.functional.scaled_dot_product_attention(query, query, query)
        output.sum().backward()

    attention = [call for call in workload_of([watched(program)]).calls if "attention" in call.name]
    assert [call.settings["attention.math"] for call in attention] == [False, False]


def test_a_collective_is_recorded_at_its_size(torch):
    dist = torch.distributed

    def program():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(5, 7))
        dist.barrier()
        dist.destroy_process_group()

    assert collectives_of(workload_of([watched(program)])) == [("all_reduce", "float32", 35)]


def test_only_a_workload_is_ever_replaced(torch, tmp_path):
    log = watched(lambda: torch.ones(3).neg())
    path = tmp_path / "model.json"
    write_workload(path, [log])
    write_workload(path, [log])
    recorded = path.read_text()
    with pytest.raises(WorkloadError, match="no operator"):
        write_workload(path, [watched(lambda: None)])
    assert path.read_text() == recorded

    path.write_text(json.dumps({"hidden_size": 512}))
    with pytest.raises(WorkloadError, match="is not a workload"):
        write_workload(path, [log])
    assert json.loads(path.read_text()) == {"hidden_size": 512} and list(tmp_path.iterdir()) == [path]
