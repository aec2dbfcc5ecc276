"""One step of gradient descent, written so that a CUDA graph can replay it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from lfads_suite.data.batch import Batch
from lfads_suite.training.averaging import WeightAverage, unflatten_like
from lfads_suite.training.protocols import Differentiable


class GradientStep:
    """The gradient, its clipping, weight decay, the optimiser's update and the weight average.

    Every number that changes during a fit reaches the step through the model's knobs, which are on the device.

    Args:
        model: Supplies the loss and the schedule.
        optimizer: Any torch optimiser. Only a fused one is part of the graph; another runs after it.
        reference_rate: Each group's `lr` is multiplied by the schedule's `learning_rate` over this.
        average: Updated after each step.
        sum_over_ranks: An all-reduce, if several processes share each batch.
        step_optimizer: Lightning's wrapper of `optimizer.step`, which counts steps and calls hooks.
    """

    def __init__(
        self,
        model: Differentiable,
        optimizer: Optimizer,
        reference_rate: float,
        average: WeightAverage,
        sum_over_ranks: Callable[[Tensor], Tensor] | None = None,
        step_optimizer: Callable[[], object] | None = None,
    ):
        self.model = model
        self.optimizer = optimizer
        self.reference_rate = reference_rate
        self.average = average
        self._sum_over_ranks, self._step_optimizer = sum_over_ranks, step_optimizer or optimizer.step
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = optimizer.param_groups
        decayed = {p for p in model.decayed_parameters() if p.requires_grad}
        self._decayed = [[p.detach() for p in group["params"] if p in decayed] for group in groups]
        self.gradient = torch.zeros_like(average.mean)
        self._gradients = unflatten_like(self.gradient, self._parameters)
        self._gradient_sum: Tensor | float = 0.0  # of the batches since the last update
        self._summed_count = 0
        is_whole = sum_over_ranks is None and model.accumulate_grad_batches == 1
        # A cyclic scheduler marks a group with max_momentum. A graph would freeze the momentum that it varies.
        is_capturable = all(group.get("fused") and "max_momentum" not in group for group in groups)
        self._is_update_in_graph = model.uses_cuda_graphs and is_whole and is_capturable
        function = self._run_whole_step if self._is_update_in_graph else self.compute_gradients
        self.graph = model.wrap_in_cuda_graph(function, self._get_state)
        if model.device.type == "cpu":  # this check would search for a GPU's driver at every step
            vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None
        for group in groups:
            if "capturable" in group and group.get("fused"):
                group["capturable"] = self._is_update_in_graph

    def run(self, batch: Batch, fraction: float = 1.0, is_update_due: bool = True) -> dict[str, Tensor]:
        """Train on `batch`, which is `fraction` of the trials that the ranks share. Return the terms to log.

        Without `is_update_due` the gradient is only accumulated.
        """
        values = self.model.schedule(self.model.training_state.step)
        factor = values["learning_rate"] / self.reference_rate
        self._learning_rates = [float(group["lr"]) * factor for group in self.optimizer.param_groups]
        values |= {f"lr_{index}": rate for index, rate in enumerate(self._learning_rates)}
        self._knobs = self.model.set_knobs(values)
        self.average.load_training_weights()
        terms = self.graph(batch)
        if self._is_update_in_graph:
            self._step_optimizer()  # no parameter has a gradient now, so this only counts the step
        else:
            if self._sum_over_ranks is not None:
                total = self._sum_over_ranks(torch.cat([self.gradient, terms]) * fraction)
                self.gradient.copy_(total[: -len(terms)])
                terms = total[-len(terms) :]
            if self.model.accumulate_grad_batches > 1:
                self._accumulate(is_update_due)
            if is_update_due:
                terms = self._apply_gradients(terms, self._step_optimizer)
        names = [*self._term_names, "learning_rate", "gradient_norm"]
        return dict(zip(names, terms.unbind(), strict=False))

    def compute_gradients(self, batch: Batch) -> Tensor:
        """Write the gradient of the loss to `self.gradient`, and return the loss terms as one vector."""
        device_type, is_mixed = self.model.device.type, self.model.mixed_precision
        with torch.autocast(device_type, torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            terms = self.model.loss_terms(batch)
        self._term_names = list(terms)
        gradients = torch.autograd.grad(terms["loss"], self._parameters, materialize_grads=True)
        torch.cat([gradient.flatten() for gradient in gradients], out=self.gradient)
        return torch.stack([term.detach().float() for term in terms.values()])

    def _accumulate(self, is_update_due: bool) -> None:
        self._gradient_sum, self._summed_count = self.gradient + self._gradient_sum, self._summed_count + 1
        if is_update_due:
            self.gradient.copy_(self._gradient_sum / self._summed_count)
            self._gradient_sum, self._summed_count = 0.0, 0

    def _run_whole_step(self, batch: Batch) -> Tensor:
        return self._apply_gradients(self.compute_gradients(batch), self.optimizer.step)

    @torch.no_grad()
    def _apply_gradients(self, terms: Tensor, step_optimizer: Callable[[], object]) -> Tensor:
        knobs, groups, norm = self._knobs, self.optimizer.param_groups, self.gradient.norm()
        self.gradient.mul_((knobs["gradient_clip"] / norm).clamp(max=1))
        for index, decayed in enumerate(self._decayed):
            if decayed:  # AdamW's decay, applied here because an optimiser takes its own as a Python number
                torch._foreach_mul_(decayed, (1 - knobs[f"lr_{index}"] * knobs["weight_decay"]).clamp(min=0))
        scheduled_rates = [group["lr"] for group in groups]
        for index, group in enumerate(groups):
            group["lr"] = knobs[f"lr_{index}"] if self._is_update_in_graph else self._learning_rates[index]
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient
        try:
            step_optimizer()
        finally:
            for group, rate in zip(groups, scheduled_rates, strict=True):
                group["lr"] = rate
            for parameter in self._parameters:
                parameter.grad = None
        self.average.update(knobs["average_rate"])
        return torch.cat([terms, torch.stack([knobs["lr_0"], norm])])

    def _get_state(self) -> list[Tensor]:
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        return [*self._parameters, *filter(torch.is_tensor, moments), self.average.mean]
