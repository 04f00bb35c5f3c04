"""Keeping each gradient in DDP's buckets and nowhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from safetrain.library_internals import zero_all_


class BucketGradients:
    """Makes every micro-batch accumulate straight into the buckets that DDP all-reduces.

    `gradient_as_bucket_view` alone is not enough: once `.grad` is None, autograd allocates a second gradient. Zeroing
    `.grad` instead would let the optimizer decay weights that the step never used. So `.grad` is None between steps,
    and becomes its view of the bucket when the parameter's first gradient arrives.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        """Call this before DDP wraps the parameters, and `adopt_views` afterwards."""
        self._parameters = parameters
        self._views: dict[Tensor, Tensor] = {}
        self._reached: set[Tensor] = set()
        self._unreached: list[Tensor] | None = None
        self._hooks = [each.register_hook(partial(self._on_gradient, each)) for each in parameters]
        for parameter in parameters:
            # DDP replaces a gradient that it finds with a view of its bucket.
            parameter.grad = _zeros_without_memory(parameter)

    def adopt_views(self) -> None:
        for parameter in self._parameters:
            assert parameter.grad is not None
            self._views[parameter] = parameter.grad
            parameter.grad = None

    def _on_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        self._reached.add(parameter)
        if gradient is not None and parameter.grad is None:
            parameter.grad = self._views[parameter]

    @contextmanager
    def reducing(self, loss: Tensor) -> Iterator[None]:
        """Surrounds the backward pass in which DDP all-reduces, so that `finish_reduction` can end it if it raises."""
        self._reached.clear()
        try:
            yield
        except Exception:
            self._unreached = [each for each in _leaves(loss) if each in self._views and each not in self._reached]
            raise

    def finish_reduction(self) -> bool:
        """Gives DDP zeros for the gradients that it still waits for. Returns False if no reduction was cut short."""
        if self._unreached is None:
            return False
        torch.autograd.backward(self._unreached, [_zeros_without_memory(each) for each in self._unreached])
        self._unreached = None
        return True

    def zero(self) -> None:
        zero_all_(list(self._views.values()))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._views.clear()


def _zeros_without_memory(parameter: Tensor) -> Tensor:
    return parameter.new_zeros(()).expand_as(parameter)


def _leaves(loss: Tensor) -> list[Tensor]:
    """Lists the tensors that the loss would give a gradient. DDP has already marked all others as unused."""
    pending = [loss.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        for parent, _ in node.next_functions if node else ():
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return [leaf for node in seen if (leaf := getattr(node, "variable", None)) is not None]
