"""What is settled on tuning matches before the ablations are recorded.

Start either command once for each core, if you like. The processes share `$MIRALIB_HOME`.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro

from miralib.errors import MiraError
from miralib.experiments import Arm, Experiment, compare, runner
from miralib.experiments.cache import ExperimentCache
from miralib.experiments.paper import untried
from miralib.experiments.paper.ablation import SHARPER
from miralib.experiments.paper.generation import Generation
from miralib.experiments.paper.reconstruction import Reconstruction
from miralib.experiments.paper.simulator import AgainstSimulator
from miralib.experiments.paper.table import MARGIN, QUALITY
from miralib.experiments.paper.tries import TRIES, halved
from miralib.experiments.plan import Job
from miralib.experiments.workers import completed
from miralib.game import TABLE, GameName
from miralib.loading import load
from miralib.locks import Busy, locked
from miralib.markdown import markdown_table
from miralib.model import Model
from miralib.store import read_json, write_json
from miralib.training.loop import Monitor

TUNING = 100  # the seed of the first tuning match
CLIPS = 48  # at most
# By measure: the score that chooses a rate, of which more is better, and the margin of a win.
DECIDING: dict[type, tuple[str, float]] = {
    AgainstSimulator: (QUALITY, MARGIN),
    Reconstruction: ("codec_psnr", SHARPER),
    Generation: ("arr", MARGIN),
}


def gate(seeds: int = 5, scale: str = "cpu", device: str = "auto") -> None:
    """Print each score of the table's baseline, with its signal against its noise over seeds.

    The signal is its distance from the frozen frame's. Each seed has a codec of its own.
    """
    arms = {"baseline": Arm(recipe={}, codec="own")}
    experiment = replace(compare("gate", arms, scale=scale, game=TABLE), seeds=seeds)
    cache = _cache(TABLE, device)
    plan = runner.prepare(_on_tuning_matches(experiment), cache.model, 0)
    list(completed({"gate": plan}, cache, lambda name, arm, job: cache.scores(job)))
    found = {arm: [cache.scores(job).scores for job in jobs] for arm, jobs in plan.items()}
    rows = []
    for name in found["frozen"][0]:
        means = {arm: [np.nanmean(x[name]) for x in scores] for arm, scores in found.items()}
        ours, frozen, nudged = (np.mean(means[arm]) for arm in ("baseline", "frozen", "nudged"))
        noise = np.std(means["baseline"], ddof=1)
        figures = (f"{x:.3g}" for x in (ours, frozen, nudged, noise, abs(ours - frozen) / noise))
        rows.append((name, *figures))
    header = ["Score", "Baseline", "Frozen", "Nudged", "Deviation over seeds", "Signal to noise"]
    print(markdown_table(header, rows))


def rates(
    names: list[str],
    /,
    game: GameName = TABLE,
    out: Path = TRIES,
    scale: str = "cpu",
    device: str = "auto",
) -> None:
    """Give each losing arm a second learning rate, as `experiments/paper/tries.py` says.

    Args:
        names: The ablations, such as forcing or, with --game arena, decoder-size-codec.
        game: In which they are trained.
        out: The file whose scores of them are replaced.
    """
    experiments = {name: untried(name, scale, game) for name in names}
    cache = _cache(game, device)
    plans = {name: _trial(each, cache.model) for name, each in experiments.items()}

    def mean(job: Job) -> float:
        score, _ = DECIDING[type(job.measure)]
        return round(float(np.nanmean(cache.scores(job).scores[score])), 4)

    def trails(name: str, arm: str) -> bool:
        """By half a win or more. It raises `Busy` until the arm's rivals are scored."""
        compared = [{each for each, _ in claim.terms} for claim in experiments[name].claims]
        met = {x for arms in compared if arm in arms for x in arms} & experiments[name].arms.keys()
        rivals = {x: plans[name][f"usual {x}"][0] for x in met}
        if any(cache.spent(job.hash) is None for job in rivals.values()):
            raise Busy
        _, margin = DECIDING[type(rivals[arm].measure)]
        return mean(rivals[arm]) <= max(map(mean, rivals.values())) - margin / 2

    def attempt(name: str, label: str, job: Job) -> None:
        rate, arm = label.split(" ", 1)
        if rate == "usual" or trails(name, arm):
            cache.scores(job)
        else:
            del plans[name][label]

    for name in completed(plans, cache, attempt):
        scores: dict[str, dict[str, float]] = {}
        for label, (job,) in plans[name].items():
            rate, arm = label.split(" ", 1)
            scores.setdefault(arm, {})[rate] = mean(job)
        with locked(cache.root / "tries.lock"):
            known = read_json(out if out.exists() else TRIES)
            write_json(out, known | {game: known[game] | {name: scores}})
        print(name, scores, flush=True)


def _trial(experiment: Experiment, model: Model) -> dict[str, list[Job]]:
    """One seed of each arm that a claim names, as "usual ARM" and then as "halved ARM"."""
    named = (name for claim in experiment.claims for name, _ in claim.terms)
    usual = {x: replace(experiment.arms[x], prompt={}) for x in named if x in experiment.arms}
    arms = {f"usual {name}": arm for name, arm in usual.items()}
    arms |= {f"halved {name}": halved(arm, experiment.baseline) for name, arm in usual.items()}
    trial = replace(experiment, arms=arms, claims=(), measure=type(experiment.measure)())
    plan = runner.prepare(_on_tuning_matches(trial), model, 0)
    return {label: plan[label][:1] for label in arms}


def _on_tuning_matches(experiment: Experiment) -> Experiment:
    return replace(experiment, first_clip=TUNING, clips=min(experiment.clips, CLIPS))


def _cache(game: str, device: str) -> ExperimentCache:
    return ExperimentCache(load(None, device, game=game), False, Monitor(bar=False))


if __name__ == "__main__":
    try:
        tyro.extras.subcommand_cli_from_dict({"gate": gate, "rates": rates})
    except MiraError as error:
        sys.exit(str(error))
