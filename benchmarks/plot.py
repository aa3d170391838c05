"""The ratios as one picture."""

import matplotlib.pyplot as plt


def draw(results, path):
    results = results[::-1]
    figure, axes = plt.subplots(figsize=(9, 0.9 + 0.2 * len(results)), layout="constrained")
    ratios = [result.ratio for result in results]
    bars = axes.barh(
        [f"{result.job}  vs  {result.against}" for result in results],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["#2a78b5" if ratio >= 1 else "#d9792b" for ratio in ratios],
    )
    axes.bar_label(
        bars,
        [f"{ratio:.3g}x" if ratio < 1000 else f"{ratio:.0f}x" for ratio in ratios],
        padding=3,
        fontsize=8,
    )
    axes.set(xscale="log", xlim=(min(ratios) / 3, max(ratios) * 4), ylim=(-1, len(results)))
    axes.set_xlabel("Their time / ours. Above 1, mds is faster")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(axis="y", length=0, labelsize=8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
