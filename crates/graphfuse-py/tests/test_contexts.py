"""Green contexts, threads without a context, and a driver that may not compile."""

import ctypes
import os
import subprocess
import sys
import threading

import graphfuse
import pytest


@pytest.fixture
def green(torch):
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    torch.ones(1, device="cuda")
    return contexts.GreenContext.create(num_sms=16, device_id=0)


def kernel_contexts(graph):
    cuda, count, nodes = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(256), (ctypes.c_void_p * 256)()
    assert cuda.cuGraphGetNodes(ctypes.c_void_p(graph.raw_cuda_graph()), nodes, ctypes.byref(count)) == 0
    params = (ctypes.c_uint64 * 9)()  # They end with the context.
    found = (ctypes.c_void_p(node) for node in nodes[: count.value])
    return [params[8] for node in found if cuda.cuGraphKernelNodeGetParams_v2(node, params) == 0]


@pytest.mark.parametrize("how", ["set_context", "stream"])
@pytest.mark.parametrize("verb", ["run", "replay"])
def test_a_batch_keeps_its_order_in_a_green_context(torch, green, how, verb):
    sources, targets = torch.zeros(2, 3, 1000, device="cuda")
    launch = getattr(graphfuse.Batch().copy(list(targets[:, 1:]), list(sources[:, 1:])), verb)
    for value in (1, 2, 3):
        torch.cuda.synchronize()
        with torch.cuda.stream(green.Stream() if how == "stream" else None):
            if how == "set_context":
                green.set_context()
            torch.cuda._sleep(50_000_000)
            sources.fill_(value)
            launch()
            sources.fill_(-1)
            seen = targets[:, 1:].eq(value).all().item()
            if how == "set_context":
                green.pop_context()
        assert seen
    graphfuse.synchronize()


def test_optimize_adds_its_nodes_in_the_graphs_own_context(torch, green):
    blocks = torch.randn(64, 1 << 12, device="cuda").add_(1)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True), stream=green.Stream()):
        blocks.add_(1)
        for index in range(0, 64, 2):
            blocks[index].copy_(blocks[index + 1])
    before = kernel_contexts(graph)
    assert graphfuse.optimize(graph).nodes_after == 2
    assert kernel_contexts(graph) == 2 * before
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(blocks[0::2], blocks[1::2])


def test_a_graph_over_two_contexts_is_left_alone(torch, green):
    blocks, side = torch.randn(64, 1 << 12, device="cuda").add_(1), green.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        blocks.add_(1)
        side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            blocks.add_(1)
            for index in range(0, 64, 2):
                blocks[index].copy_(blocks[index + 1])
        main.wait_stream(side)
    report = graphfuse.optimize(graph)
    assert (report.nodes_after, report.to_dict()["blockers"][0]["code"]) == (34, "contexts")


def test_a_thread_without_a_context_gets_none(torch):
    tensor, found = torch.ones(8, device="cuda"), []
    batches = [graphfuse.Batch().zero(tensor)]

    def work():
        for step in (batches[0].run, graphfuse.synchronize, batches.clear):
            step()
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(current := ctypes.c_void_p()))
            found.append(current.value)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert found == [None] * 3 and not tensor.any()


def test_a_disabled_jit_is_named(cupy):
    code = "import cupy, graphfuse; graphfuse.Batch().zero([cupy.empty(8), cupy.empty(99)]).run()"
    settings = os.environ | {"CUDA_CACHE_DISABLE": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True, text=True, check=False)
    assert "unset CUDA_DISABLE_PTX_JIT" in done.stderr
