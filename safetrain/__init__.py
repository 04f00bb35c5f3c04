"""Fine-tune Hugging Face models; a bad run is refused before step 1 with the row, the cause and the fix."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from safetrain.strategies.replicas import DataParallel, patch_data_parallel

__version__ = "0.1.0"
__all__ = ["DataParallel", "patch_data_parallel"]

# Each name is imported on first use, so that `import safetrain` does not import torch.
_HOMES = dict.fromkeys(__all__, "safetrain.strategies.replicas")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'safetrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
