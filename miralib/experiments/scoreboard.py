"""All the recorded results in one place: a row for each claim, and a tally of the main ones."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from miralib.experiments import report
from miralib.experiments.definition import Claim, Experiment
from miralib.experiments.evidence import AGREES, DISAGREES, UNSURE, Estimate
from miralib.experiments.paper import COUNTED, below_gate, published
from miralib.experiments.paper.ablation import CODEC
from miralib.experiments.progress import duration
from miralib.experiments.results import Finding, Result
from miralib.markdown import markdown_table

Key = tuple[str, str]  # an experiment's name and game
NOT_RUN = "not run"
CHAPTERS = {
    name: chapter
    for chapter, names in {
        "06_players": "spoiled-views",
        "12_attention": "cross-view-attention",
        "13_emergent": "emergent failures",
        "16_pixels": "latent-vs-pixels",
        "17_extractor": "extractor-pretraining extractor-choice extractor-layers",
        "18_bottleneck": "bottleneck latent-rate compression-placement",
        "19_decoder": "perceptual-losses loss-balancing decoder-size upsample-placement",
        "20_forcing": "forcing context-noise",
        "21_steps": "few-step",
        "22_multiplayer": "multiplayer-budget",
        "23_scaling": "data-scaling model-scaling controllability",
        "25_memory": "memory",
        "26_generalisation": "generalisation",
        "27_intentions": "intentions",
        "28_reward": "reward",
        "31_agent": "agent",
    }.items()
    for name in names.split()
}


class Effect(NamedTuple):
    """A claim's `room`. Unless its scores are shares, it is a share of their mean size."""

    says: str
    ours: float
    margin: float  # half of its 95% interval
    paper: float | None  # if our scores differed by the same ratio as the paper's, where it has any
    verdict: str
    no_difference: float | None  # the room that it would have if its arms were alike
    in_units: str  # the effect itself, with its interval and its threshold
    aside: bool  # it has no say in the experiment's verdict


def tally(verdicts: Mapping[Key, str | None]) -> str:
    """In one line, with the main claim of each experiment that is `COUNTED`. It ignores others."""
    count = Counter(verdict for key in COUNTED if (verdict := verdicts.get(key)))
    many = {0: "none", len(COUNTED): "all"}.get(count.total(), count.total())
    tested = f"Of MIRA's {len(COUNTED)} main claims, {many}"
    tested += f" {'has' if count.total() < 2 else 'have'} been tested between models that work."
    if not count:
        return tested
    return (
        f"{tested} We agree with the paper in {count[AGREES]}, disagree in {count[DISAGREES]}, "
        f"and can't tell in {count[UNSURE]}."
    )


def overview(
    experiments: Iterable[Experiment],
    results: Mapping[Key, Result],
    changed: Mapping[Key, Iterable[str]] | None = None,
) -> str:
    """A row for each experiment. Its cost includes the arms that it shares with others.

    `changed` has the reasons for which a result is stale.
    """
    rows = []
    for each in experiments:
        result = results.get(key := (each.name, each.game))
        verdict, spent = (f"**{result.verdict}**", cost(result)) if result else (NOT_RUN, "")
        if result and below_gate(result):
            verdict = f"{result.verdict}, {report.BELOW_GATE}"
        if stale := report.staleness((changed or {}).get(key, ())):
            verdict += f"; {stale}"
        rows.append((link(each.name), each.game, each.paper or report.NOT_IN_PAPER, verdict, spent))
    return markdown_table(["Experiment", "Game", "In the paper", "Verdict", "Cost"], rows)


def claims(experiment: Experiment, result: Result | None) -> str:
    """Each claim: what must hold, and the values that are compared in the paper and here."""
    rows, game = [], experiment.game
    for claim, finding in _paired(experiment, result):
        terms, theirs = published.compared(claim), published.effect(experiment.name, claim, game)
        row = [claim.says, "", "not given as numbers", "", "", "", NOT_RUN]
        if theirs:
            measure = published.label(terms[0][1])
            row[2] = f"{measure}: " + _by_arm(terms, (f"{x:g}" for x in theirs))
        if result and finding:
            ours = (result.arms[arm].scores[score] for arm, score in terms)
            row[1] = report.condition(result, finding)
            row[3] = _by_arm(terms, (report.figure(x).partition(" ±")[0] for x in ours))
            row[4:6] = report.figure(finding.found), report.figure(room(finding))
            row[6] = report.verdict(result, finding)
        rows.append(row)
    header = ["Claim", "It holds here if", "The paper's", "Ours", "Effect", "Room to spare"]
    return markdown_table([*header, "Verdict"], rows)


def room(finding: Finding) -> Estimate | None:
    """By how much its sum clears the nearer bound. Below 0 the claim fails, whichever its form."""
    if (found := finding.found) is None:
        return None
    return replace(found, mean=_clearance(found.mean, finding))


def effects(experiment: Experiment, result: Result) -> list[Effect]:
    """Of each claim that has an estimate."""
    found, game = [], experiment.game
    for claim, finding in _paired(experiment, result):
        if not (finding and finding.found and (spare := room(finding))):
            continue
        terms, theirs = published.compared(claim), published.effect(experiment.name, claim, game)
        ours = [x.mean for arm, score in terms if (x := result.arms[arm].scores[score])]
        # Only a difference has a point at which there is no effect.
        level = None if sum(claim.terms.values()) else _clearance(0, finding)
        size = _size(ours) or 1.0
        if all(result.scores[score][1] == "share" for _, score in terms):
            unit = 1.0
        else:  # scores near 0 would blow the effect up, so all that is drawn is kept within 200%
            unit = max(size, abs(spare.mean) / 2, spare.margin / 2, abs(level or 0) / 2)
        paper = None
        if theirs:  # it gives no floor, which is taken as 0
            weights = (claim.terms[term] * published.sign(term[1]) for term in terms)
            total = sum(weight * x for weight, x in zip(weights, theirs, strict=True))
            paper = _clearance(total * size / _size(theirs), finding) / unit
        found.append(
            Effect(
                says=claim.says,
                ours=spare.mean / unit,
                margin=spare.margin / unit,
                paper=paper,
                verdict=result.judge(finding),
                no_difference=None if level is None else level / unit,
                in_units=_in_units(result, finding, finding.found),
                aside=claim.aside,
            )
        )
    return found


def cost(result: Result, seconds: float | None = None) -> str:
    """The `seconds`, by default all of the result's, on its machine."""
    device, threads = result.machine["device"], result.machine["threads"]
    where = f"{threads} CPU thread{'s' * (threads != 1)}" if device == "cpu" else device
    return f"{duration(result.seconds if seconds is None else seconds)} of {where}"


def link(name: str) -> str:
    """To the chapter that shows the experiment, from another chapter."""
    chapter = CHAPTERS.get(name.removesuffix(CODEC))
    return f"[`{name}`]({chapter}.ipynb)" if chapter else f"`{name}`"


def _in_units(result: Result, finding: Finding, found: Estimate) -> str:
    """Such as "6.1 ± 2.3 points; needs above 5"."""
    unit = result.scores[finding.terms[0][1]][1]
    if unit == "share":
        return f"{report.points(found)}; needs {report.bounds(finding, 100)}"
    unit = "×" if unit.startswith("times") else unit.partition(",")[0]
    return f"{report.figure(found)} {unit}; needs {report.bounds(finding)}"


def _paired(experiment: Experiment, result: Result | None) -> list[tuple[Claim, Finding | None]]:
    findings = {frozenset(f.terms): f for f in result.findings} if result else {}
    return [
        (claim, findings.get(frozenset((*term, weight) for term, weight in claim.terms.items())))
        for claim in experiment.claims
    ]


def _by_arm(terms: Iterable[tuple[str, str]], figures: Iterable[str]) -> str:
    return "; ".join(f"`{arm}` {x}" for (arm, _), x in zip(terms, figures, strict=True))


def _clearance(total: float, finding: Finding) -> float:
    sides = (1, finding.above), (-1, finding.below)
    return min(sign * (total - bound) for sign, bound in sides if bound is not None)


def _size(values: Sequence[float]) -> float:
    return sum(map(abs, values)) / max(len(values), 1)
