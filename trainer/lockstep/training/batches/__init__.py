"""One rank's batches on the device, for each kind of source."""

from lockstep.collectives.group import Group
from lockstep.training.batches.base import Batches
from lockstep.training.batches.indexed import IndexedBatches
from lockstep.training.batches.streamed import StreamedBatches
from lockstep.training.sources.stream import Stream
from lockstep.training.state import TrainingState


def open_batches(state: TrainingState, group: Group) -> Batches:
    if isinstance(state.source, Stream):
        return StreamedBatches(state, state.source, group)
    return IndexedBatches(state, state.source, group.rank, group.size)
