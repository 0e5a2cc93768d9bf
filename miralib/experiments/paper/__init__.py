"""The papers' experiments and the book's own. In a game, each is a function of the scale."""

from collections.abc import Callable
from functools import partial
from typing import Any

from miralib.errors import MiraError
from miralib.experiments.definition import Experiment, check_scale
from miralib.experiments.paper import (
    additions,
    decoder,
    latent,
    objectives,
    scaling,
    table_emergent,
    table_failures,
)
from miralib.experiments.paper.ablation import CODEC, Setting
from miralib.experiments.paper.agent import agent
from miralib.experiments.paper.attention import cross_view_attention
from miralib.experiments.paper.emergent import emergent
from miralib.experiments.paper.failures import failures
from miralib.experiments.paper.others import table_generalisation, table_reward
from miralib.experiments.paper.others.generalisation import generalisation
from miralib.experiments.paper.others.intentions import intentions
from miralib.experiments.paper.others.memory import memory
from miralib.experiments.paper.others.reward import rewards
from miralib.experiments.paper.tries import tried
from miralib.experiments.rehearsal import Numbers
from miralib.experiments.results import Result, latest, recorded
from miralib.experiments.staleness import why_stale
from miralib.game import ARENA, TABLE, check_game
from miralib.loading import load

ABLATIONS: dict[str, Callable[[Setting], Experiment]] = {  # the eight that matter most come first
    "latent-vs-pixels": latent.latent_vs_pixels,
    "extractor-pretraining": latent.extractor_pretraining,
    "perceptual-losses": decoder.perceptual_losses,
    "forcing": objectives.forcing,
    "few-step": objectives.few_step,
    "multiplayer-budget": scaling.multiplayer_budget,
    "data-scaling": scaling.data_scaling,
    "model-scaling": scaling.model_scaling,
    "extractor-choice": latent.extractor_choice,
    "extractor-layers": latent.extractor_layers,
    "bottleneck": latent.bottleneck,
    "latent-rate": latent.latent_rate,
    "compression-placement": latent.compression_placement,
    "loss-balancing": decoder.loss_balancing,
    "decoder-size": decoder.decoder_size,
    "upsample-placement": decoder.upsample_placement,
    "context-noise": objectives.context_noise,
    "controllability": objectives.controllability,
}


# These ablations have a claim on reconstruction. NAME-codec tests it on the arena's rich pictures,
# with no world model. For the first four it is the paper's main claim.
OF_RECONSTRUCTION = "extractor-layers", "loss-balancing", "decoder-size", "upsample-placement"
OF_CODECS = *OF_RECONSTRUCTION, "extractor-pretraining", "perceptual-losses", "latent-rate"
BEHAVIOUR = "cross-view-attention", "emergent", "failures"  # the rest of MIRA's experiments
# The experiment and the game that decide each of MIRA's main claims in the tally. `failures` is
# left out, since failing where the paper fails is no agreement.
COUNTED = tuple(
    (name + CODEC, ARENA) if name in OF_RECONSTRUCTION else (name, TABLE)
    for name in (*ABLATIONS, *BEHAVIOUR)
    if name != "failures"
)


def ablation_names(game: str) -> list[str]:
    return [*ABLATIONS, *(name + CODEC for name in OF_CODECS if game == ARENA)]


def untried(name: str, scale: str, game: str) -> Experiment:
    """That ablation, with every arm at the usual learning rate."""
    if name not in (known := ablation_names(game)):
        raise MiraError(f"The {game} has no ablation {name!r}. Choose one of: {', '.join(known)}.")
    return ABLATIONS[name.removesuffix(CODEC)](Setting(scale, game, name.endswith(CODEC)))


def _ablations(game: str) -> dict[str, Callable[[str], Experiment]]:
    def at(name: str, scale: str) -> Experiment:
        return tried(untried(name, scale, game))

    return {name: partial(at, name) for name in ablation_names(game)}


# Each game's experiments, in the order in which they are recorded.
EXPERIMENTS: dict[str, dict[str, Callable[[str], Experiment]]] = {
    ARENA: {
        "cross-view-attention": cross_view_attention,
        "emergent": emergent,
        "failures": failures,
        **_ablations(ARENA),
        "memory": memory,
        "generalisation": generalisation,
        "intentions": intentions,
        "reward": rewards,
    },
    TABLE: {
        "spoiled-views": additions.spoiled_views,
        "departures": additions.departures,
        "cross-view-attention": partial(cross_view_attention, game=TABLE),
        "emergent": table_emergent.emergent,
        "failures": table_failures.failures,
        **_ablations(TABLE),
        "generalisation": table_generalisation.generalisation,
        "reward": table_reward.rewards,
        "agent": agent,
    },
}
NAMES = tuple(EXPERIMENTS[ARENA])
ONE_GAME = {  # why each of these has only one
    "spoiled-views": "its arms are the table's recipe, and it finds the puck by its colour",
    "departures": "its arms are changes to the table's recipe",
    "agent": "its policies find the bodies and the goals by their colours",
    "memory": "it tests a camera that looks away and back, and a view of the table hides nothing",
    "intentions": "its words describe the flight of a camera through the arena",
    **{
        name + CODEC: "it compares codecs' copies, and flat discs are too easy to copy"
        for name in OF_CODECS
    },
}


def define(name: str, scale: str = "cpu", game: str = ARENA) -> Experiment:
    """The experiment of that name. `dataclasses.replace` gives it other arms or claims."""
    check_scale(scale)
    known = EXPERIMENTS[check_game(game)]
    if name == "preference":
        raise MiraError("The preference study needs people. Chapter 14 shows how to run one.")
    if name not in known and name in ONE_GAME:
        (other,) = (each for each, names in EXPERIMENTS.items() if name in names)
        raise MiraError(
            f"{name} runs only on the {other}: {ONE_GAME[name]}. "
            f'Give `--game {other}`, or in Python `game="{other}"`.'
        )
    if name not in known:
        raise MiraError(f"Unknown experiment {name!r}. Choose one of: {', '.join(known)}.")
    if scale == "paper":
        raise MiraError(f"{name} needs the {game}'s simulator. Choose a smaller scale than paper.")
    return known[name](scale)


def below_gate(result: Result) -> bool:
    """Whether it tests MIRA's claims on the arena's small world models, which fail the gate.

    They lose the ball within seconds, so no tally counts such a result.
    """
    return (result.game, result.scale) == (ARENA, "cpu") and result.name in (*ABLATIONS, *BEHAVIOUR)


def statuses(scale: str = "cpu", game: str = ARENA) -> list[dict[str, Any]]:
    """Of each recorded result, or where there is none, of the reader's last run."""
    shipped, found = load(device="cpu", game=game), []
    today: dict[str, Numbers] = {}
    for name in EXPERIMENTS[game]:
        experiment, book = define(name, scale, game), recorded(name, scale, game)
        result = book or latest(name, scale, game)
        changed = why_stale(result, experiment, shipped, today) if result else []
        found.append(
            {
                "name": name,
                "game": game,
                "paper": experiment.paper,
                "verdict": result and result.verdict,
                "scale": scale,
                "stale": bool(changed),
                "changed": changed,
                "source": result and ("recorded" if book else "yours"),
                "counted": (name, game) in COUNTED,
                "below_gate": bool(result and below_gate(result)),
            }
        )
    return found


def unrecorded(scale: str = "cpu", game: str = ARENA) -> list[str]:
    """The experiments whose recorded result is missing or stale."""
    found = statuses(scale, game)
    return [each["name"] for each in found if each["source"] != "recorded" or each["stale"]]
