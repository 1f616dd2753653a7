"""Preloads that change every setting they can, none of which may fail a healthy stack."""

PYTHON = """
import io, multiprocessing, os, signal, socket, sys, warnings
multiprocessing.set_start_method("forkserver")
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
socket.setdefaulttimeout(0)
os.chdir("elsewhere")
sys.stdout.close()
os.close(1)
sys.stderr = io.StringIO()
warnings.simplefilter("error")
"""

TORCH = """
import contextlib, os, numpy, torch

# Each line stands alone, since no version of torch has them all.
held = []
for line in '''
os.environ["ONEDNN_DEFAULT_FPMATH_MODE"] = "BF16"
numpy.seterr(all="raise")
torch.set_float32_matmul_precision("medium")
torch.backends.fp32_precision = "tf32"
torch.backends.cudnn.fp32_precision = "tf32"
torch.backends.cudnn.rnn.fp32_precision = "ieee"
torch.backends.mkldnn.conv.fp32_precision = "bf16"
torch.backends.cuda.matmul.allow_fp16_accumulation = True
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
torch.backends.cuda.enable_math_sdp(False)
torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = False
torch.backends.cudnn.deterministic = torch.backends.cudnn.benchmark = True
torch.use_deterministic_algorithms(True)
torch.autograd.set_detect_anomaly(True)
torch.multiprocessing.set_sharing_strategy("file_system")
torch.set_flush_denormal(True)
torch.set_default_dtype(torch.float64)
torch.set_grad_enabled(False)
torch.backends.disable_global_flags()
torch.set_autocast_enabled(True)
held.append(torch.autocast("cpu")); held[-1].__enter__()
held.append(torch.inference_mode()); held[-1].__enter__()
torch.set_default_device("meta")
torch.device("meta").__enter__()
import torch.utils._python_dispatch as modes; type("Refusing", (modes.TorchDispatchMode,), {})().__enter__()
'''.splitlines():
    with contextlib.suppress(AttributeError, AssertionError, ImportError, TypeError, RuntimeError):
        exec(line)
"""
