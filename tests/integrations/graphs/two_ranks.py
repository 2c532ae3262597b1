"""One rank of a graphed and an eager run on CPUs. It saves the parameters of each run."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.integrations.graphs.emulation import EmulatedGraph, emulate_cuda_graphs
from tests.integrations.graphs.training import AwkwardSteps, run_training


class OnTwoCpus:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.world_size = 2

    def _setup_ddp(self):
        pass

    def validate(self):
        return {}, 0.0

    def final_eval(self):
        dist.barrier()


def main():
    dist.init_process_group("gloo")
    initialize = DistributedDataParallel.__init__
    DistributedDataParallel.__init__ = lambda *args, device_ids, **kwargs: initialize(*args, **kwargs)
    for name in ("graphed", "eager"):
        with emulate_cuda_graphs():
            trainer = run_training(
                sys.argv[1], Path(sys.argv[2]), OnTwoCpus, AwkwardSteps, cuda_graphs=name == "graphed"
            )
        weights = [parameter.detach() for parameter in trainer.model.parameters()]
        torch.save({"weights": weights, "replay_count": EmulatedGraph.replay_count}, f"{name}-{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
