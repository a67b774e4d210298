"""The report's page, in Chromium."""

import itertools
import shutil
from pathlib import Path

import graphfuse
import pytest

PROFILED = Path(__file__).parents[2] / "graphfuse-plan/tests/plan/reports/dqn_update.1.json"
ROWS = ".gf-sides > section:first-child > .gf-graph > .gf-row"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or pytest.skip("needs chromium")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=offline)


@pytest.fixture
def show(browser, tmp_path):
    def show(html, width=1280):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.set_default_timeout(10_000)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    return show


@pytest.fixture
def report(tmp_path):
    """The report on a dump of kernels, which are one chain unless there are edges. An address stands for a fill."""

    def node(number, name):
        if isinstance(name, str):
            return f'shape="octagon" label="{number}\n{name}\n"'
        fields = "ID | node handle | dptr | pitch | value | elementSize | width | height"
        values = f"{number} (topoId: 0) | 0x1 | {name:#x} | 0 | {number % 256} | 1 | 16 | 1"
        return 'shape="record" label="{MEMSET\n| {{' + fields + "} | {" + values + '}}}"'

    def report(names, edges=None):
        lines = [f'"graph_1_node_{number}"[style="bold" {node(number, name)}];' for number, name in enumerate(names)]
        for first, second in itertools.pairwise(range(len(names))) if edges is None else edges:
            lines.append(f'"graph_1_node_{first}" -> "graph_1_node_{second}";')
        head = 'digraph dot {\nsubgraph cluster_1 {\nlabel="graph_1" graph[style="dashed"];\n'
        (tmp_path / "step.dot").write_text(head + "\n".join(lines) + "\n}\n}\n")
        return graphfuse.inspect(tmp_path / "step.dot")

    return report


def layers(length, times):
    return ["embed", *[f"kernel{min(at, at % 7 + 9)}" for at in range(length)] * times, "head"]


@pytest.mark.parametrize(("length", "times"), [(49, 30), (3, 200), (400, 2)])
def test_a_layer_of_any_length_folds_and_the_keyboard_unfolds_it(show, report, length, times):
    page = show(report(layers(length, times)).to_html())
    assert page.locator(ROWS).count() == 3
    summary, inside = page.locator(".gf-layers > summary").first, page.locator(".gf-layers > .gf-graph").first
    assert f"{times} × {length} nodes" in " ".join(summary.inner_text().split()) and not inside.is_visible()
    summary.press("Enter")
    assert inside.is_visible()


@pytest.mark.parametrize("width", [380, 1280])
def test_a_long_row_wraps(show, report, width):
    name = "a_very_long_kernel_name_" * 8 + "END"
    page = show(report([name]).to_html(), width)
    text = page.locator(f"{ROWS} .gf-text")
    box = text.bounding_box()
    assert name in text.inner_text() and box["x"] + box["width"] <= width and box["height"] > 30
    assert text.evaluate("it => it.scrollWidth <= it.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_unfolded_branches_stand_side_by_side(show, report):
    edges = [edge for first in (1, 3, 5) for edge in [(0, first), (first, first + 1), (first + 1, 7)]]
    page = show(report(["fork", "a", "b", "c", "d", "e", "f", "join"], edges).to_html())
    page.get_by_text("3 branches").first.click()
    boxes = [it.bounding_box() for it in page.locator(f"{ROWS} .gf-branches > div").all()]
    assert len(boxes) == 3
    assert all(a["y"] == b["y"] and a["x"] + a["width"] <= b["x"] for a, b in itertools.pairwise(boxes))


def test_a_race_leads_the_page_and_its_note_leads_to_folded_nodes(show, report):
    names = [name for _ in range(30) for name in (*layers(20, 1), 0x7F0000000000)]
    last = len(names) - 1
    edges = [*itertools.pairwise(range(last)), (last - 30, last)]
    page = show(report(names, edges).to_html())
    assert page.locator("h1").inner_text() == "1 race to mend first"
    note = page.locator(".gf-warnings > li").first
    assert note.bounding_box()["y"] < page.locator(".gf-figures").bounding_box()["y"]
    note.locator("summary").click()
    assert not page.locator(note.locator("a").first.get_attribute("href")).is_visible()
    note.locator("a").first.click()
    target = page.locator(":target")
    assert target.is_visible() and 0 <= target.bounding_box()["y"] < 800
    assert target.locator(".gf-id").inner_text() == str(last - 23)


def test_an_estimate_says_so_and_the_key_comes_before_the_graph(show, report):
    page = show(report([0x7F0000000000 + 4096 * at for at in range(50)]).to_html())
    assert page.locator("h1").inner_text().startswith("An estimated")
    assert page.locator(".gf-key").last.bounding_box()["y"] < page.locator(".gf-sides").bounding_box()["y"]
    assert not page.locator(".gf-timelines").count()


def test_a_profile_has_two_timelines_on_one_scale(show):
    report = graphfuse.inspect(PROFILED)
    page, profile = show(report.to_html()), report.to_dict()["profile"]
    ends = "it => [...it.children].map(bar => bar.getBoundingClientRect().right - it.getBoundingClientRect().left)"
    before, after = (it.evaluate(ends) for it in page.locator(".gf-timelines svg").all())
    assert (len(before), len(after)) == (83, 78)
    assert max(after) / max(before) == pytest.approx(profile["launch_us"] / profile["before"]["launch_us"], rel=0.1)


def test_fragments_share_a_notebook_and_leave_its_styles_alone(show, report):
    fragments = graphfuse.inspect(PROFILED)._repr_html_() + report(layers(5, 5))._repr_html_()
    page = show(f'<meta charset="utf-8"><body style="color: rgb(1, 2, 3)"><h1 id="theirs">Theirs</h1>{fragments}')
    assert page.locator("#theirs").evaluate("it => getComputedStyle(it).fontSize") == "32px"
    assert page.locator(".graphfuse h1").first.evaluate("it => getComputedStyle(it).color") == "rgb(1, 2, 3)"
    anchors = page.locator("[id]").evaluate_all("all => all.map(it => it.id)")
    assert len(set(anchors)) == len(anchors) > 50
