"""Trains under DistributedDataParallel with both classes of graph. torchrun starts it."""

import os
import warnings

import graphfuse.torch
import torch
import torch.distributed as dist
from torch import nn

warnings.filterwarnings("error", "graphfuse")
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)


def reduced(_, bucket):
    # The factor makes NCCL launch a kernel even for one rank.
    work = dist.all_reduce(bucket.buffer(), op=dist._make_nccl_premul_sum(0.5), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def train(graph):
    torch.manual_seed(dist.get_rank())
    inputs, stream = torch.zeros(64, 256, device=device), torch.cuda.Stream()
    layers = nn.Sequential(*(it for _ in range(6) for it in (nn.Linear(256, 256), nn.Tanh()))).to(device)
    optimizer = torch.optim.Adam(layers.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.6)
        model.register_comm_hook(None, reduced)
        for _ in range(11):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    for _ in range(60):
        inputs.normal_()
        graph.replay()
    if isinstance(graph, graphfuse.torch.CUDAGraph):
        print(report := graph.report())
        assert "c10d::allreduce_ at " in str(report) and graph.verify()
    torch.cuda.synchronize()
    graph.reset()
    return nn.utils.parameters_to_vector(layers.parameters())


assert torch.equal(train(torch.cuda.CUDAGraph()), train(graphfuse.torch.CUDAGraph()))
print("same bytes")
dist.destroy_process_group()
