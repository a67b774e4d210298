"""Draws docs/speedup.svg from the table of PyTorch programs in docs/performance.md."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
LEFT, TOP, UNIT, ROW, LONGEST = 250, 44, 520, 20, 1.9


def gains() -> list[tuple[float, str]]:
    table = (DOCS / "performance.md").read_text(encoding="utf-8").split("## PyTorch programs")[1].split("\n#")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| `")]
    named = ((float(row[4].strip("*×")), row[0].strip("`")) for row in rows if ":reusing" not in row[0])
    return sorted(named, reverse=True)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def main() -> None:
    rows = gains()
    bottom = TOP + ROW * len(rows)
    parts = [text(16, 24, "How many times faster a replay is than torch.cuda.CUDAGraph's, on an NVIDIA H200")]
    for tick in (1, 1.25, 1.5, 1.75):
        parts.append(f'<path d="M{LEFT + UNIT * (tick - 1):.0f} {TOP - 4}V{bottom}" stroke="#ccc"/>')
        parts.append(text(LEFT + UNIT * (tick - 1), bottom + 16, f"{tick}×", "middle"))
    for row, (gain, name) in enumerate(rows):
        y, width = TOP + ROW * row, UNIT * (min(gain, LONGEST) - 1)
        point = 12 * (gain > LONGEST)
        parts.append(text(LEFT - 10, y + 12, name.replace(":compiled", ", torch.compile"), "end"))
        parts.append(f'<path d="M{LEFT} {y}h{width:.0f}l{point} 7.5l{-point} 7.5H{LEFT}z" fill="#1b6ca8"/>')
        parts.append(text(LEFT + width + point + 5, y + 12, f"{gain:#.3g}×"))
    size = f'width="{LEFT + UNIT * (LONGEST - 1) + 70:.0f}" height="{bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    page = [head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]
    (DOCS / "speedup.svg").write_text("\n".join(page), encoding="utf-8")


if __name__ == "__main__":
    main()
