"""Tells Lightning who this rank is, so that it neither guesses nor starts processes."""

from pytorch_lightning.plugins.environments import ClusterEnvironment

from trainer_app.protocol.rank import Place


class KnownCluster(ClusterEnvironment):
    """Answers Lightning's questions from the rank's `Place`, and ignores its attempts to set it."""

    def __init__(self, place: Place) -> None:
        self._place = place

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self._place.address

    @property
    def main_port(self) -> int:
        return self._place.port

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._place.world_size

    def set_world_size(self, size: int) -> None:
        pass

    def global_rank(self) -> int:
        return self._place.rank

    def set_global_rank(self, rank: int) -> None:
        pass

    def local_rank(self) -> int:
        return self._place.local_rank

    def node_rank(self) -> int:
        return self._place.node
