"""A GPU's work reaches pinned host memory, and refuses pageable memory."""

import graphfuse
import numpy as np
import pytest


@pytest.fixture(params=["torch", "torch and numpy", "cupy"])
def sides(request):
    """How to pin an array, to put one on the GPU, and to read either."""
    if request.param == "cupy":
        cupy, cupyx = request.getfixturevalue("cupy"), pytest.importorskip("cupyx")

        def pin(array):
            pinned = cupyx.empty_like_pinned(array)
            pinned[...] = array
            return pinned

        return pin, cupy.array, lambda it: (cupy.cuda.runtime.deviceSynchronize(), cupy.asnumpy(it))[1]
    torch = request.getfixturevalue("torch")
    view = (lambda it: it) if request.param == "torch" else torch.Tensor.numpy
    return (
        lambda it: view(torch.from_numpy(it).pin_memory()),
        lambda it: torch.tensor(it, device="cuda"),
        lambda it: (torch.cuda.synchronize(), torch.as_tensor(it).cpu().numpy())[1],
    )


def test_inputs_go_there_and_back_in_one_launch_each(sides, rng):
    pin, put, get = sides
    values = [rng.integers(1, 100, size).astype(dtype) for size in (1, 7, (5, 33)) for dtype in ("u1", "i4", "f8")]
    inputs, static, results = ([to(it * scale) for it in values] for to, scale in [(pin, 1), (put, 0), (pin, 0)])
    send, fetch = graphfuse.Batch().copy(static, inputs), graphfuse.Batch().copy(results, static).zero(inputs)
    send.run()
    fetch.run()
    assert (send.launches, fetch.launches, send.device) == (1, 1, "cuda:0")
    assert all(np.array_equal(get(a), b) for a, b in zip(results, values)) and not any(get(it).any() for it in inputs)


def test_blocks_swap_out_and_in(sides, rng):
    pin, put, get = sides
    layers = [rng.random((2, 16, 4096)).astype("f4") for _ in range(3)]
    gpu, host = [put(it) for it in layers], [pin(np.zeros((2, 40, 4096), "f4")) for _ in layers]
    graphfuse.BlockCopy(host, 1, source=gpu).run([(3, 39), (4, 0)])
    graphfuse.BlockCopy(gpu, 1, source=host).run(put(np.array([(39, 0), (0, 1), (1, 2)])))
    for layer in layers:
        layer[:, :2], layer[:, 2] = layer[:, 3:5], 0
    assert all(np.array_equal(get(a), b) for a, b in zip(gpu, layers))


def test_pageable_memory_is_refused_whole(sides):
    pin, put, get = sides
    gpu, pinned, pageable = put(np.zeros((4, 4))), pin(np.ones((4, 4))), np.ones((4, 4))
    batch = graphfuse.Batch().copy(gpu[0], pinned[0])
    for call in [
        lambda: batch.copy([gpu[1], gpu[2]], [pinned[1], pageable[2]]),
        lambda: batch.zero(pageable),
        lambda: graphfuse.BlockCopy(gpu, source=pageable),
        lambda: graphfuse.BlockCopy(pageable, source=gpu),
    ]:
        with pytest.raises(ValueError, match="(?s)is on cpu.* pageable memory.*help: pin it"):
            call()
    batch.run()
    assert get(gpu).sum() == 4 and pageable.all()


def test_an_array_that_is_pinned_only_at_its_ends_is_refused(torch):
    whole, runtime = torch.ones(6 * 4096, dtype=torch.uint8), torch.cuda.cudart()
    pages = whole[-whole.data_ptr() % 4096 :][: 3 * 4096]
    gpu, ends = torch.zeros_like(pages, device="cuda"), [pages.data_ptr(), pages.data_ptr() + 2 * 4096]
    assert not any(int(runtime.cudaHostRegister(it, 4096, 0)) for it in ends)
    try:
        with pytest.raises(ValueError, match="pageable"):
            graphfuse.Batch().copy(gpu, pages)
        graphfuse.Batch().copy(gpu[:4096], pages[:4096]).run()
        assert gpu.sum() == 4096
    finally:
        for it in ends:
            runtime.cudaHostUnregister(it)


def test_a_captured_batch_reads_the_host_afresh(torch):
    pinned, gpu = torch.zeros(2, 5).pin_memory(), torch.zeros(2, 5, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphfuse.Batch().copy(list(gpu), list(pinned)).run()
    pinned += 3
    graph.replay()
    assert (gpu == 3).all()
