"""prefloop and a peer on equal work: taking turns, checking that they agree, and the table."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose
from statistics import median

from .measure import Measurement, Side, measure


@dataclass(frozen=True)
class Case:
    title: str
    ours: Side
    peers: Sequence[Side]  # The peer under each of the settings that may be its best.
    operations: float  # The peer's, without any padding, over ours.
    tolerance: float = 1e-3


def compare(case: Case, repeats: int) -> None:
    """The first round tries all the peer's settings, and the later ones repeat its fastest."""
    print(f"\n### {case.title}\n", flush=True)
    runs: dict[str, list[Measurement]] = {side.name: [] for side in (case.ours, *case.peers)}
    peers = case.peers
    for _ in range(repeats):
        for side in (case.ours, *peers):
            if result := measure(side):
                runs[side.name].append(result)
        peers = sorted((peer for peer in peers if runs[peer.name]), key=lambda peer: runs[peer.name][0].seconds)[:1]
    if not (ours := runs[case.ours.name]):
        raise SystemExit(f"{case.ours.name} ran out of memory.")
    print("| Side | Seconds | Peak GiB | Time over prefloop's |\n| --- | --- | --- | --- |")
    for name, own in runs.items():
        check_agreement(ours[0], own, name, case.tolerance)
        cells = (
            spread([run.seconds for run in own], 1),
            spread([run.peak_gib for run in own], 1),
            spread([run.seconds / beside.seconds for run, beside in zip(own, ours, strict=False)], 2),
        )
        print(f"| {name} | {' | '.join(cells)} |")
    figures = ", ".join(f"{name} {value:.5g}" for name, value in ours[0].figures.items())
    print(f"\nCounting operations allows {case.operations:.2f}. All that ran give {figures}.", flush=True)


def check_agreement(ours: Measurement, runs: Sequence[Measurement], name: str, tolerance: float) -> None:
    for run in runs:
        if not all(isclose(run.figures[key], value, rel_tol=tolerance) for key, value in ours.figures.items()):
            raise SystemExit(f"{name} gives {run.figures}, and prefloop {ours.figures}.")


def spread(values: Sequence[float], digits: int) -> str:
    """The median, and the range where it shows."""
    if not values:
        return "out of memory"
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"
