"""Scenarios that run on each of two ranks under torchrun. The arguments are a dataset of 19 images and a directory."""

import sys

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import TrainingArguments

import oblong
from oblong.integrations.accelerate import prepare
from oblong.integrations.torch import BatchSampler, Letterboxed, Loader, collate, gather
from oblong.integrations.transformers import Trainer


def check_inconsistent_ranks_are_refused(dataset):
    rank = dist.get_rank()
    with pytest.raises(oblong.OptionError, match="seed is 0 on rank 0 and 1 on rank 1"):
        Loader(dataset, 96, seed=rank)
    with pytest.raises(oblong.OptionError, match="images is 19 on rank 0 and 18 on rank 1"):
        Loader(dataset.subset(range(19 - rank)), 96)
    with pytest.raises(oblong.OptionError, match="too few" if rank else "Rank 1 failed.*too few"):
        Loader(dataset.subset(range(1 if rank else 19)), 96)
    with pytest.raises(oblong.OptionError, match="too few"):
        Loader(dataset.subset([0]), 96)


def check_evaluation_yields_each_image_once(dataset):
    for image_count in (1, 19):
        loader = Loader.for_evaluation(dataset.subset(range(image_count)), 96, 4)
        assert sorted(gather(index for batch in loader for index in batch.indices.tolist())) == list(range(image_count))


def check_second_sharding_is_refused(dataset):
    sampler = BatchSampler(dataset.sizes)
    loader = torch.utils.data.DataLoader(Letterboxed(range(19)), batch_sampler=sampler, collate_fn=collate)
    with pytest.raises(oblong.OptionError, match="shard them again"):
        Accelerator(cpu=True).prepare(loader)


def check_accelerate_syncs_at_last_batch(dataset):
    accelerator, sync_flags = Accelerator(cpu=True, gradient_accumulation_steps=4), []
    for _ in prepare(accelerator, Loader(dataset, 96, 2)):
        with accelerator.accumulate():
            sync_flags.append(accelerator.sync_gradients)
    assert sync_flags == [False, False, False, True, True]


class MeanIndexModel(torch.nn.Linear):
    def forward(self, indices, labels):
        return {"loss": labels.float().mean(), "logits": indices[:, None]}


def check_trainer_weights_uneven_batches(dataset, output_directory):
    def convert(batch):
        return dict.fromkeys(("indices", "labels"), torch.tensor(batch.indices))

    loader = Loader.for_evaluation(dataset, 96, 4, convert=convert)
    arguments = TrainingArguments(output_directory, use_cpu=True, ddp_backend="gloo")
    trainer = Trainer(MeanIndexModel(1, 1), arguments, eval_dataset=loader)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(9)
    assert sorted(trainer.predict(loader).predictions.ravel()) == list(range(19))


def main(data_path, output_directory):
    dataset = oblong.open_dataset(data_path)
    early_loader = Loader(dataset, 96)
    dist.init_process_group("gloo")
    with pytest.raises(oblong.OptionError, match=r"before torch\.distributed"):
        next(iter(early_loader))
    check_inconsistent_ranks_are_refused(dataset)
    check_evaluation_yields_each_image_once(dataset)
    check_second_sharding_is_refused(dataset)
    check_accelerate_syncs_at_last_batch(dataset)
    check_trainer_weights_uneven_batches(dataset, output_directory)
    print("scenarios passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
