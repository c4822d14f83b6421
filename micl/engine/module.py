"""The LightningModule that every stage extends: global batches, global loss means and keyed randomness."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from micl.distributed import collectives
from micl.engine.data_loading import LoadedBatch, Prefetch, map_tensors
from micl.engine.schedule import Schedule
from micl.engine.stage import Stage

LossTerms = dict[str, tuple[Tensor, Tensor | int]]
"""For each loss term: its sum over this rank's images, and this rank's contribution to its denominator."""


class StageModule(pl.LightningModule):
    """Trains one network. Subclasses implement `load` and `compute_losses`.

    A batch and its randomness depend only on the batch index. Any other `nn.Module` assigned as an attribute,
    such as a loss with parameters, is optimized and checkpointed too, but is not part of the final weights.

    Attributes:
        step: The number of completed optimizer steps.
        steps: The total number of optimizer steps.
    """

    prefetch: Prefetch = "threads"
    """Where `load` runs ahead of a GPU. `processes` is faster, but requires that `load` uses only the CPU."""

    def __init__(
        self, stage: Stage, network: nn.Module, schedule: Schedule, pool: Sequence[int] = ()
    ) -> None:
        """`pool` lists the indices of the training images. If it is empty, all images are used."""
        super().__init__()
        config = stage.context.trainer_config
        self.stage, self.network, self.data = stage, network, stage.context.data
        self.schedule = schedule.scale_to_world_size(collectives.get_world_size())
        self.pool = np.asarray(pool) if len(pool) else np.arange(len(self.data))
        scheduled_steps = self.schedule.count_steps(len(self.pool), config.accumulate_grad_batches)
        self.steps = min(scheduled_steps, config.step_limit or scheduled_steps)
        self.step = 0
        self._get_epoch_order = lru_cache(2)(
            lambda epoch: stage.generator("order", epoch).permutation(self.pool)
        )

    def load(self, indices: Sequence[int], generators: Sequence[np.random.Generator]) -> Any:
        """Returns the batch of the images at `indices`, given one random generator per image.

        The batch's tensors are then moved to the device. Workers may call this several steps ahead, so it
        must not modify the module or read its weights.
        """
        raise NotImplementedError

    def compute_losses(self, batch: Any) -> LossTerms:
        """Returns the same terms for every batch. They must depend on every parameter, even when zero."""
        raise NotImplementedError

    def get_parameter_groups(self) -> Iterable[Any]:
        """Returns the network's trainable parameters, or parameter groups as `torch.optim` takes them."""
        return [parameter for parameter in self.network.parameters() if parameter.requires_grad]

    def get_auxiliary_modules(self) -> nn.ModuleDict:
        """Returns the submodules that are not part of the network."""
        network_modules = set(self.network.modules())
        # The prefix avoids collisions with ModuleDict's own attributes, such as `training`.
        return nn.ModuleDict(
            {f"module_{name}": child for name, child in self.named_children() if child not in network_modules}
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning assigns the current hook's name about 50 times per step. nn.Module's type checks on each
        # assignment would be a large part of the loop's overhead.
        if (value is None or isinstance(value, str)) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def __getitem__(self, batch_index: int) -> Any:
        """Loads this rank's shard of a global batch."""
        start, pool_size = batch_index * self.schedule.batch, len(self.pool)
        positions = range(start, start + self.schedule.batch)
        positions = positions[collectives.get_rank() :: collectives.get_world_size()]
        indices = [
            int(self._get_epoch_order(position // pool_size)[position % pool_size]) for position in positions
        ]
        return self.load(indices, [self.stage.generator("photo", position) for position in positions])

    def on_before_batch_transfer(self, batch: LoadedBatch, dataloader_idx: int) -> Any:
        return batch.unwrap()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if device.type == "cpu":
            return batch
        return map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        accumulation = self.trainer.accumulate_grad_batches
        batch_index = self.step * accumulation + batch_idx % accumulation
        seed = int(self.stage.generator("dropout", batch_index, collectives.get_rank()).integers(2**62))
        generators: dict[str, Any] = {"cpu": torch.default_generator, "cuda": torch.cuda, "mps": torch.mps}
        generators[self.device.type].manual_seed(seed)

    def training_step(self, batch: Any, _: int) -> dict[str, Any]:
        """Returns the loss, and in `terms` (T,) this rank's contributions to the global means of `names`."""
        losses = self.compute_losses(batch)
        sums = torch.stack([total.float() for total, _ in losses.values()])
        zero = sums.new_zeros(())
        counts = collectives.all_reduce_sum(torch.stack([zero + count for _, count in losses.values()]))
        terms = sums / counts.clamp(min=1)
        self._last_terms = terms.detach()
        # DDP averages the gradients over ranks, but `terms` is already divided by the global denominators.
        loss = terms.sum() * collectives.get_world_size()
        return {"loss": loss, "names": tuple(losses), "terms": self._last_terms}

    def configure_optimizers(self) -> Any:
        groups = list(self.get_parameter_groups())
        groups = groups if groups and isinstance(groups[0], dict) else [{"params": groups}]
        groups = [group | {"params": list(group["params"])} for group in groups]
        covered = {*self.network.parameters(), *(item for group in groups for item in group["params"])}
        if auxiliary := [item for item in self.parameters() if item.requires_grad and item not in covered]:
            groups.append({"params": auxiliary})
        optimizer = self.schedule.build_optimizer(groups, self.stage.context.trainer_config)
        scheduler = self.schedule.build_scheduler(optimizer, self.steps)
        # Lightning would step ReduceLROnPlateau only after the checkpoint of that step has been written.
        scheduler_config = {"scheduler": scheduler, "interval": "step", "reduce_on_plateau": False}
        return {"optimizer": optimizer, "lr_scheduler": scheduler_config}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.step += 1

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(collectives.all_reduce_sum(self._last_terms).sum())
        else:
            scheduler.step()
