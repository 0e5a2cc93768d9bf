"""A result as Markdown, for the terminal and for the chapters."""

from collections.abc import Iterable, Mapping
from typing import Any

from miralib.experiments.evidence import Estimate
from miralib.experiments.results import Finding, Result
from miralib.markdown import markdown_table

SMOKE = "Smoke scale only proves that the code runs, so its numbers are not shown."
NOT_IN_PAPER = "not in it"
BELOW_GATE = "between models that fail the gate"


def figure(found: Estimate | None) -> str:
    if found is None:
        return "too few clips"
    size = max(abs(found.mean), found.margin)
    return f"{found:z.{0 if size >= 100 else 1 if size >= 10 else 2 if size >= 0.1 else 3}f}"


def points(found: Estimate) -> str:
    """A difference of shares, such as "6.1 ± 2.3 points"."""
    return f"{100 * found.mean:z.1f} ± {100 * found.margin:.1f} points".replace("-", "−")


def bounds(finding: Finding, times: float = 1) -> str:
    """Such as "above 0.05"."""
    both = {"above": finding.above, "below": finding.below}
    return " and ".join(f"{word} {times * x:g}" for word, x in both.items() if x is not None)


def verdict(result: Result, finding: Finding) -> str:
    """In bold, or in brackets if it has no say in the experiment's."""
    return f"({result.judge(finding)})" if finding.aside else f"**{result.judge(finding)}**"


def condition(result: Result, finding: Finding) -> str:
    """With every weight and bound, such as "Players placed, at 1 s: large − tiny is above 0"."""
    names = {score: result.scores[score][0] for _, score, _ in finding.terms}
    text = ""
    for arm, score, weight in sorted(finding.terms, key=lambda term: term[2] < 0):
        times = "" if abs(weight) == 1 else f"{abs(weight):g} × "
        which = f" [{names[score]}]" if len(names) > 1 else ""
        text += f" {'−' if weight < 0 else '+'} {times}`{arm}`{which}"
    about = "" if len(names) > 1 else f"{min(names.values())}: "
    return f"{about}{text.removeprefix(' +').strip()} is {bounds(finding)}"


def claims(result: Result, findings: Iterable[Finding]) -> str:
    rows, findings = [], list(findings)
    for each in findings:
        clips, judged = each.found.n if each.found else 0, verdict(result, each)
        rows.append((each.says, condition(result, each), figure(each.found), clips, judged))
    # Those that stand aside include our own targets and checks.
    whose = "The paper's claim" if result.paper and not any(x.aside for x in findings) else "Claim"
    return markdown_table([whose, "It holds here if", "We find", "n", "Verdict"], rows)


def scores(result: Result, names: Iterable[str]) -> str:
    """A row for each score, and a column for each arm that has one of them."""
    names = list(names)
    arms = {arm: row.scores for arm, row in result.arms.items() if row.scores.keys() & {*names}}
    rows = [
        [result.label(name)]
        + [figure(found[name]) if name in found else "–" for found in arms.values()]
        + [f"`{name}`"]
        for name in names
        if any(name in found for found in arms.values())
    ]
    return markdown_table(["Score", *arms, "In code"], rows)


def machine(described: Mapping[str, str | int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in described.items())


def origin(result: Result) -> str:
    commit = f", commit {result.commit[:10]}{'+' * ('+' in result.commit)}" if result.commit else ""
    return (
        f"The {result.game} at {result.scale} scale, seed {result.seed}, "
        f"{result.config['clips']} unseen matches, {result.seconds / 60:.1f} minutes{commit}. "
        f"Measured with: {machine(result.machine)}."
    )


def headline(result: Result) -> str:
    against = f" against the paper's {result.paper}" if result.paper else ""
    return f"`{result.name}`{against}: **{result.verdict}**."


def staleness(reasons: Iterable[str]) -> str:
    """Such as "stale (changed: training a codec)". Empty if there are no reasons."""
    return f"stale (changed: {listed})" if (listed := ", ".join(reasons)) else ""


def markdown(result: Result) -> str:
    head = headline(result)
    if result.scale == "smoke":
        return "\n\n".join([head, SMOKE, origin(result)])
    aside = any(finding.aside for finding in result.findings)
    key = "Intervals are 95%." + aside * " A verdict in brackets has no say in the whole."
    parts = [claims(result, result.findings)] if result.findings else []
    parts.append(scores(result, result.scores))
    return "\n\n".join([head, *parts, " ".join([key, *result.notes]), origin(result)])


def listing(statuses: Iterable[Mapping[str, Any]]) -> str:
    """Those that have a result come first, and last among them those that fail the gate."""
    rows = []
    for s in sorted(statuses, key=lambda s: (not s["verdict"], s["below_gate"])):
        state = [s["source"], BELOW_GATE * s["below_gate"], staleness(s["changed"])]
        head = s["name"], s["paper"] or NOT_IN_PAPER, s["verdict"] or "not run"
        rows.append((*head, "yes" if s["counted"] else "no", ", ".join(filter(None, state))))
    return markdown_table(["Experiment", "In the paper", "Verdict", "In the tally", "Result"], rows)
