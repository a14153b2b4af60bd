"""Draw docs/speed.svg from the table of figures in the README."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]


def main():
    rows = re.findall(r"^\| (.+?) \|.*\| ([\d.]+)x \|$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    names, ratios = [name.replace("`", "") for name, _ in rows], [float(ratio) for _, ratio in rows]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "treadle", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8.5, 0.32 * len(rows) + 0.7), layout="constrained")
    bars = axes.barh(names, ratios, color=["#4c9a6a" if name.startswith("H100") else "#3b6ea5" for name in names])
    axes.bar_label(bars, fmt="%gx", padding=3)
    axes.axvline(1, color="#333333", linewidth=1, linestyle="--")
    axes.set(xlabel="Speed, where the fastest peer is 1", xlim=(0, 1.12 * max(ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
