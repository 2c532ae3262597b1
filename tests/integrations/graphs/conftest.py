import pytest

from tests.integrations.graphs.emulation import EmulatedGraph, emulate_cuda_graphs


@pytest.fixture
def emulation():
    """Emulate CUDA graphs. The value has the number of replays as `replay_count`."""
    EmulatedGraph.replay_count = 0
    with emulate_cuda_graphs():
        yield EmulatedGraph
