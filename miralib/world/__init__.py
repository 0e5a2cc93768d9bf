"""The world model: a transformer that turns noise into the next latent, given the past and keys."""

from miralib.world.transformer import WorldConfig, WorldModel

__all__ = ["WorldConfig", "WorldModel"]
