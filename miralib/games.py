"""Which game a model has learned."""

from typing import TYPE_CHECKING

from miralib.errors import MiraError

if TYPE_CHECKING:
    from miralib.model import Model


def knows_arena(model: "Model") -> bool:
    """Its opening is then a match that the simulator can play again."""
    return model.opening.match_seed is not None


def check_arena(model: "Model", purpose: str) -> None:
    """Refuse a model of another game, whose figures in the arena would mean nothing."""
    if not knows_arena(model):
        raise MiraError(
            f"{purpose} needs the arena's simulator, and this model was trained on another game. "
            "`miralib evaluate` scores it on matches of its own."
        )
