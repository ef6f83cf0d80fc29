"""Distributed, elastic LightGBM. docs/lightgbm.md is the manual."""

from raymesh.lightgbm._own_loop import get_network_params, network
from raymesh.lightgbm._result import TrainResult
from raymesh.lightgbm._train import train

__all__ = ["TrainResult", "get_network_params", "network", "train"]
