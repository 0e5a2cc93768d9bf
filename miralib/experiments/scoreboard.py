"""All the recorded results in one place: a row for each claim, and a tally."""

from collections import Counter
from collections.abc import Iterable, Mapping

from miralib.experiments import report
from miralib.experiments.definition import Experiment
from miralib.experiments.evidence import AGREES, DISAGREES, UNSURE
from miralib.experiments.paper import published
from miralib.experiments.progress import duration
from miralib.experiments.results import Result
from miralib.markdown import markdown_table

NOT_RUN = "not run"


def tally(results: Iterable[Result | None]) -> str:
    """In one line. None is an experiment that has no result."""
    found = list(results)
    claims = Counter(r.judge(f) for r in found if r for f in r.findings if not f.aside)
    return (
        f"Experiments run: {len(found) - found.count(None)} of {len(found)}. On their claims we "
        f"agree with the paper in {claims[AGREES]}, disagree in {claims[DISAGREES]}, and can't "
        f"tell in {claims[UNSURE]}."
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
        verdict, cost = (f"**{result.verdict}**", _cost(result)) if result else (NOT_RUN, "")
        if stale := report.staleness((changed or {}).get(each.name, ())):
            verdict += f", but {stale}"
        rows.append((f"`{each.name}`", each.paper, verdict, cost))
    return markdown_table(["Experiment", "In the paper", "Verdict", "Cost"], rows)


def claims(experiment: Experiment, result: Result | None) -> str:
    """Each claim that has a say, with the values that it compares in the paper and here."""
    findings = {frozenset(f.terms): f for f in result.findings} if result else {}
    rows = []
    for claim in (claim for claim in experiment.claims if not claim.aside):
        terms, theirs = published.compared(claim), published.effect(experiment.name, claim)
        row = [claim.says, " / ".join(f"{score} ({arm})" for arm, score in terms)]
        row.append(" / ".join(f"{x:g}" for x in theirs) if theirs else "not given as numbers")
        finding = findings.get(frozenset((*term, weight) for term, weight in claim.terms.items()))
        if result and finding:
            ours = (result.arms[arm].scores[score] for arm, score in terms)
            row.append(" / ".join(report.figure(x).partition(" ±")[0] for x in ours))
            row += [report.figure(finding.found), f"**{result.judge(finding)}**"]
        else:
            row += ["", "", NOT_RUN]
        rows.append(row)
    return markdown_table(["Claim", "Compares", "The paper's", "Ours", "Our sum", "Verdict"], rows)


def _cost(result: Result) -> str:
    device, threads = result.machine["device"], result.machine["threads"]
    where = f"{threads} CPU thread{'s' * (threads != 1)}" if device == "cpu" else device
    return f"{duration(result.seconds)} of {where}"
