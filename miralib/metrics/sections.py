"""The sections of the report card. Each runs one instrument, and words its result as rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm.auto import trange

from miralib.arena import FPS, TEAMS
from miralib.errors import MiraError
from miralib.metrics import counterfactuals
from miralib.metrics.action_probe import shipped_probe
from miralib.metrics.arr import accuracy, arr
from miralib.metrics.bank import Bank
from miralib.metrics.clips import CONTEXT
from miralib.metrics.distances import codec_scores, frechet_scores
from miralib.metrics.drift import EARLY, drift
from miralib.metrics.intervals import summary
from miralib.metrics.networks import DINOS
from miralib.metrics.objects import driving, score_rollouts
from miralib.metrics.perceptual import LABELS
from miralib.metrics.rows import Row, rows_by_key
from miralib.metrics.spotter import check_size
from miralib.metrics.state_probe import read_state, state_errors, state_probes
from miralib.metrics.targets import LONG

# The paper's metrics. On any other network a distance goes by that network's name.
PAPERS = {"inception": "FID", "i3d": "FVD", "dinov3-base": "FDD"}


@dataclass(frozen=True)
class CardPlan:
    """How much a card measures, and with which networks."""

    full: bool
    clips: int  # of 0.5 s
    matches: int  # for the rollouts of 4 s, and for each kind of counterfactual
    rollouts: int  # long ones
    seconds: float  # of each
    networks: tuple[str, ...]
    perceptual: tuple[str, ...]
    every: int  # a network of frames sees one frame in so many
    moments: int  # other seconds of each match, for the floor

    @property
    def dino(self) -> str | None:
        """The network in which the targets for distances are judged."""
        return next((name for name in self.networks if name in DINOS), None)


def basic_rows(result: dict[str, Any], unit: str) -> Iterator[Row]:
    """Those figures of `evaluate` that have targets."""
    scores, over = result["scores"], f"{result['settings']['clips']} {unit}"
    yield Row("codec_psnr", "Codec PSNR (dB)", scores["codec_psnr"], over)
    for control in ("frozen", "wrong_keys"):
        words, name = control.replace("_", " "), f"gain_over_{control}"
        beside = {"model": scores["psnr_model"], words: scores[f"psnr_{control}"]}
        yield Row(name, f"Gain over {words} (dB)", scores[name], over, beside)
    if result["fps"]:
        fps = {"mean": result["fps"], "margin": 0.0}  # it is this run's speed, and no estimate
        yield Row("fps", "Frames a second", fps, "the long rollouts")


def reconstruction(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    labels = {"psnr": "PSNR (dB)", "ssim": "SSIM", **LABELS}
    for name, arms in codec_scores(bank, plan.perceptual, plan.every).items():
        beside = {"the frame before": arms["previous"]}
        yield Row(name, labels[name], arms["codec"], f"{bank.matches} {bank.unit}", beside)


def distances(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    arms = {"reconstructed": "reconstructions", "generated": "generations at 4 s"}
    ratios = {"generation": "generations over reconstructions"}
    for name in plan.networks:
        steps = plan.full and name == plan.dino
        found = frechet_scores(bank, name, plan.every, steps)
        label, over = _distance(name), f"{found['samples']} samples of {bank.matches} {bank.unit}"
        yield Row(f"{name}_floor", f"{label}: the floor, real against real", found["floor"], over)
        more = {"two_steps": "two steps", "ten_steps": "ten steps"} if steps else {}
        for arm, words in (arms | more | {"frozen": "a frozen frame"}).items():
            beside = {"unpaired": found[f"{arm}_unpaired"], "of which floor": found["floor"]}
            yield Row(f"{name}_{arm}", f"... {words}", found[f"{arm}_paired"], over, beside)
        for kind, words in (ratios | ({"steps": "two steps over ten"} if steps else {})).items():
            key = f"{kind}_ratio" if name == plan.dino else f"{name}_{kind}_ratio"
            paired, unpaired, above = (
                found[f"{kind}_ratio_{way}"] for way in ("paired", "unpaired", "above_floor")
            )
            where = f"{over}, {name}"
            yield Row(key, f"... {words}", paired, where, {"unpaired": unpaired})
            yield Row(
                f"{key}_above_floor", "... the same, unpaired and less the floor", above, where
            )


def drifting(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    for name in plan.networks if plan.full else [plan.dino or plan.networks[0]]:
        found = drift(name, bank.drives, bank.others[:, : bank.rollouts], plan.every, bank.device)
        over, least = f"{found['samples']} samples of {bank.rollouts} rollouts", found["floor"]
        for second, score in found["windows"].items():
            measure = f"{_distance(name)} at {second} s"
            yield Row(f"{name}_{second}", measure, score, over, {"floor": least})
        if (last := int(second)) > EARLY:
            key = "drift_ratio" if name == plan.dino and last >= LONG else f"{name}_ratio"
            ends = {f"{s} s": found["windows"][str(s)] for s in (last, EARLY)} | {"floor": least}
            measure, over = f"... at {last} s over {EARLY} s", f"{over}, {name}"
            yield Row(key, measure, found["ratio"], over, ends)
            above = found["ratio_above_floor"]
            yield Row(f"{key}_above_floor", "... the same, less the floor", above, over)


def keys(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    shipped_probe().read(bank.clips[0].frames[:1, :FPS])  # it refuses a size before any rollout
    pressed, over = [clip.keys[:, CONTEXT:] for clip in bank.clips], f"{bank.matches} matches"
    real = accuracy((clip.frames[:, CONTEXT:] for clip in bank.clips), pressed)
    found = arr(bank.generated, bank.reconstructed, pressed)
    controls = {"shuffled_keys": "shuffled keys", "frozen": "frozen"}
    for name, measure, score, result in [
        ("probe_map", "The probe's mAP on real clips", real["map"], real),
        ("arr", "ARR, the mean over keys", found["arr"], found),
    ]:
        yield Row(
            name, measure, score, over, {words: result[arm] for arm, words in controls.items()}
        )
    yield from rows_by_key(found)


def objects(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    check_size(bank.model.size)
    measures = {
        "ball_there": "The ball is there",
        "ball_anywhere": "A ball shows anywhere, where one should",
        "ball_doubled": "The ball shows twice",
        "ball_invented": "A ball shows where none should",
        "views_agree": "Two views agree on the ball's place",
        "own_car_there": "One's own car is there",
        "cars_there": "Another car is there",
    }
    for time, arms in score_rollouts(bank.clips, bank.generated).items():
        for name, words in measures.items():
            yield _share(f"{name}_{time.split()[0]}", f"{words}, at {time}", arms, name)


def steering(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    _four_views(bank)
    arms = counterfactuals.steering(bank.model, bank.matches, bank.seed, bank.model.size)
    ratio = arms.pop("ratio")
    beside = {arm.replace("_", " "): scores["right"] for arm, scores in arms.items()}
    over = f"{bank.matches} cases"
    yield Row("steering_ratio", "Right, over the simulator", ratio, over, beside, True)
    yield _share("steering_own", "The steered view turns the right way", arms, "own_turns")
    yield _share("steering_others", "The other views do not turn", arms, "others_stay")


def hits(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    _four_views(bank)
    arms = counterfactuals.hits(bank.model, bank.matches, bank.seed, bank.model.size)
    for name, words in {
        "right": "The ball goes where physics sends it",
        "hit_right": "... after a hit",
        "miss_right": "... after a miss",
        "both_right": "... in both branches of a case",
        "ball_found": "Some view shows a ball",
    }.items():
        yield _share(f"hits_{name}", words, arms, name)


def driven(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    _four_views(bank)
    count = max(2, bank.matches // 2)
    found = driving(bank.model, count, bank.seed, EARLY, size=bank.model.size)
    for name, words in {"speed": "Speed", "ball_in_view": "Time with the ball in view"}.items():
        beside = {arm: found[arm][name] for arm in ("model", "bots")}
        measure = f"{words}, over the bots'"
        yield Row(f"{name}_ratio", measure, found["ratio"][name], f"{count} matches", beside)
    jumps, beside = found["model"]["jumps"], {"bots": found["bots"]["jumps"]}
    yield Row("jumps", "Moves that no car could make", jumps, f"{count} matches", beside, True)


def state(bank: Bank, plan: CardPlan) -> Iterator[Row]:
    probes = state_probes(bank.model, bank.matches)
    numbers = trange(max(2, bank.matches // 2), desc="states", leave=False)
    arms = state_errors([read_state(bank.model, probes, bank.clips[n], n) for n in numbers])
    units = {"position": "units", "velocity": "units a second", "rotation": "degrees"}
    for name, errors in arms["rollout"].items():
        body, quantity = name.split("_")
        for second in (1, EARLY):
            latent = np.shape(errors)[1] * second // EARLY - 1
            beside = {arm: summary(found[name][:, latent]) for arm, found in arms.items()}
            measure = f"Error of the {body}'s {quantity} at {second} s ({units[quantity]})"
            over = f"{len(errors)} matches"
            yield Row(f"{name}_{second}", measure, beside.pop("rollout"), over, beside)


def _distance(network: str) -> str:
    return PAPERS.get(network, f"Fréchet distance ({network})")


def _share(name: str, measure: str, arms: Mapping[str, Any], key: str) -> Row:
    """The "model" arm's share `key`, beside the other arms'."""
    beside = {arm.replace("_", " "): scores[key] for arm, scores in arms.items()}
    score = beside.pop("model")
    over = f"{score['count']} trials of {score['n']} matches" if score else "no trial"
    return Row(name, measure, score, over, beside, True)


def _four_views(bank: Bank) -> None:
    check_size(bank.model.size)
    if bank.model.players != len(TEAMS):
        raise MiraError(f"It needs all four views, and this model draws {bank.model.players}.")
