"""A whole model on each rank: one process, or DistributedDataParallel."""

from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.models.hub import HfModel
from safetrain.models.memory import release_memory
from safetrain.strategies.base import ComputeTerms, MakeOptimizer, Terms, Totals, share_of_loss
from safetrain.strategies.buckets import BucketGradients
from safetrain.strategies.embeddings import SparseLookups, average_gradient, trained_embeddings, untied_embeddings
from safetrain.strategies.hardware import Hardware
from safetrain.strategies.native import NativeStrategy
from safetrain.strategies.options import StrategyOptions
from safetrain.strategies.storage import storage_dtypes
from safetrain.tasks.core.batch import Batch


class _ModelWithLoss(nn.Module):
    """The model, with the loss as its only output.

    DDP copies every output, and looks for unused parameters from all of them. Logits are too large to copy.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute_loss: Callable[[nn.Module], Tensor]) -> Tensor:
        return compute_loss(self.model)


class Ddp(NativeStrategy):
    """Gradients are all-reduced during the last micro-batch's backward pass.

    The micro-batches before it enter no collective, so ranks may run unequal numbers of them.
    """

    def __init__(
        self, model: HfModel, make_optimizer: MakeOptimizer, hardware: Hardware, options: StrategyOptions
    ) -> None:
        super().__init__(model, make_optimizer, hardware, options)
        for weight, dtype in storage_dtypes(model, hardware, options).items():
            weight.data = weight.data.to(hardware.device, dtype, copy=True)
        model.to(hardware.device)
        # On GPUs it is cheaper to send a whole embedding matrix than to wait for the device to list its touched rows.
        between_cpus = hardware.world.size > 1 and hardware.device.type == "cpu" and options.trains
        self._embeddings = untied_embeddings(model) if between_cpus else []
        self._lookups = self._sparse_lookups()
        self._wrap()
        if options.trains:
            self.optimizer = make_optimizer(model)

    def _sparse_lookups(self) -> SparseLookups | None:
        """For the largest table, unless DDP all-reduces it. On a GPU a sparse gradient would make the host wait."""
        hardware = self.hardware
        if hardware.device.type != "cpu" or len(hardware.replicas) > 1 or not self.options.sparse_lookups:
            return None
        tables = trained_embeddings(self.model) if hardware.world.size == 1 else self._embeddings
        return SparseLookups(self.model, max(tables, key=len)) if tables else None

    def _wrap(self) -> None:
        self._wrapped: nn.Module = _ModelWithLoss(self.model)
        self._buckets: BucketGradients | None = None
        if self.hardware.world.size == 1 or not self.options.trains:
            return
        for embedding in self._embeddings:
            embedding.requires_grad_(False)  # DDP leaves out what is frozen when it is built.
        self._reduced = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._buckets = BucketGradients(self._reduced)
        self._wrapped = DistributedDataParallel(
            self._wrapped,
            device_ids=[self.hardware.device] if self.hardware.device.type == "cuda" else None,
            # Which parameters a step uses can change from step to step, as with LayerDrop or routed experts.
            find_unused_parameters=True,
            # Each rank keeps the statistics of its own batches, until it scores.
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
        )
        self._buckets.adopt_views()
        for embedding in self._embeddings:
            embedding.requires_grad_(True)

    def _unwrap(self) -> None:
        if self._buckets:
            self._buckets.close()
        del self._wrapped

    def accumulate(self, compute: ComputeTerms, batch: Batch, totals: Totals, last: bool) -> Tensor:
        wrapped = self._wrapped
        with wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) and not last else nullcontext():
            loss: Tensor = wrapped(lambda model: share_of_loss(self._terms(model, compute, batch), totals))
            with self._buckets.reducing(loss) if self._buckets and last else nullcontext():
                self._backward(loss)
        if last:
            self._reduce_embeddings()
        return loss.detach()

    def _terms(self, model: nn.Module, compute: ComputeTerms, batch: Batch) -> Terms:
        with self.autocast():
            return compute(model, self.placed(batch))

    def _reduce_embeddings(self) -> None:
        for embedding in self._embeddings:
            average_gradient(embedding)

    def abandon_step(self) -> None:
        if self._buckets and not self._buckets.finish_reduction():
            # This pass joins the other ranks' all-reduces. It reaches every parameter, and needs no memory.
            self._wrapped(lambda model: sum(parameter.sum() for parameter in self._reduced)).backward()
        self._reduce_embeddings()

    def zero_grad(self) -> None:
        super().zero_grad()
        if self._buckets:
            self._buckets.zero()

    def recover(self) -> None:
        """DDP tidies up at the end of a backward pass, which one that raised never reached. So it is built anew."""
        self.zero_grad()
        if self._buckets:
            self._unwrap()
            release_memory()
            self._wrap()

    def close(self) -> None:
        if self.options.trains:
            self.optimizer.state.clear()
        if self._lookups:
            self._lookups.close()
        self._unwrap()
