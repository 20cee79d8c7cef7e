"""Prints the tables of a race again, from the JSON that `benchmarks.speed` wrote."""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.chart import write_chart
from benchmarks.harness import print_table
from benchmarks.lineup import COLD, EIGHT, LLAMA, ONE_ANSWER, OPTIMUM, OURS, SIXTEEN_ANSWERS, VLLM

TITLES = {
    COLD: "one question a photo, nothing cached",
    EIGHT: "eight questions a photo, shuffled",
    ONE_ANSWER: "decoding one answer",
    SIXTEEN_ANSWERS: "decoding sixteen answers at once",
}
PEERS = (VLLM, OPTIMUM, LLAMA)
_FLOATS = ("bf16", "f32")
# Our precisions that race, and those of the others that each must beat.
_OPPONENTS = {"auto": _FLOATS, "int8": (*_FLOATS, "int8")}
# Long answers part for good at the first near tie, so only their openings are compared.
_COMPARED_CHARACTERS = 16
# llama.cpp writes the line breaks between tiles in its own way. A tile more or less would be 66 tokens.
_SPARE_PROMPT_TOKENS = 8


class Standings:
    """One workload's turns."""

    def __init__(self, results: dict[str, Any], workload: str) -> None:
        self.workload, self._contestants = workload, results["contestants"]
        self.turns: dict[str, list[dict[str, Any]]] = {}  # each contestant's, from the first round on
        for turn in results["turns"]:
            if turn["workload"] == workload:
                self.turns.setdefault(turn["contestant"], []).append(turn)
        # The others' answers are compared with those of the first contestant that took every round.
        self._reference = max(self.turns, key=lambda name: len(self.turns[name]), default="")

    def seconds_a_unit(self, name: str) -> float:
        return median(turn["seconds"] / turn["units"] for turn in self.turns[name])

    def fastest(self, system: str, *precisions: str) -> str | None:
        entrants = {name: self._contestants[name] for name in self.turns}
        names = [name for name, e in entrants.items() if e["system"] == system and e["precision"] in precisions]
        return min(names, key=self.seconds_a_unit, default=None)

    def speed_ups(self, ours: str, theirs: str) -> list[float]:
        """Round by round, since the machine drifts and photos differ in their tiles."""
        return [b["seconds"] / a["seconds"] for a, b in zip(self.turns[ours], self.turns[theirs], strict=False)]

    def duels(self) -> list[tuple[str, str, str, str]]:
        """Our precision and contestant, the other system and its contestant. Our own floats are references."""
        duels = []
        for precision, allowed in _OPPONENTS.items():
            opponents = [(peer, allowed) for peer in PEERS]
            opponents += [(OURS, (other,)) for other in ("auto", *_FLOATS) if other != precision]
            for system, precisions in opponents:
                if (ours := self.fastest(OURS, precision)) and (theirs := self.fastest(system, *precisions)):
                    duels.append((precision, ours, system, theirs))
        return duels

    def row(self, name: str) -> list[object]:
        seconds = self.seconds_a_unit(name)
        figure = (
            f"{seconds:.3g} s a request" if self.workload in (COLD, EIGHT) else f"{1 / seconds:.1f} tokens a second"
        )
        texts = [[text.strip()[:_COMPARED_CHARACTERS] for text, *_ in pair] for pair in self._beside_reference(name)]
        same = f"{sum(a == b for a, b in texts)} of {len(texts)}"
        if extra := self.extra_prompt_tokens(name):
            same += f" (prompts differ by up to {extra:+} tokens)"
        return [TITLES[self.workload], name, figure, "the reference" if name == self._reference else same]

    def unequal_tokens(self) -> list[str]:
        return [
            name
            for name in self.turns
            if abs(self.extra_prompt_tokens(name)) > _SPARE_PROMPT_TOKENS
            or any(a[2] != b[2] for a, b in self._beside_reference(name))
        ]

    def extra_prompt_tokens(self, name: str) -> int:
        """The largest difference from the reference's prompts, which is negative if this contestant's is shorter."""
        return max((a[1] - b[1] for a, b in self._beside_reference(name)), key=abs)

    def _beside_reference(self, name: str) -> list[tuple[Any, Any]]:
        rounds = zip(self.turns[name], self.turns[self._reference], strict=False)
        return [pair for a, b in rounds for pair in zip(a["answers"], b["answers"], strict=True)]


def report(results: dict[str, Any], chart: Path | None) -> None:
    workloads = [Standings(results, workload) for workload in TITLES]
    startups = ", ".join(f"{name} {entry['startup_s']:.0f} s" for name, entry in results["contestants"].items())
    print(f"\n{results['machine']}; {results['isa']}; {results['photos']} photos\nStart-up: {startups}\n")
    for name, entry in results["contestants"].items():
        if entry["caveat"]:
            print(f"{name}: {entry['caveat']}.\n")
    rows = [standings.row(name) for standings in workloads for name in standings.turns]
    print_table(["workload", "contestant", "median", "same answers"], rows)

    rows, headlines = [], {}
    for standings in workloads:
        for precision, ours, system, theirs in standings.duels():
            ratios, title = standings.speed_ups(ours, theirs), TITLES[standings.workload]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append([title, ours, theirs, f"{median(ratios):.2f}x", spread, len(ratios)])
            if system in PEERS:
                headlines.setdefault(f"{title}, {precision}", {})[system] = median(ratios)
    print_table(["workload", "ours", "against", "speed-up", "range", "rounds"], rows)
    rows = [
        [title, f"{min(by.values()):.2f}x", *(f"{by[peer]:.2f}x" if peer in by else "not run" for peer in PEERS)]
        for title, by in headlines.items()
    ]
    print_table(["workload", *(f"against {peer}" for peer in ("the fastest peer", *PEERS))], rows)

    if unequal := [f"{name} in {each.workload}" for each in workloads for name in each.unequal_tokens()]:
        raise SystemExit(f"these figures compare unequal work, since token counts differ: {', '.join(unequal)}")
    if chart and headlines:
        write_chart(chart, PEERS, headlines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    args = parser.parse_args()
    report(json.loads(args.json.read_text()), args.chart)


if __name__ == "__main__":
    main()
