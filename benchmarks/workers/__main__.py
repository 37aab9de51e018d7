"""Two server processes against one: the CPU of a model call, and how long everything else takes."""

import argparse

import uvloop

from benchmarks.harness import hardware, positive, run_benchmark
from benchmarks.workers import calls, waits


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workers", description=__doc__)
    parser.add_argument("--part", choices=["calls", "waits"], help="by default, both")
    parser.add_argument("--callers", type=positive(int), default=512)
    parser.add_argument("--calls", type=positive(int), default=20, help="of each caller, in each round")
    parser.add_argument("--rounds", type=positive(int), default=3)
    asked = parser.parse_args()
    print(hardware())
    if asked.part != "waits":
        print(f"\n{uvloop.run(calls.measure(asked.callers, asked.calls, asked.rounds))}")
    if asked.part != "calls":
        print(f"\n{uvloop.run(waits.measure(asked.rounds))}")


if __name__ == "__main__":
    run_benchmark(main)
