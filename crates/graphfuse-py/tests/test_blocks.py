"""Block copies give the result of their pairs, run in order."""

import graphfuse
import numpy as np
import pytest
from protocols import DLPack


def in_order(layers, pairs, axis=0):
    for layer in layers:
        blocks = layer.swapaxes(0, axis)
        for src, dst in pairs:
            blocks[dst] = blocks[src]


@pytest.mark.parametrize(("shape", "axis"), [((40, 2, 16, 33), 0), ((2, 40, 16, 64), 1), ((3, 2, 40, 5), -2)])
@pytest.mark.parametrize("form", ["list", "zip", "numpy", "int32", "int64", "dlpack"])
def test_pairs_in_every_form(library, rng, shape, axis, form):
    theirs = [rng.integers(0, 200, shape).astype(dtype) for dtype in ("f2", "f2", "u1", "f8")]
    ours = [library.put(layer) for layer in theirs]
    cache = graphfuse.BlockCopy([*ours, ours[0]], axis)
    for count in (0, 1, 12, 200):
        pairs = rng.integers(0, 40, (count, 2))
        given = {
            "list": pairs.tolist(),
            "zip": zip(*pairs.T),
            "numpy": np.asfortranarray(pairs, "u2"),
            "int32": library.put(pairs.astype("i4")),
            "int64": library.put(pairs),
            "dlpack": DLPack(library.put(pairs)),
        }
        cache.run(given[form])
        in_order(theirs, pairs, axis)
        assert all(np.array_equal(library.get(a), b) for a, b in zip(ours, theirs))
    assert not cache.skipped()


def test_refusals_change_nothing(library):
    layer = library.put(np.arange(24.0).reshape(4, 6))
    cache = graphfuse.BlockCopy(layer)
    for error, message, call in [
        (ValueError, "entry 2: its destination is block 4", lambda: cache.run([(0, 1), (-1, -1), (0, 4)])),
        (ValueError, "source is block -1", lambda: cache.run([(-1, 0)])),
        (ValueError, r"shape \(2,\)", lambda: cache.run([0, 1])),
        (ValueError, r"shape \(2, 3\)", lambda: cache.run(library.put(np.zeros((2, 3), "i8")))),
        (ValueError, "different lengths", lambda: cache.run([(0, 1), (2,)])),
        (ValueError, r"shape \(1, 3\)", lambda: cache.run([(0, 1, 2)])),
        (TypeError, "dtype float64", lambda: cache.run([(0, 1.5)])),
        (TypeError, "dtype object", lambda: cache.run([(0, 1 << 70)])),
        (TypeError, "dtype float64", lambda: cache.run(library.put(np.ones((1, 2))))),
        (ValueError, "layers is empty", lambda: graphfuse.BlockCopy([])),
        (ValueError, "no blocks along axis 2", lambda: graphfuse.BlockCopy(layer, 2)),
        (ValueError, r"layers\[1\] has 3 blocks", lambda: graphfuse.BlockCopy([layer, layer[1:]])),
        (ValueError, r"\[0\] overlaps layers\[1\]", lambda: graphfuse.BlockCopy([layer[:, :3], layer[:, 1:4]], 1)),
        (ValueError, "read-only", lambda: graphfuse.BlockCopy(np.frombuffer(bytes(16)))),
        (ValueError, "run backwards", lambda: graphfuse.BlockCopy(np.ones((4, 4))[::-1])),
        (ValueError, "5000 separate pieces", lambda: graphfuse.BlockCopy(np.ones((5000, 4)), 1)),
    ]:
        with pytest.raises(error, match=f"(?s){message}.*help: "):
            call()
    assert library.get(layer).ravel().tolist() == list(range(24))


def test_a_capture_reads_pairs_on_the_gpu_afresh_and_skips_bad_ones(torch):
    ours = [torch.randn(2, 64, 16, 8, 128, device="cuda").bfloat16() for _ in range(32)]
    theirs = [layer.clone() for layer in ours]
    cache, pairs = graphfuse.BlockCopy(ours, axis=1), torch.full((4, 2), -1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        cache.run(pairs)
    assert graphfuse.inspect(graph).nodes == 1

    pairs[:3] = torch.tensor([(0, 9), (64, 1), (9, 63)])
    graph.replay()
    skipped = cache.skipped()
    assert skipped.count == 1 and skipped.reasons[0].startswith("entry 1: its source is block 64")
    pairs[1] = torch.tensor((5, 0))
    del cache
    graph.replay()
    in_order(theirs, [(0, 9), (9, 63), (0, 9), (5, 0), (9, 63)], axis=1)
    assert all(map(torch.equal, ours, theirs))


def test_pairs_on_the_gpu_that_are_refused(torch):
    pairs = torch.zeros(2, 3, dtype=torch.int64, device="cuda").T
    with pytest.raises(ValueError, match="not contiguous"):
        graphfuse.BlockCopy(torch.ones(4, 4, device="cuda")).run(pairs)
    with pytest.raises(ValueError, match="pairs is on cuda:0, but the layers are on cpu"):
        graphfuse.BlockCopy(np.ones((4, 4))).run(pairs)
