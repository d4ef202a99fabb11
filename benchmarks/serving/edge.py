"""Compares the router's choice between edge and cloud prefill with each forced choice.

    python -m benchmarks.serving.edge [MODEL] [--megabits 1000 20] [--rounds 3]

It needs root and iproute2. The two zones are network namespaces, joined by a rate-limited link with no added
delay. The edge has a one-thread decode worker, and the cloud a prefill worker. Each request has 1,000 prompt
tokens and 8 new ones.

At each link speed, the routes `split`, `local` and `auto` are timed: the median of --rounds single requests,
and the time until four concurrent ones have ended. The link is then cut and restored, and no request may
fail. The run also fails if `auto` takes over 1.2 times as long as the better forced route.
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
BURST, MAX_SLOWDOWN = 4, 1.2


def ask(http, tokens=PROMPT_TOKENS):
    """Send one request, and return its route and its total seconds.

    The time to first token would hide a slow KV transfer.
    """
    body = {"prompt": random.choices(range(1000), k=tokens), "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    start = time.perf_counter()
    response = http.post("/v1/completions", json=body).raise_for_status()
    return response.headers["x-daybreak-route"], time.perf_counter() - start


def burst(http):
    """Send BURST requests at once, and return the seconds until all have ended."""
    with ThreadPoolExecutor(BURST) as pool:
        return max(seconds for _, seconds in pool.map(ask, [http] * BURST))


def compare(edge, megabits, rounds):
    """Time each route at one link speed, and return whether `auto` came close enough to the best."""
    edge.limit("edge", megabits)
    # Let the last bandwidth measurement expire. The next request still uses it, and triggers a new one.
    time.sleep(BETWEEN_ZONES[1])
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
    return all(auto <= MAX_SLOWDOWN * min(forced) for auto, *forced in rows.values())


def survive_a_cut(edge, megabits):
    """Cut the link and restore it, and print the latencies. A failed request raises an error."""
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
        for http in edge.gateways.values():  # Page in the weights.
            ask(http)
        verdicts = [compare(edge, megabits, args.rounds) for megabits in args.megabits]
        survive_a_cut(edge, max(args.megabits))
    if not all(verdicts):
        sys.exit(f"The router took more than {MAX_SLOWDOWN} times as long as the better choice.")


if __name__ == "__main__":
    main()
