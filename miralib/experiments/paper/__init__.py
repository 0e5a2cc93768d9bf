"""The papers' experiments. Each is a function from a scale to its arms and claims."""

from typing import Any

from miralib.errors import MiraError
from miralib.experiments.definition import Experiment, check_scale
from miralib.experiments.paper import decoder, latent, objectives, scaling
from miralib.experiments.paper.attention import cross_view_attention
from miralib.experiments.paper.emergent import emergent
from miralib.experiments.paper.failures import failures
from miralib.experiments.paper.others.generalisation import generalisation
from miralib.experiments.paper.others.intentions import intentions
from miralib.experiments.paper.others.memory import memory
from miralib.experiments.paper.others.reward import rewards
from miralib.experiments.rehearsal import Numbers
from miralib.experiments.results import latest, recorded
from miralib.experiments.staleness import why_stale
from miralib.loading import load

# In the order in which they are recorded: the eight ablations that matter most come first.
EXPERIMENTS = {
    "cross-view-attention": cross_view_attention,
    "emergent": emergent,
    "failures": failures,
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
    "memory": memory,
    "generalisation": generalisation,
    "intentions": intentions,
    "reward": rewards,
}
NAMES = tuple(EXPERIMENTS)


def define(name: str, scale: str = "cpu") -> Experiment:
    """The experiment of that name. `dataclasses.replace` gives it other arms or claims."""
    check_scale(scale)
    if name == "preference":
        raise MiraError("The preference study needs people. Chapter 14 shows how to run one.")
    if name not in EXPERIMENTS:
        raise MiraError(f"Unknown experiment {name!r}. Choose one of: {', '.join(NAMES)}.")
    if scale == "paper":
        raise MiraError(f"{name} needs the arena's simulator. Choose smoke, cpu or gpu scale.")
    return EXPERIMENTS[name](scale)


def statuses(scale: str = "cpu") -> list[dict[str, Any]]:
    """Of each recorded result, or where there is none, of the reader's last run."""
    shipped, found = load(device="cpu"), []
    today: dict[str, Numbers] = {}
    for name in NAMES:
        experiment, book = define(name, scale), recorded(name, scale)
        result = book or latest(name, scale)
        changed = why_stale(result, experiment, shipped, today) if result else []
        found.append(
            {
                "name": name,
                "paper": experiment.paper,
                "verdict": result and result.verdict,
                "scale": scale,
                "stale": bool(changed),
                "changed": changed,
                "source": result and ("recorded" if book else "yours"),
            }
        )
    return found


def unrecorded(scale: str = "cpu") -> list[str]:
    """The experiments whose recorded result is missing or stale."""
    found = statuses(scale)
    return [each["name"] for each in found if each["source"] != "recorded" or each["stale"]]
