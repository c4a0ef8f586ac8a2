"""A method with state: ADAPT with replayed images, a learned loss weight and a class counter.

python examples/replay.py protocol voc/15-1 --preset resnet18_cpu CONT.METHOD replay
"""

from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from adapt.cli import main
from adapt.continual import METHOD_REGISTRY, ContinualMask2Former, Lesson, StepContext
from adapt.data.augmentation import TrainAugmentation
from adapt.data.dataset_mapper import SampleKey, TrainMapper
from adapt.data.step_dataset import ReplaySample, StepDataset
from adapt.methods import Adapt
from adapt.modeling.criterion import Criterion
from adapt.structures import QueryOutputs, Target

IMAGES_PER_STEP = 4


@METHOD_REGISTRY.register()
class Replay(Adapt):
    @configurable
    def __init__(self, *, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kd_log_scale = nn.Parameter(torch.zeros(()))
        self.register_buffer("target_counts", torch.zeros(num_classes))  # grows with each step
        # Empty buffers take the shapes of the stored ones.
        self.register_buffer("images", torch.empty(0, dtype=torch.uint8))  # [n, H, W, 3]
        self.register_buffer("segment_maps", torch.empty(0, dtype=torch.int16))  # [n, H, W]
        self.register_buffer("labels", torch.empty(0, dtype=torch.int64))  # of all n images

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return super().from_config(cfg) | {"num_classes": sum(map(len, cfg.MODEL.CLASSES))}

    def select_training_data(self, step_dataset: StepDataset) -> StepDataset:
        segment_maps = self.segment_maps.cpu()
        labels = self.labels.cpu().split([int(m.max()) for m in segment_maps])
        targets = map(Target, segment_maps, labels)
        samples = map(ReplaySample, self.images.cpu().numpy(), targets)
        return step_dataset.add_replay_samples(list(samples))

    def losses(
        self, criterion: Criterion, lesson: Lesson, student: QueryOutputs
    ) -> dict[str, Tensor]:
        losses = super().losses(criterion, lesson, student)
        loss_kd = losses["loss_kd"] * (-self.kd_log_scale).exp() + self.kd_log_scale
        return losses | {"loss_kd": loss_kd}

    def update_state(self, lesson: Lesson, student: QueryOutputs) -> None:
        labels = torch.cat([target.classes for target in lesson.targets.to_list()])
        counts = labels.bincount(minlength=len(self.target_counts))
        if dist.is_initialized():  # only the main process's buffers are saved
            dist.all_reduce(counts)
        self.target_counts += counts

    def finish_step(self, model: ContinualMask2Former, step: StepContext) -> None:
        """Store a few of the step's images with their targets."""
        super().finish_step(model, step)
        mapper = TrainMapper(step.step_dataset, TrainAugmentation(step.cfg), seed=())
        for image_index in step.step_dataset.image_indices[:IMAGES_PER_STEP]:
            example = mapper[SampleKey(image_index, 0)]
            image, (segment_map, classes) = example["image"].permute(1, 2, 0), example["target"]
            self.images = torch.cat([self.images, image[None].to(model.device)])
            self.segment_maps = torch.cat([self.segment_maps, segment_map[None].to(model.device)])
            self.labels = torch.cat([self.labels, classes.to(model.device)])


if __name__ == "__main__":
    main()
