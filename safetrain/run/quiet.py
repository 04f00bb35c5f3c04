"""Keeping other libraries' chatter off the terminal. What matters in it is said as findings."""

import logging
import os
import warnings

import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars


def quieten_libraries(show_downloads: bool) -> None:
    """TRANSFORMERS_VERBOSITY, if set, is left in charge."""
    if "TRANSFORMERS_VERBOSITY" in os.environ:
        return
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if show_downloads:
        enable_progress_bars()
    for name in ("huggingface_hub", "accelerate"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # accelerate imports DeepSpeed wherever it is installed, and DeepSpeed resets its own level.
    logging.getLogger("DeepSpeed").disabled = True
    warnings.filterwarnings("ignore", module="accelerate.*|peft.*|PIL.*|transformers.*|huggingface_hub.*")
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed.*")
    # Layers' outputs are copied where they are views, and nothing writes to the model's own.
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
