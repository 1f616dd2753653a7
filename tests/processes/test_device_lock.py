"""A check that measures has its device to itself."""

CHECKS = """
    import os, time
    from pytest_gpucompat import check

    def work(run, seconds):
        started = time.monotonic()
        time.sleep(seconds)
        run.record(span=[started, time.monotonic()])
        run.verify(run.put([1.0]), [1.0])

    @check("turn", params=[{"id": "plain"}], group="plain")
    def plain(run):
        for _ in range(6):  # Longer than the others' deadline.
            run.progress("at work")
            time.sleep(0.5)
        work(run, 0.3)

    @check("turn", params={"how": ["timed", "dies"]}, own_process=True)
    def timed(run, how):
        with run.timing(), run.alone():
            if how == "dies":
                os._exit(1)
            work(run, 0.3)
        run.measure("naps", 1, "1/s", peak=4)

    @check("turn", params=[{"id": "team"}], distributed=True)
    def team(run):
        import torch
        with run.timing():
            torch.distributed.barrier()
            work(run, 0.3)
"""


def test_timed_blocks_overlap_nothing_and_their_wait_is_outside_the_deadline(project):
    project.write("conftest.py", CHECKS)
    result = project.checks("gpucompat::turn", "--gpucompat-timeout=2.5")
    assert result.named("failed") == ["turn-cpu-dies"]
    spans = sorted(result.rows[name]["details"]["span"] for name in result.named("passed"))
    moments = [moment for span in spans for moment in span]
    assert len(moments) == 6 and moments == sorted(moments)
    row = result.rows["turn-cpu-timed"]
    assert row["measurements"] == {"naps": {"value": 1.0, "unit": "1/s"}}
    assert row["findings"][0]["cause"] == "slow-device" and "25% of" in row["findings"][0]["evidence"][0]
