"""Draws docs/speedup.svg from the table of peers in docs/performance.md."""

import math
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
PEERS = {"the driver's nodes": "#1b6ca8", "CUB Batched": "#d98324", "PyTorch _foreach": "#5a9e4b"}
LEFT, TOP, DECADE, BAR, GROUP = 130, 64, 190, 12, 46


def speedups() -> dict[str, list[float]]:
    """Each workload's speed over each peer's."""
    table = (DOCS / "performance.md").read_text(encoding="utf-8").split("## Peers")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| `")]
    return {name.strip("`"): [float(peer) / float(ours) for peer in peers] for name, ours, *peers in rows}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def main() -> None:
    rows = {name: ratios for name, ratios in speedups().items() if not name.startswith(("fill-", "copy-"))}
    bottom = TOP + GROUP * len(rows)
    parts = [text(16, 22, "How many times faster graphfuse is, per graph replay on an NVIDIA H200, than")]
    for index, (peer, colour) in enumerate(PEERS.items()):
        parts.append(f'<rect x="{LEFT + 170 * index}" y="34" width="12" height="12" fill="{colour}"/>')
        parts.append(text(LEFT + 170 * index + 18, 45, peer))
    for power in range(4):
        parts.append(f'<path d="M{LEFT + DECADE * power} {TOP - 6}V{bottom}" stroke="#ccc"/>')
        parts.append(text(LEFT + DECADE * power, bottom + 16, f"{10**power}×", "middle"))
    for row, (name, ratios) in enumerate(rows.items()):
        parts.append(text(LEFT - 10, TOP + GROUP * row + 22, name, "end"))
        for index, (ratio, colour) in enumerate(zip(ratios, PEERS.values(), strict=True)):
            y, width = TOP + GROUP * row + BAR * index, max(DECADE * math.log10(ratio), 0)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>')
            parts.append(text(LEFT + width + 5, y + 10, f"{ratio:.0f}×" if ratio >= 10 else f"{ratio:.1f}×"))
    size = f'width="{LEFT + 3 * DECADE + 40}" height="{bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    page = [head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]
    (DOCS / "speedup.svg").write_text("\n".join(page), encoding="utf-8")


if __name__ == "__main__":
    main()
