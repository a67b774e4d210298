"""Optimising and inspecting other libraries' graphs."""

import ctypes
import gc
from pathlib import Path

import graphfuse
import pytest

DUMPS = Path(__file__).parents[2] / "graphfuse-plan/tests/plan/dumps"


def test_inspect_a_dump():
    report = graphfuse.inspect(DUMPS / "kv_block_copy.dot")
    assert (report.nodes, report.edges, report.kinds["memcpy"], report.nodes_after) == (256, 255, 256, 1)
    assert report.estimated_saving_us > 100 and report.warnings == []
    assert report.to_dict()["verdict"] == "gain" and "256" in str(report)
    assert report._repr_html_().startswith("<div") and "<svg" in report._repr_html_()
    assert "&lt;b&gt;" in report.to_html("<b>")


def test_what_is_not_a_graph(tmp_path):
    with pytest.raises(FileNotFoundError):
        graphfuse.inspect(tmp_path / "missing.dot")
    (tmp_path / "cut.dot").write_text((DUMPS / "sort_topk.dot").read_text()[:5000])
    with pytest.raises(ValueError, match=r"cut\.dot: .*line \d+"):
        graphfuse.inspect(str(tmp_path / "cut.dot"))
    for call in (graphfuse.inspect, graphfuse.optimize):
        for error, graph in [(TypeError, None), (TypeError, 1.5), (ValueError, 0), (ValueError, ctypes.c_void_p())]:
            with pytest.raises(error, match="help: "):
                call(graph)


@pytest.mark.parametrize("replayed_before", [False, True])
def test_pytorch_replays_the_faster_graph(torch, replayed_before):
    def step(cache):
        for block in range(100):
            cache[2 * block + 1].copy_(cache[2 * block])
        cache[::2] += 1

    def kernels_and_copies():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            graph.replay()
            torch.cuda.synchronize()
        return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())

    ours, graph = torch.randn(200, 1024, device="cuda"), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        step(ours)
    if replayed_before:
        assert kernels_and_copies() == 101
    theirs = ours.clone()
    assert [(report.nodes, report.nodes_after) for report in map(graphfuse.inspect, [graph, graph])] == [(101, 2)] * 2
    assert graphfuse.optimize(graph).nodes_after == graphfuse.inspect(graph).nodes == graphfuse.optimize(graph).nodes
    assert torch.equal(ours, theirs)

    # Their tables would take the place of the graph's, had it let go of it.
    gc.collect()
    graphfuse.synchronize()
    others = [graphfuse.Batch().zero(list(torch.ones(100, 1024, device="cuda")[:, 1:])) for _ in range(8)]
    assert [batch.launches for batch in others] == [1] * 8
    for _ in range(3):
        graph.replay()
        step(theirs)
        assert torch.equal(ours, theirs)
    assert kernels_and_copies() == 2


def test_a_graph_whose_handle_was_not_kept(torch):
    a, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        a += 1
    with pytest.raises(ValueError, match=r"keep_graph=True"):
        graphfuse.optimize(graph)
    with pytest.raises(ValueError, match="no finished capture"):
        graphfuse.inspect(torch.cuda.CUDAGraph(keep_graph=True))
    graph.replay()
    assert a.tolist() == [2] * 4


def test_a_raw_handle_from_cupy(cupy):
    rows, runtime = cupy.arange(64 * 512).reshape(64, 512), cupy.cuda.runtime
    expected = rows.get()
    expected[1::2] = expected[::2]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for row in range(0, 64, 2):
            rows[row + 1].data.copy_from_device_async(rows[row].data, rows[row].nbytes, stream)
        graph = stream.end_capture()
    assert graphfuse.inspect(graph).kinds["memcpy"] == graphfuse.inspect(ctypes.c_void_p(graph.graph)).nodes == 32
    with pytest.raises(TypeError, match=r"optimize\(g\.graph\)"):
        graphfuse.optimize(graph)
    assert graphfuse.optimize(graph.graph).nodes_after == 1
    instance = runtime.graphInstantiate(graph.graph)
    del graph
    graphfuse.synchronize()
    runtime.graphLaunch(instance, 0)
    assert (rows.get() == expected).all()
    runtime.graphExecDestroy(instance)


def test_a_handle_from_nvidias_bindings(torch):
    driver = pytest.importorskip("cuda.bindings.driver")
    torch.zeros(1, device="cuda")
    _, graph = driver.cuGraphCreate(0)
    driver.cuGraphAddEmptyNode(graph, None, 0)
    assert graphfuse.inspect(graph).nodes == 1
    with pytest.raises(TypeError, match="CUgraphExec"):
        graphfuse.inspect(driver.CUgraphExec(int(graph)))
    driver.cuGraphDestroy(graph)


def test_a_graph_from_cuda_core(cupy):
    core = pytest.importorskip("cuda.core")
    (device := core.Device()).set_current()
    rows, stream = cupy.arange(64 * 512).reshape(64, 512), device.create_stream()
    builder, (row, runtime) = device.create_graph_builder().begin_building(), (rows[0].nbytes, cupy.cuda.runtime)
    for at in range(32):
        to, of = rows[32 + at].data.ptr, rows[at].data.ptr
        runtime.memcpyAsync(to, of, row, runtime.memcpyDeviceToDevice, int(builder.stream.handle))
    with pytest.raises(ValueError, match="end_building"):
        graphfuse.inspect(builder)
    builder.end_building()
    assert graphfuse.inspect(builder.graph_definition).nodes == 32
    assert graphfuse.optimize(builder).nodes_after == 1
    runtime.deviceSynchronize()
    (instance := builder.complete()).launch(stream)
    stream.sync()
    assert (rows[32:] == rows[:32]).all()
    with pytest.raises(TypeError, match="before complete"):
        graphfuse.optimize(instance)
