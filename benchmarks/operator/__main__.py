import argparse
import asyncio
import tempfile
from itertools import product
from pathlib import Path

from kubernetes.aio import config
from kubernetes.aio.client import Configuration

from benchmarks.harness import hardware, markdown_table, positive, run_benchmark
from benchmarks.operator import control_plane
from benchmarks.operator.measure import HEADER, KINDS, Case, Measurement
from benchmarks.scale import rig
from rollyard.kube.api import Cluster
from rollyard.kube.login import Credentials, Login
from rollyard.schemas.errors import RollyardError


async def measure(case: Case, plane: control_plane.ControlPlane, server: rig.Rig) -> list[list[str]]:
    configuration = Configuration()
    await config.load_kube_config(str(plane.kubeconfig), client_configuration=configuration)  # type: ignore[no-untyped-call]
    cluster = Cluster(Login(Credentials(configuration)), control_plane.NAMESPACE)
    try:
        return await Measurement(case, plane, server, cluster).run()
    finally:
        await cluster.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operator", description="See docs/benchmarks.md.")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["attempts"], help="what the pods are for")
    parser.add_argument("--pods", nargs="+", type=positive(int), default=[500, 5000], help="how many run at once")
    parser.add_argument("--idle-seconds", type=positive(float), default=10)
    parser.add_argument("--endings", type=positive(int), default=40, help="how many pods end, five a second")
    parser.add_argument("--source", type=Path, metavar="FOLDER", help="run the operator of this other checkout")
    options = parser.parse_args()
    if options.endings >= min(options.pods):
        parser.error("--endings must be less than --pods")
    source = options.source and options.source.absolute()
    if source and not (source / "operator/rollyard_operator").is_dir():
        raise RollyardError(f"{source} is not a checkout of Rollyard: it has no operator/rollyard_operator")
    control_plane.isolate()
    rows = []
    for kind, pods in product(options.kinds, options.pods):
        case = Case(kind, pods, options.idle_seconds, options.endings, source)
        with (
            tempfile.TemporaryDirectory() as folder,
            control_plane.start(Path(folder)) as plane,
            rig.start(None) as server,
        ):
            rows += asyncio.run(measure(case, plane, server))
    print(f"{markdown_table(HEADER, rows)}\n\nOn {hardware()}.")


if __name__ == "__main__":
    run_benchmark(main)
