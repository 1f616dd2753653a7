"""False alarms, and the cost of verifying, for compiled models. Needs torchvision, timm and transformers.

python benchmarks/verify_compiled.py [--precision NAME]... [--mode MODE] [--fault] [MODEL...]

Each model trains for three steps under verify_operators(), after it has been compiled in the first of them.
With --fault, the generated code for rsqrt is 2% off, which must be seen.
"""

import argparse
import os
import time

import torch
import torch._functorch.config
from verify_models import OWN_KERNELS, TIMED, ZOO

from pytest_gpucompat import Matrix
from pytest_gpucompat.report.terminal import failure_text
from pytest_gpucompat.run.verifying import verified_block
from pytest_gpucompat.verify.child.recorder import active_recorders

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


def spoil_rsqrt():
    from torch._inductor import lowering

    os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
    torch.compiler.config.force_disable_caches = True
    rsqrt = torch.ops.aten.rsqrt.default
    usual = lowering.lowerings[rsqrt]
    lowering.lowerings[rsqrt] = lambda tensor: lowering.lowerings[torch.ops.aten.mul.Tensor](usual(tensor), 1.02)


def train(name, precision, mode):
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, loss = {**ZOO, **OWN_KERNELS, **TIMED}[name]()
    compiled = torch.compile(loss, mode=mode)
    scale = 256 if precision == "float16" else 1

    block = verified_block(name, "host", Matrix(), DEVICE)  # What verify_operators() uses. It keeps the tally.
    block.start()
    times = active_recorders[-1].times
    started = time.perf_counter()
    try:
        for _ in range(3):
            model.zero_grad()
            with torch.autocast(DEVICE, PRECISIONS[precision], enabled=precision != "float32"):
                value = compiled()
            (value * scale).backward()
    finally:
        block.stop(None)

    events = [event for event in block.log.judged if event.call.kind == "compiled"]
    compared = sum(not event.unverified for event in events)
    tally = block.rows[0].details["operators"]
    print(f"{name} {precision}: {'ALARM' if block.has_failed else 'passed'}; coverage {tally.get('coverage')}")
    seconds = time.perf_counter() - started
    print(f"  {compared} of {len(events)} graphs compared; verifying took {times.own_seconds:.1f} s of {seconds:.1f} s")
    for work, reason in tally["unverified"].items():
        print(f"  not verified: {work} ({reason})")
    if block.findings:
        print(failure_text(block.rows) if block.has_failed else block.findings)
    print(end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    parser.add_argument("--mode", choices=["reduce-overhead", "max-autotune"])
    parser.add_argument("--fault", action="store_true")
    options = parser.parse_intermixed_args()
    # The cache of torch 2.11 would give one precision the code of another, which is a true alarm.
    torch._functorch.config.enable_autograd_cache = False
    if options.fault:
        spoil_rsqrt()
    for name in options.models or ZOO:
        for precision in options.precision or PRECISIONS:
            train(name, precision, options.mode)


if __name__ == "__main__":
    main()
