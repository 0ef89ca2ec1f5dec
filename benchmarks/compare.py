"""prefloop and a peer on equal work: taking turns, checking that they agree, and the table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isclose
from statistics import median

from .measure import Measurement, Side, measure


@dataclass(frozen=True)
class Case:
    title: str
    ours: Side
    peers: Sequence[Side]  # The peer under each of the settings that may be its best.
    operations: float  # The peer's floating-point operations, without any padding, over ours.
    tolerance: float = 1e-3
    variants: Sequence[Side] = ()  # prefloop under other settings.


def compare(case: Case, repeats: int, run: Callable[[Side], Measurement | None] | None = None) -> bool:
    """Measure the sides in turns, print their table, and return whether prefloop ran and agrees with its peers.

    After the first round, only the fastest peer is repeated.
    """
    print(f"\n### {case.title}\n", flush=True)
    runs: dict[str, list[Measurement]] = {side.name: [] for side in (case.ours, *case.variants, *case.peers)}
    peers = case.peers
    for _ in range(repeats):
        for side in (case.ours, *case.variants, *peers):
            if result := (run or measure)(side):
                runs[side.name].append(result)
        peers = sorted((peer for peer in peers if runs[peer.name]), key=lambda peer: runs[peer.name][0].seconds)[:1]
    ours = runs[case.ours.name]
    print("| Side | Seconds | Peak GiB | Time over prefloop's |\n| --- | --- | --- | --- |")
    for name, side_runs in runs.items():
        cells = (
            spread([run.seconds for run in side_runs], 2),
            spread([run.peak_gib for run in side_runs], 1),
            spread([run.seconds / beside.seconds for run, beside in zip(side_runs, ours, strict=False)], 2),
        )
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"\nCounting operations allows {case.operations:.2f}.")
    return bool(ours) and agree(runs, case.tolerance)


def agree(runs: dict[str, list[Measurement]], tolerance: float) -> bool:
    """Whether all runs give the figures of the first. It prints those, and any that differ."""
    (_, first), *others = ((name, run.figures) for name, side_runs in runs.items() for run in side_runs)
    differing = [
        f"{name} DIFFERS: {figures}"
        for name, figures in others
        if not all(isclose(figures[key], value, rel_tol=tolerance) for key, value in first.items())
    ]
    shown = ", ".join(f"{key} {value:.5g}" for key, value in first.items())
    print(f"{'The first gives' if differing else f'Within {tolerance:.1%}, all give'} {shown}.", *differing, sep="\n")
    return not differing


def conclude(passed: Sequence[bool]) -> None:
    if not all(passed):
        raise SystemExit("In at least one case above, the sides differ or prefloop ran out of memory.")


def spread(values: Sequence[float], digits: int) -> str:
    """The median, and the range where it shows."""
    if not values:
        return "out of memory"
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"
