"""Learning to do what another super-resolution model does."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from densenas.digests import text_digest, weights_digest
from densenas.graph.copying import copied
from densenas.tasks.base import Batch, Part
from densenas.tasks.sr.data.cache import Progress
from densenas.tasks.sr.data_settings import DataSettings, LossSettings
from densenas.tasks.sr.enlarging.tiling import Enlarger
from densenas.tasks.sr.task import SuperResolution


class ImageDistillation(SuperResolution):
    """The images are inputs as they are, and the target is what a frozen `teacher` makes of them.

    This keeps what the teacher was trained for, such as removing blur, without its training data.

    >>> from densenas.tasks.sr.bicubic import Bicubic
    >>> task = ImageDistillation(Bicubic(2), scale=2)
    >>> task.evaluate(Bicubic(2))["linf"]
    0.0
    """

    replayable = False  # the teacher is the user's code

    def __init__(
        self,
        teacher: nn.Module,
        scale: int = 2,
        data: DataSettings | None = None,
        loss: LossSettings | None = None,
        *,
        progress: Progress | None = None,
    ) -> None:
        self.teacher = copied(teacher).eval().requires_grad_(False)
        self._teacher_digest = weights_digest(self.teacher)
        self._placed: tuple[torch.device, torch.dtype] | None = None
        teach = Enlarger(self.teacher, scale)
        self._channels_last = teach.channels_last
        super().__init__(scale, data, loss, progress=progress)
        self._crops = [(image, teach(image)) for image, _ in self._crops]

    def batches(self, part: Part, seed: int, start: int = 0) -> Iterator[Batch]:
        return (batch[:1] for batch in super().batches(part, seed, start))

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        (images,) = batch
        if self._placed != (images.device, images.dtype):
            self._placed = images.device, images.dtype
            self.teacher.to(images)
        with torch.no_grad():
            target = self.teacher(images if self._channels_last else images.contiguous())
        return super().loss(output, (images, target))

    def fingerprint(self) -> str:
        return text_digest([super().fingerprint(), self._teacher_digest])

    def _reduction(self) -> int:
        return 1
