"""Dynamic loss scaling for fp16, with the settings of torch.amp.GradScaler.

GradScaler itself would pass over the gradients twice more, and under FSDP start a collective for each shard. The
gradient norm has already told every rank whether the step overflowed.
"""

from dataclasses import dataclass

_STEPS_TO_GROW = 2000


@dataclass
class LossScale:
    scale: float = 2.0**16
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        if overflowed:
            self.scale /= 2
            self.good_steps = 0
            return
        self.good_steps += 1
        if self.good_steps == _STEPS_TO_GROW:
            self.scale *= 2
            self.good_steps = 0
