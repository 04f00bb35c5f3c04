"""What a command changes in its process, and putting it back for a caller that lives on."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from safetrain.models.randomness import random_state_kept


def quieten_libraries(show_downloads: bool) -> None:
    """What matters in their warnings is said as findings. TRANSFORMERS_VERBOSITY, if set, is left in charge."""
    if "TRANSFORMERS_VERBOSITY" in os.environ:
        return
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if show_downloads:
        enable_progress_bars()
    for name in ("huggingface_hub", "accelerate", "bitsandbytes"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # accelerate imports DeepSpeed wherever it is installed, and DeepSpeed resets its own level.
    logging.getLogger("DeepSpeed").disabled = True
    warnings.filterwarnings("ignore", module="accelerate.*|peft.*|PIL.*|transformers.*|huggingface_hub.*")
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed.*")
    # Its successor is missing from the older releases of torch that safetrain runs on.
    warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
    # Layers' outputs are copied where they are views, and nothing writes to the model's own.
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")


@contextmanager
def process_restored() -> Iterator[None]:
    environment = dict(os.environ)
    path = list(sys.path)
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    linear = torch.nn.functional.linear  # ZeRO-3 replaces it.
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    try:
        with _logging_restored(), random_state_kept():
            yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.nn.functional.linear = linear
        if gpu is not None:
            torch.cuda.set_device(gpu)


@contextmanager
def _logging_restored() -> Iterator[None]:
    names = ("transformers", "huggingface_hub", "accelerate", "bitsandbytes", "DeepSpeed")
    loggers = [logging.getLogger(name) for name in names]
    before = [(each.level, each.disabled) for each in loggers]
    bars = transformers.logging.is_progress_bar_enabled()
    no_downloads = are_progress_bars_disabled()
    try:
        with warnings.catch_warnings():
            yield
    finally:
        for logger, (level, disabled) in zip(loggers, before, strict=True):
            logger.setLevel(level)
            logger.disabled = disabled
        if bars:
            transformers.logging.enable_progress_bar()
        (disable_progress_bars if no_downloads else enable_progress_bars)()
