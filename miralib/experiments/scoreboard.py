"""All the recorded results in one place: a row for each claim, and a tally."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from miralib.experiments import report
from miralib.experiments.definition import Claim, Experiment
from miralib.experiments.evidence import AGREES, DISAGREES, UNSURE, Estimate
from miralib.experiments.paper import published
from miralib.experiments.progress import duration
from miralib.experiments.results import Finding, Result
from miralib.game import TABLE
from miralib.markdown import markdown_table

NOT_RUN = "not run"
CHAPTERS = {
    name: chapter
    for chapter, names in {
        "06_players": "spoiled-views",
        "13_emergent": "cross-view-attention emergent failures",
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
    }.items()
    for name in names.split()
}


class Effect(NamedTuple):
    """A claim's `room`, as a share of the mean size of the scores that it compares."""

    says: str
    ours: float
    margin: float  # half of its 95% interval
    paper: float | None  # the same from the paper's own values, if its text gives them
    verdict: str


def tally(results: Iterable[Result | None]) -> str:
    """In one line, with one verdict for each experiment. None is one that has no result."""
    found = list(results)
    if not any(found):
        return f"None of the {len(found)} experiments of the papers has been run."
    count = Counter(result.verdict for result in found if result)
    return (
        f"Experiments run: {count.total()} of {len(found)}. We agree with the paper in "
        f"{count[AGREES]}, disagree in {count[DISAGREES]}, and can't tell in {count[UNSURE]}."
    )


def overview(
    experiments: Iterable[Experiment],
    results: Mapping[str, Result],
    changed: Mapping[str, Iterable[str]] | None = None,
) -> str:
    """A row for each experiment. Its cost includes the arms that it shares with others.

    `changed` has the reasons for which a result is stale.
    """
    rows = []
    for each in experiments:
        result = results.get(each.name)
        verdict, spent = (f"**{result.verdict}**", cost(result)) if result else (NOT_RUN, "")
        if stale := report.staleness((changed or {}).get(each.name, ())):
            verdict += f", but {stale}"
        rows.append((link(each.name), each.paper or report.NOT_IN_PAPER, verdict, spent))
    return markdown_table(["Experiment", "In the paper", "Verdict", "Cost"], rows)


def claims(experiment: Experiment, result: Result | None) -> str:
    """Each claim that has a say: what must hold, and the values compared in the paper and here."""
    rows, game = [], experiment.game
    for claim, finding in _paired(experiment, result):
        terms, theirs = published.compared(claim), published.effect(experiment.name, claim, game)
        row = [claim.says, "", "not given as numbers", "", "", NOT_RUN]
        if theirs:
            measure = published.MEASURES[terms[0][1]]
            row[2] = f"{measure}: " + _by_arm(terms, (f"{x:g}" for x in theirs))
        if result and finding:
            ours = (result.arms[arm].scores[score] for arm, score in terms)
            row[1] = report.condition(result, finding)
            row[3] = _by_arm(terms, (report.figure(x).partition(" ±")[0] for x in ours))
            row[4:] = report.figure(room(finding)), f"**{result.judge(finding)}**"
        rows.append(row)
    header = ["Claim", "It holds here if", "The paper's", "Ours", "Room to spare", "Verdict"]
    return markdown_table(header, rows)


def room(finding: Finding) -> Estimate | None:
    """By how much its sum clears the nearer bound. Below 0 the claim fails, whichever its form."""
    if (found := finding.found) is None:
        return None
    return replace(found, mean=_clearance(found.mean, finding))


def effects(experiment: Experiment, result: Result) -> list[Effect]:
    """Of each claim that has a say and an estimate."""
    found, game = [], experiment.game
    for claim, finding in _paired(experiment, result):
        if not (finding and (spare := room(finding))):
            continue
        terms, theirs = published.compared(claim), published.effect(experiment.name, claim, game)
        ours = [x.mean for arm, score in terms if (x := result.arms[arm].scores[score])]
        # Scores near 0 would blow the effect up, so it and its margin are kept within 200%.
        size = max(_size(ours), abs(spare.mean) / 2, spare.margin / 2) or 1.0
        paper = None
        if theirs:  # it gives no floor, which is taken as 0
            weights = (claim.terms[term] * published.sign(term[1]) for term in terms)
            total = sum(weight * x for weight, x in zip(weights, theirs, strict=True))
            # On the table a margin is in our units, and counts as the same share of the paper's.
            scale = size / _size(theirs) if game == TABLE else 1.0
            paper = _clearance(scale * total, finding) / (scale * _size(theirs))
        verdict = result.judge(finding)
        found.append(Effect(claim.says, spare.mean / size, spare.margin / size, paper, verdict))
    return found


def cost(result: Result, seconds: float | None = None) -> str:
    """The `seconds`, by default all of the result's, on its machine."""
    device, threads = result.machine["device"], result.machine["threads"]
    where = f"{threads} CPU thread{'s' * (threads != 1)}" if device == "cpu" else device
    return f"{duration(result.seconds if seconds is None else seconds)} of {where}"


def link(name: str) -> str:
    """To the chapter that shows the experiment, from another chapter."""
    if name not in CHAPTERS:
        return f"`{name}`"
    return f"[`{name}`]({CHAPTERS[name]}.ipynb)"


def _paired(experiment: Experiment, result: Result | None) -> list[tuple[Claim, Finding | None]]:
    findings = {frozenset(f.terms): f for f in result.findings} if result else {}
    return [
        (claim, findings.get(frozenset((*term, weight) for term, weight in claim.terms.items())))
        for claim in experiment.claims
        if not claim.aside
    ]


def _by_arm(terms: Iterable[tuple[str, str]], figures: Iterable[str]) -> str:
    return "; ".join(f"`{arm}` {x}" for (arm, _), x in zip(terms, figures, strict=True))


def _clearance(total: float, finding: Finding) -> float:
    sides = (1, finding.above), (-1, finding.below)
    return min(sign * (total - bound) for sign, bound in sides if bound is not None)


def _size(values: Sequence[float]) -> float:
    return sum(map(abs, values)) / max(len(values), 1)
