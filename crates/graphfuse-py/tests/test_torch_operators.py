"""Generated norms, reductions, random numbers, lookups, transpositions and products, beside PyTorch's own."""

import re
import subprocess
import sys

import pytest
from test_torch_fusion import check, fused, notes
from test_torch_graphs import same

pytestmark = pytest.mark.filterwarnings("error:graphfuse")

KINDS = re.findall(
    r"\w+",
    """layer_norm rms_norm group_norm batch_norm softmax cross_entropy sums extremes vector_norms random_numbers
    indexing convolutions products""",
)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_fused_with_eagers_bits(torch, monkeypatch, kind, dtype):
    from operator_cases import steps

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    own = steps(kind, "cuda", getattr(torch, dtype))
    graph = fused(torch, lambda: [it for step in own for it in step()])
    # The backward pass of a long softmax has no formula, nor has the extreme of a row in bfloat16.
    lacking = "softmax_backward" + "|::a?m(ax|in) " * (dtype == "bfloat16")
    assert all(re.search(lacking, it) for it in notes(graph, "blockers", "no_formula")), graph.report()
    for seed in range(3):
        torch.manual_seed(seed)
        expected = graph.step(), graph.step()
        torch.manual_seed(seed)
        for it in expected:
            graph.replay()
            pairs = enumerate(zip(graph.outputs, it))
            assert not [at for at, pair in pairs if not same(torch, *([it.reshape(-1)] for it in pair))]


@pytest.mark.parametrize("kind", [it for it in KINDS if it not in ("sums", "random_numbers", "convolutions")])
def test_its_formulas_come_close_to_pytorchs_kernels_for_the_cpu(kind):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("expecttest")
    from formula_sweep import calls_of, share_that_differs
    from graphfuse._native import Sample
    from operator_cases import steps

    own = steps(kind, "cpu", torch.bfloat16 if kind == "products" else torch.float32)
    # Terms that cancel leave another error in the CPU's order. The sums of a product's second round do not cancel.
    calls = [call for step in own for name, call in calls_of(None, step) if call and name != "aten::sum"]
    shares = [(share_that_differs(sample), call[0]) for call in calls for sample in Sample.of(call)]
    assert shares and not [it for it in shares if it[0] > (0.5 if "mm" in it[1] else 0.12)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dropout_of_so_few_elements_that_a_wrong_mask_could_match_by_chance(torch, dtype):
    inputs = [torch.rand(it, device="cuda", dtype=getattr(torch, dtype)) for it in range(1, 19)]
    inputs += [it.view(3, -1).t() for it in inputs[2::3]]

    def step():
        return [torch.nn.functional.dropout(x, p) + 1 for x in inputs for p in (0.02, 0.3, 0.5)]

    graph = fused(torch, step)
    for seed in range(10):
        torch.manual_seed(seed)
        expected = step()
        torch.manual_seed(seed)
        graph.replay()
        assert same(torch, graph.outputs, expected)


def test_a_layer_norm_and_a_softmax_each_take_in_the_work_around_them(torch):
    x, residual, mask = (torch.randn(64, 768, device="cuda", dtype=torch.float16) for _ in range(3))
    check(torch, lambda: [torch.nn.functional.layer_norm(x + residual, (768,), mask[0], mask[1]).relu()], nodes=1)
    check(torch, lambda: [(x * 0.3 + mask).float().softmax(-1).half()], nodes=1)


def test_a_decoders_perceptron_is_two_launches(torch):
    from operator_cases import steps

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs dependent launch")
    check(torch, steps("products", "cuda", torch.float16)[0], nodes=2)


OUT_OF_RANGE = """
import sys, torch, graphfuse.torch
table, picks = torch.rand(10, 64, device="cuda"), torch.zeros(1, dtype=torch.long, device="cuda")
with torch.cuda.graph(graph := graphfuse.torch.CUDAGraph()):
    result = ({} + 1).sin()
print(graph.report(), file=sys.stderr)
for _ in range(3):
    graph.replay()
picks.fill_({})
graph.replay()
torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    ("expression", "index"),
    [
        ("table[picks * 1]", -11),
        ("table.index_select(0, picks * 1)", -1),
        ("table.index_copy_(0, picks, table[:1] * 2)", 10),
    ],
)
def test_an_index_out_of_range_fails_an_assertion(torch, expression, index):
    command = [sys.executable, "-c", OUT_OF_RANGE.format(expression, index)]
    errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "device-side assert" in errors and "an index or a probability is out of range" in errors, errors
