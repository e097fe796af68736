"""TRL's GRPOTrainer with minite's layers, sampler and losses. See docs/trl.md."""

from itertools import groupby
from math import gcd
from typing import Any

import torch
from torch import Tensor

import minite
from minite.adapters.common import Rollouts, refuse, require_version, update_normalizers, with_clip
from minite.model.modules import register
from minite.objective import LossOptions
from minite.quant.recipe import Recipe, RecipeLike
from minite.support.errors import InputError

require_version("trl", "1.20")

import trl  # noqa: E402


class GRPOTrainer(trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, and these.

    Args:
        recipe: of the linear layers and the sampler. `bf16` leaves the layers as they are.
        loss: by default TRIAGE. The PPO clip is TRL's `epsilon`, unless this sets its own.
        sampler: draw rollouts with minite's sampler, from the weights being trained.
        zero_gap: run the learner on the sampler's model too, which makes the gap exactly zero.
    """

    # TRL declares these as they are before its own set-up.
    args: Any
    model: Any
    _buffered_inputs: Any

    def __init__(
        self,
        *args: Any,
        recipe: RecipeLike = "nvfp4",
        loss: LossOptions | None = None,
        sampler: bool = True,
        zero_gap: bool = False,
        **kwargs: Any,
    ) -> None:
        self.recipe = Recipe.resolve(recipe)
        super().__init__(*args, **kwargs)
        loss = loss or LossOptions(correction="triage")
        self.loss_options = with_clip(loss, self.epsilon_low, self.epsilon_high)
        self._own_sampler, self._zero_gap = sampler, zero_gap
        self._sampler: minite.Sampler | None = None
        self._check_settings()
        if sampler:
            self._sampler = minite.Sampler(self._twin())
        if not zero_gap:
            minite.convert(self.model, self.recipe.replace(kv_cache="bf16"))

    def _check_settings(self) -> None:
        args = self.args
        refuse(
            "minite's loss",
            {
                "beta": args.beta,
                "delta": args.delta,
                "a loss_type other than dapo": args.loss_type != "dapo",
                "importance_sampling_level (see loss.ratio)": args.importance_sampling_level
                != "token",
                "entropy_coef": args.entropy_coef or args.use_adaptive_entropy,
                "top_entropy_quantile": args.top_entropy_quantile < 1,
                "off_policy_mask_threshold": args.off_policy_mask_threshold is not None,
                "models with images": self._is_vlm,
                "FSDP or DeepSpeed": self.is_fsdp_enabled or self.is_deepspeed_enabled,
            },
        )
        if args.steps_per_generation % args.gradient_accumulation_steps:
            raise InputError(
                f"steps_per_generation ({args.steps_per_generation}) must be a multiple of "
                f"gradient_accumulation_steps ({args.gradient_accumulation_steps}), so that the "
                "whole update is known before its first micro-batch"
            )
        outside = args.use_vllm or self.rollout_func is not None
        if self._own_sampler:
            refuse(
                "minite's sampler (sampler=True)",
                {
                    "use_vllm or rollout_func": outside,
                    "PEFT": hasattr(self.model, "peft_config"),
                    "min_p": args.min_p,
                    "repetition_penalty": args.repetition_penalty != 1,
                    "generation_kwargs": args.generation_kwargs,
                },
            )
        elif not outside and self.loss_options.correction != "none":
            raise InputError(
                f"the correction {self.loss_options.correction} needs the sampler's log-probs, "
                "which transformers' generate does not give: use sampler=True or vLLM"
            )
        if self._zero_gap:
            several = self.accelerator.num_processes > 1
            refuse(
                "zero_gap", {"sampler=False": not self._own_sampler, "several processes": several}
            )
            if self.aux_loss_enabled:
                raise InputError(
                    "zero_gap has no auxiliary loss for the routers, but router_aux_loss_coef is "
                    f"{self.router_aux_loss_coef:g}, which TRL takes from the model's config "
                    "unless told otherwise. Set GRPOConfig(router_aux_loss_coef=0.0)."
                )

    def _twin(self) -> minite.Model:
        """A minite model whose masters are the parameters that TRL trains."""
        model = self.model
        twin = minite.Model(
            minite.ModelConfig.from_dict(model.config.to_dict()), self.recipe, model.device, True
        )
        register(twin, dict(model.named_parameters(remove_duplicate=False)))
        twin.recompute = self.args.gradient_checkpointing
        return twin

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if self._sampler is None:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        n = gcd(*(len(list(copies)) for _, copies in groupby(prompt_ids)))
        done = self._sampler.generate(
            prompt_ids[::n],
            n,
            self.max_completion_length or self._sampler.model.config.max_positions,
            self.temperature,
            self.top_p,
            self.top_k or 0,
            # TRL seeds torch's generator for each process, and saves it with each checkpoint.
            seed=int(torch.randint(2**62, ())),
            stop_tokens=self.eos_token_ids,
            ignore_eos=True,
        )
        self._sampler.release()
        return [one.tokens for one in done], [one.log_probs.tolist() for one in done], None

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, width: int, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self._sampler is None or not self._zero_gap:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, width, **kwargs
            )
        prompts, responses = (
            [
                row[kept]
                for row, kept in zip(input_ids[:, part], attention_mask[:, part] != 0, strict=True)
            ]
            for part in (slice(-width), slice(-width, None))
        )
        scores = self._sampler.model.score(prompts, responses, self.temperature)
        blank = torch.zeros(len(input_ids), width, device=input_ids.device)
        valid = attention_mask[:, -width:] != 0
        log_probs, entropy = (blank.masked_scatter(valid, torch.cat(rows)) for rows in scores)
        return log_probs, entropy, None

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        inputs = super()._prepare_inputs(generation_batch)
        if not self.model.training:
            self._normalizers = self._normalizers_of([inputs])
            return inputs
        first = self._step % self.args.steps_per_generation
        count = self.args.gradient_accumulation_steps
        if first % count == 0:
            self._normalizers = self._normalizers_of(self._buffered_inputs[first : first + count])
        return inputs

    @torch.no_grad()
    def _normalizers_of(self, batches: list[dict[str, Any]]) -> Tensor:
        # The gate's weights depend on the gap. Unless that is zero, it takes a forward pass.
        look_ahead = self.loss_options.gated and not (self._zero_gap and self.recipe.zero_gap)
        for batch in batches:
            if look_ahead and "old_per_token_logps" not in batch:
                batch["old_per_token_logps"] = self._score(self.model, batch)[0]
        parts = [_rollouts(batch, None) for batch in batches]
        return update_normalizers(parts, self.loss_options, None)

    def _score(self, model: Any, inputs: dict[str, Any]) -> Any:
        return self._get_per_token_logps_and_entropies(
            model,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1),
            inputs["completion_ids"].size(1),
            compute_entropy=True,
            compute_aux_loss=self.aux_loss_enabled,
            sampling_mask=inputs.get("sampling_mask"),
        )

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        log_probs, entropy, aux_loss = self._score(model, inputs)
        rollouts = _rollouts(inputs, log_probs.detach())
        result = minite.policy_loss(
            log_probs, *rollouts, options=self.loss_options, normalizers=self._normalizers
        )
        gap = rollouts.gap().abs()
        sums = {
            "entropy": entropy.detach()[rollouts.mask.bool()].sum(),
            "clip_ratio/region_mean": result.clipped_tokens,
            "minite/gated_share": result.gated_tokens,
        }
        if "sampling_per_token_logps" in inputs:
            sums["minite/gap_mean_abs"] = gap.sum()
        self._record(sums, len(gap), gap.max() if len(gap) else gap.sum())
        # Gradients are averaged over the processes.
        loss = result.loss * self.accelerator.num_processes
        return loss + self._router_term(aux_loss) if self.aux_loss_enabled else loss

    def _router_term(self, aux_loss: Tensor) -> Tensor:
        """As in TRL, the mean over an update's micro-batches."""
        training = self.model.training
        mean = self.accelerator.gather(aux_loss.detach()).mean().item()
        self._metrics["train" if training else "eval"]["aux_loss"].append(mean)
        count = self.current_gradient_accumulation_steps if training else 1
        return self.router_aux_loss_coef * aux_loss / count

    def _record(self, sums: dict[str, Tensor], tokens: int, largest_gap: Tensor) -> None:
        own = torch.stack([largest_gap, largest_gap.new_tensor(tokens), *sums.values()])
        by_process = self.accelerator.gather(own[None])
        count, *totals = by_process[:, 1:].sum(0).tolist()
        metrics = self._metrics["train" if self.model.training else "eval"]
        for name, total in zip(sums, totals, strict=True):
            metrics[name].append(total / max(count, 1))
        if "minite/gap_mean_abs" in sums:
            # TRL logs the mean of each list, so this one holds only the largest so far.
            seen = metrics["minite/gap_max_abs"]
            seen[:] = [max([by_process[:, 0].max().item(), *seen])]


def _rollouts(inputs: dict[str, Any], live: Tensor | None) -> Rollouts:
    """TRL leaves out old log-probs that equal the live ones, and a sampler's that it lacks."""
    mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    sampled = inputs.get("sampling_per_token_logps")
    old = inputs.get("old_per_token_logps", live)
    if old is None:  # Nothing that depends on the gap will be read.
        old = sampled = torch.zeros_like(mask, dtype=torch.float32)
    # vLLM gives NaN for a token that it could not score.
    sampled = old if sampled is None else sampled.where(~sampled.isnan(), old)
    return Rollouts(old, sampled, inputs["advantages"], mask)
