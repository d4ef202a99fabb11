"""Draws a bar chart of the speed ratios that `benchmarks.serving.race --json` saved.

python -m benchmarks.serving.chart OUT.png PEER:SCHEME=RACE.json ...
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("races", nargs="+", metavar="PEER:SCHEME=RACE.json")
    args = parser.parse_args()
    peers: defaultdict[str, dict[str, dict[str, float]]] = defaultdict(dict)
    for race in args.races:
        label, path = race.split("=", 1)
        peer, scheme = label.split(":")
        peers[peer][scheme] = {
            name: each["ratio"] for name, each in json.loads(Path(path).read_bytes()).items()
        }

    figure = Figure(figsize=(6 * len(peers), 3.6), layout="constrained")
    for axes, (peer, schemes) in zip(
        figure.subplots(1, len(peers), squeeze=False, sharey=True)[0], peers.items(), strict=True
    ):
        names, width = list(next(iter(schemes.values()))), 0.85 / len(schemes)
        for number, (scheme, ratios) in enumerate(schemes.items()):
            places = [names.index(name) + (number - (len(schemes) - 1) / 2) * width for name in ratios]
            axes.bar_label(
                axes.bar(places, list(ratios.values()), width, label=scheme), fmt="{:.2g}", fontsize=8
            )
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=f"Times as fast as {peer}", yscale="log", xticks=range(len(names)), xticklabels=names)
        axes.yaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylim(bottom=0.8)
    figure.axes[0].legend()
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
