"""The router's choice between an edge and a cloud, beside both forced choices. It needs root and iproute2.

python -m benchmarks.serving.edge [MODEL] [--megabits 1000 20] [--rounds 3]
"""

import argparse
import itertools
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from gateway.routing.bandwidth import BETWEEN_ZONES
from testkit.mesh.edge import Edge
from testkit.mesh.processes import SMOLLM

PROMPT_TOKENS, REPLY_TOKENS = 1000, 8
BURST, ALLOWANCE = 4, 1.2


def ask(http, tokens=PROMPT_TOKENS):
    """The route, and the seconds to the reply's end. The first token alone would hide a slow hand-over."""
    body = {"prompt": random.choices(range(1000), k=tokens), "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    start = time.perf_counter()
    response = http.post("/v1/completions", json=body).raise_for_status()
    return response.headers["x-daybreak-route"], time.perf_counter() - start


def burst(http):
    """The seconds until all have ended."""
    with ThreadPoolExecutor(BURST) as pool:
        return max(seconds for _, seconds in pool.map(ask, [http] * BURST))


def compare(edge, megabits, rounds):
    """Whether the router came near enough to the better choice."""
    edge.limit("edge", megabits)
    time.sleep(BETWEEN_ZONES[1])  # The last measurement lapses. A request uses it, and brings on the next.
    print(
        f"{megabits} Mbit/s. The first request after the change:",
        "{} {:.2f} s".format(*ask(edge.gateways["auto"])),
    )
    times, routes = defaultdict(list), Counter()
    for _, (name, http) in itertools.product(range(rounds), edge.gateways.items()):
        route, seconds = ask(http)
        times[name].append(seconds)
        routes[route] += name == "auto"
    auto, split, local = (statistics.median(times[name]) for name in ("auto", "split", "local"))
    rows = {f"alone, {dict(+routes)}": (auto, split, local)}
    rows[f"{BURST} at once"] = tuple(burst(edge.gateways[name]) for name in ("auto", "split", "local"))
    for name, (auto, split, local) in rows.items():
        print(f"  {name}: split {split:.2f} s, local {local:.2f} s, auto {auto:.2f} s")
    return all(auto <= ALLOWANCE * min(forced) for auto, *forced in rows.values())


def survive_a_cut(edge, megabits):
    """A failed request raises."""
    auto = edge.gateways["auto"]
    edge.limit("edge", megabits)
    while ask(auto)[0] != "split":
        pass
    edge.cut("edge")
    print("After a cut:", *("{} {:.2f} s".format(*ask(auto)) for _ in range(5)), sep="  ")
    edge.mend("edge")
    start = time.perf_counter()
    while ask(auto)[0] != "split":
        pass
    print(f"The cloud served again {time.perf_counter() - start:.1f} s after the repair. No request failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--megabits", type=int, nargs="+", default=[1000, 20])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Edge(args.model, echo=False) as edge:
        edge.start()
        for http in edge.gateways.values():  # Maps the weights.
            ask(http)
        verdicts = [compare(edge, megabits, args.rounds) for megabits in args.megabits]
        survive_a_cut(edge, max(args.megabits))
    if not all(verdicts):
        sys.exit(f"The router took more than {ALLOWANCE} times as long as the better choice.")


if __name__ == "__main__":
    main()
