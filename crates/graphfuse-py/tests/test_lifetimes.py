"""Arrays live while they are used and no longer, and threads are not held up."""

import gc
import subprocess
import sys
import threading
import weakref

import graphfuse
import numpy as np
import pytest
from protocols import DLPack, OldDLPack


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def others_run_during(call):
    """Whether another thread gets the GIL during `call`, which it only can if the call releases it."""
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    thread.start()
    sys.setswitchinterval(1000)
    try:
        go.set()
        call()
        return bool(ran)
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.parametrize("wrap", [lambda a: a, memoryview, DLPack, OldDLPack])
def test_a_batch_keeps_its_arrays_until_it_goes(wrap):
    src, dst = np.arange(1000.0), np.zeros(1000)
    watch, batch = weakref.ref(src), graphfuse.Batch().copy(dst, wrap(src))
    del src
    gc.collect()
    batch.run()
    assert watch() is not None and dst[-1] == 999
    del batch
    assert watch() is None


def test_a_batch_keeps_the_storage_that_a_tensor_leaves(torch_on):
    torch, device = torch_on
    src, dst = torch.full((1000,), 5.0, device=device), torch.zeros(1000, device=device)
    batch = graphfuse.Batch().copy(dst, src)
    src.data = torch.empty(0, device=device)
    others = [torch.ones(1000, device=device) for _ in range(8)]
    batch.run()
    assert (dst == 5).all() and all((other == 1).all() for other in others)


def test_work_on_the_cpu_releases_the_gil():
    batch = graphfuse.Batch().fill(np.empty(1 << 25, "u1"), 1)
    assert any(others_run_during(batch.run) for _ in range(20))
    assert not others_run_during(lambda: sum(range(1 << 20)))


def test_waiting_for_the_gpu_releases_the_gil(torch):
    batch = graphfuse.Batch().zero(torch.ones(4, device="cuda"))
    batch.run()  # Loading a kernel may wait for the GPU.
    torch.cuda._sleep(300_000_000)
    batch.run()
    assert others_run_during(graphfuse.synchronize)
    assert torch.cuda.current_stream().query()


def test_threads_share_a_batch(library):
    a = library.put(np.ones((4, 50, 8)))
    batch = graphfuse.Batch().zero(a[0, 0])

    def work(rows):
        for row in rows:
            batch.zero(row).run()

    threads = [threading.Thread(target=work, args=(rows,)) for rows in a]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not library.get(a).any()


def test_a_launch_in_flight_keeps_its_arrays(torch):
    graphfuse.synchronize()
    dst, side = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    before = torch.cuda.memory_allocated()
    batch = graphfuse.Batch().copy(dst, torch.full_like(dst, 5))
    batch.run()
    dst.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(300_000_000)
        batch.run()
    del batch
    assert torch.cuda.memory_allocated() == before + dst.nbytes
    graphfuse.synchronize()
    assert torch.cuda.memory_allocated() == before and (dst == 5).all()


def test_importing_needs_no_gpu_library():
    assert python("import graphfuse, sys; print({'torch', 'cupy', 'jax'} & {*sys.modules})") == "set()\n"


def test_exit_while_a_thread_runs_a_batch():
    code = """
import graphfuse, numpy, threading
batch, started = graphfuse.Batch().zero(numpy.ones(1 << 20)), threading.Event()
def work():
    while True:
        batch.run()
        started.set()
threading.Thread(target=work, daemon=True).start()
print(started.wait())
"""
    assert python(code) == "True\n"


def test_the_first_call_of_a_process_inside_a_capture(torch):
    code = """
import graphfuse, torch
a = torch.ones(200, 8, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    graphfuse.Batch().fill(list(a[:100]), 2).run()
    graphfuse.BlockCopy(a).run([(0, 199)])
print(a.sum().item())
graph.replay()
print(a.sum().item())
"""
    assert python(code) == "1600.0\n2408.0\n"


def test_exit_with_graphs_and_launches_outstanding(cupy):
    code = """
import cupy, graphfuse
stream = cupy.cuda.Stream(non_blocking=True)
with stream:
    batch = graphfuse.Batch().zero([cupy.empty(1 << 22) for _ in range(40)])
    stream.begin_capture()
    batch.run()
    graph = stream.end_capture()
    for _ in range(100):
        graph.launch()
        batch.replay()
print(len(batch))
"""
    assert python(code) == "40\n"
