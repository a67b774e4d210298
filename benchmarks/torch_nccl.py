"""Optimises a captured step that holds NCCL collectives, and checks it against the same step run eagerly.

torchrun --standalone --nproc-per-node 1 benchmarks/torch_nccl.py
"""

import os

import graphfuse
import torch
import torch.distributed as dist
from torch_programs import capture


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.set_default_device(device)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    torch.manual_seed(dist.get_rank())

    # Gradients go into a bucket, are scaled and summed across the ranks, and come back, as in data-parallel training.
    gradients = [torch.empty(100 + 37 * index) for index in range(64)]
    bucket = torch.empty(sum(map(len, gradients)))
    slots = bucket.split([len(gradient) for gradient in gradients])
    gathered = torch.empty(dist.get_world_size() * len(bucket))

    def step() -> None:
        for slot, gradient in zip(slots, gradients):
            slot.copy_(gradient)
        # The factor makes NCCL launch a kernel even for one rank.
        dist.all_reduce(bucket, op=dist._make_nccl_premul_sum(0.5))
        dist.all_gather_into_tensor(gathered, bucket)
        for slot, gradient in zip(slots, gradients):
            gradient.copy_(slot)

    graph = capture(step)
    report = graphfuse.optimize(graph)
    print(report)
    assert report.kinds["kernel"] > 0, "the capture holds no kernel of NCCL's"
    assert report.nodes_after < 10, "the copies were not fused"

    for _ in range(3):
        # Small integers, so that the order of a sum across ranks cannot matter.
        inputs = [torch.randint_like(gradient, 1, 100) for gradient in gradients]
        results = []
        for run in (step, graph.replay):
            torch._foreach_copy_(gradients, inputs)
            torch._foreach_zero_([bucket, gathered])
            run()
            results.append(torch.cat([*gradients, gathered]))
        assert torch.equal(*results) and results[0].all(), "the optimised graph gave another result"
    print(f"rank {dist.get_rank()}: {report.nodes} nodes became {report.nodes_after}, with the same result")
    graph.reset()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
