"""The smoke test that people write by hand: one spawned NCCL rank, autocast conv3d under DDP, backward."""

import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank: int, folder: str) -> None:
    dist.init_process_group("nccl", init_method=f"file://{folder}/store", rank=rank, world_size=1)
    torch.backends.cudnn.benchmark = True
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv3d(1, 32, 3).cuda(), device_ids=[rank])
    with torch.autocast("cuda"):
        output = model(torch.rand(1, 1, 24, 24, 24, device="cuda"))
    output.float().sum().backward()
    torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, (folder,), nprocs=1)
