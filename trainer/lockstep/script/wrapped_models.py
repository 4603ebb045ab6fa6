"""What one training knows of the DDP wrappers around its models."""

from collections.abc import Mapping

from torch.nn.parallel import DistributedDataParallel

from lockstep.script import peers, wrappers
from lockstep.script.items import Model
from lockstep.script.own_state import OwnState
from lockstep.script.rank_states import RankStates


class WrappedModels:
    """Tells each model what its wrapper reduces, and spares the wrapper its broadcasts."""

    def __init__(self, models: Mapping[str, Model], ranks: RankStates) -> None:
        self._models = {
            name: one for name, one in models.items() if not (one.is_opaque or one.is_kept_alike)
        }
        self._ranks = ranks
        self._found: list[DistributedDataParallel] = []
        self._broadcasts: list[wrappers.LocalBroadcast] = []

    def find(self, own: OwnState | None, *, is_live: bool) -> None:
        """Call it again later, since the script may wrap its model after `resume`."""
        if self._found:
            return
        self._found = found = wrappers.wrappers_of([one.given for one in self._models.values()])
        for wrapper in found:
            wrappers.pin_buckets(wrapper)
        wrapped = {parameter for wrapper in found for parameter in wrapper.parameters()}
        for name, model in self._models.items():
            model.is_kept_alike = wrappers.keep_alike(found, model.target)
            if own and not wrapped.isdisjoint(model.target.parameters()):
                own.models[name].reduced = {id(one) for one in wrapped if one.requires_grad}
            for wrapper in found:
                spans_job = wrapper.process_group.size() == peers.size() > 1
                if own and is_live and spans_job and wrapper.module is model.target:
                    self._spare_broadcast(wrapper, name, own)

    def _spare_broadcast(self, wrapper: DistributedDataParallel, name: str, own: OwnState) -> None:
        def take_rank_zeros() -> None:
            if peers.rank():
                own.models[name].take_statistics(name, self._ranks.latest)

        if wrappers.has_only_statistics(wrapper):
            self._broadcasts.append(wrappers.LocalBroadcast(wrapper, take_rank_zeros))

    def note_statistics(self, *, are_fresh: bool) -> None:
        """Whether every rank has rank 0's from an exchange, with no forward pass since."""
        for broadcast in self._broadcasts:
            broadcast.is_fresh = are_fresh
