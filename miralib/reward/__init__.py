"""WMReward: prefer the video that a predictive model finds least surprising."""

from miralib.reward.rewards import Reward, rate, reward
from miralib.reward.search import best_of
from miralib.reward.steering import Steering, steer
from miralib.reward.surprise import Windows

__all__ = ["Reward", "Steering", "Windows", "best_of", "rate", "reward", "steer"]
