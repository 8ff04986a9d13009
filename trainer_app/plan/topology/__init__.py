"""Works out this process's place in the job, from the config and from whatever started it."""

from trainer_app.plan.topology.base import LOOPBACK, Topology
from trainer_app.plan.topology.detection import detect
from trainer_app.plan.topology.meeting import ports_for

__all__ = ["LOOPBACK", "Topology", "detect", "ports_for"]
