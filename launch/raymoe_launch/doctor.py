"""`launch doctor`."""

from raymoe.cluster import Cluster
from raymoe.cluster.doctor import COLUMNS, ClusterCheck, check_cluster
from raymoe.config import Config, RaymoeError
from raymoe.train.events import Event, Notice


def run(config: Config) -> None:
    with Cluster(config.cluster.address) as cluster:
        check = check_cluster(cluster, config, _tell)
    show(check)


def show(check: ClusterCheck) -> None:
    """Prints the table, and raises if anything in it failed."""
    table = [["node", *COLUMNS], *([row.name, *(row.cells.get(name, "-") for name in COLUMNS)] for row in check.rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    print(flush=True)
    faults = [f"{row.name}: {fault}" for row in check.rows for fault in row.faults] + check.faults
    if faults:
        raise RaymoeError("\n  ".join(["The cluster is not ready for this run.", *faults]))
    print(f"The cluster is ready. In the all-to-all, {check.exchanged}, and every number arrived.")


def _tell(event: Event) -> None:
    if isinstance(event, Notice):
        print(event.text, flush=True)
