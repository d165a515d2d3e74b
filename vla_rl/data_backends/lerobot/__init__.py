"""LeRobot datasets, read and written without the lerobot package."""

from vla_rl.data_backends.lerobot.backend import LeRobotData
from vla_rl.data_backends.lerobot.selection import LeRobotConfig
from vla_rl.data_backends.lerobot.writer import LeRobotWriter

__all__ = ["LeRobotConfig", "LeRobotData", "LeRobotWriter"]
