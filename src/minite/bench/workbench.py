"""What the benchmarks of one run share: the settings, and one set of master weights."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch

from minite._native import resolve_device
from minite._native.recipes import placement
from minite.bench.clocks import memory_bandwidth
from minite.bench.rows import Row, compare
from minite.bench.workloads import Workload
from minite.model import Model, ModelConfig, files
from minite.quant.recipe import Recipe
from minite.runs.sources import Source
from minite.support.errors import InputError, suggest
from minite.support.race import Side, Trial, race

# Our engine in BF16: on torch's GEMMs and attention, or on our own kernels.
BF16_ENGINES = {"vendor": "bf16,backend=vendor", "bf16": "bf16"}
BASELINES = (*BF16_ENGINES, "transformers", "fp8")


@dataclass
class Workbench:
    device: torch.device
    name: str
    config: ModelConfig
    folder: Path | None = None
    """Of a real model to use in place of random weights."""
    repeats: int = 3
    recipes: Sequence[str] = ()
    """Empty leaves the choice to each benchmark, as it does for `baselines`."""
    baselines: Sequence[str] = ()
    recompute: bool = True
    micro_batch_tokens: int = 16384
    offload: bool = False
    each_gemm: bool = False
    lora_rank: int = 0
    memory_gib: float | None = None
    """What torch may take of the GPU. A step's cache then makes do with what is free."""
    keep_attention: bool = False

    @classmethod
    def create(cls, shape: str | None, model: str | None, device: str, **settings: Any) -> Self:
        """From the command line's words, all checked before anything is timed."""
        if shape and model:
            raise InputError("give either --shape or --model")
        for recipe in settings.get("recipes", ()):
            Recipe.resolve(recipe)
        for name in settings.get("baselines", ()):
            if name not in BASELINES:
                raise InputError(f"unknown baseline '{name}'. {suggest(name, BASELINES)}")
        place = resolve_device(device)
        if (limit := settings.get("memory_gib")) is not None:
            _limit_memory(place, limit)
        if model:
            folder = Source.find(model).folder
            return cls(place, model, files.read_config(folder), folder, **settings)
        shape = shape or ("qwen3-4b" if place.type == "cuda" else "smollm2-135m")
        return cls(place, f"{shape}, random weights", ModelConfig.named(shape), **settings)

    def describe(self) -> dict[str, Any]:
        fields = {"weights": "nvfp4", "activations": "nvfp4"}
        backend, units = placement(fields, self.device)
        cpu = f"CPU, {torch.get_num_threads()} threads"
        return {
            "device": torch.cuda.get_device_name(self.device) if self.on_gpu else cpu,
            "nvfp4_backend": f"{backend} ({units})",
            "model": self.name + f", LoRA of rank {self.lora_rank}" * bool(self.lora_rank),
            "memory_gb_per_s": round(memory_bandwidth(self.device) / 1e9, 1),
        }

    @cached_property
    def masters(self) -> Model:
        rank = self.lora_rank
        recipe = "nvfp4" if rank else "bf16"  # A BF16 store would double a frozen model.
        if self.folder is not None:
            model = Model.from_pretrained(self.folder, recipe, self.device, lora=rank)
        else:
            spread = self._embedding_spread if rank and self.config.sparse_layers else None
            model = Model.from_config(
                self.config, recipe, self.device, embedding_spread=spread, lora=rank
            )
        model.release()
        return model

    @property
    def heads(self) -> tuple[int, int, int]:
        """Query heads, key-value heads and their size."""
        return self.config.num_heads, self.config.num_kv_heads, self.config.head_dim

    def tidy(self) -> None:
        """Gives back the memory of a finished benchmark."""
        gc.collect()
        torch.cuda.empty_cache()

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def model(self, recipe: str) -> Model:
        """A freshly packed view of the masters. Each trial makes its own and drops it, so that its
        peak memory is its own too."""
        model = self.masters.with_recipe(recipe)
        model.recompute, model.keep_attention = self.recompute, self.keep_attention
        model.sync()
        return model

    def sampling_model(self, recipe: str) -> Model:
        """As `model`, but a mixture of experts gets no masters, which would fill the device."""
        if not self.config.sparse_layers:
            return self.model(recipe)
        self.tidy()
        if self.folder is not None:
            return Model.from_pretrained(self.folder, recipe, self.device, masters=False)
        return Model.from_config(
            self.config, recipe, self.device, masters=False, embedding_spread=self._embedding_spread
        )

    @property
    def _embedding_spread(self) -> float | None:
        # Random layers blur all tokens into one, which would then share a few experts. With large
        # embeddings each token keeps its own. A tied head would then repeat its input.
        return None if self.config.tied else 30.0

    def random_tokens(self, rows: int, length: int) -> list[list[int]]:
        generator = torch.Generator().manual_seed(0)
        size = (rows, length)
        return torch.randint(self.config.vocab_size, size, generator=generator).tolist()

    def prompts_for(self, workload: Workload) -> list[list[int]]:
        longest = workload.prompt_tokens + max(workload.lengths)
        if longest > self.config.max_positions:
            raise InputError(
                f"{workload.name} has a sequence of {longest} tokens, but the model has "
                f"{self.config.max_positions} positions: choose another workload or model"
            )
        return self.random_tokens(len(workload.groups), workload.prompt_tokens)

    def contest(
        self,
        case: str,
        trial: Callable[[str], Trial],
        recipes: Sequence[str],
        baselines: Sequence[str] = tuple(BF16_ENGINES),
        outside: Callable[[torch.dtype], Trial] | None = None,
        backward: bool = False,
    ) -> Iterator[Row]:
        """Races `trial` under our recipes against the fastest BF16, and against transformers."""
        chosen = self.baselines or baselines
        engines = {name: partial(trial, r) for name, r in BF16_ENGINES.items() if name in chosen}
        transformers: dict[str, Side] = {}
        if outside is not None and "transformers" in chosen:
            dtypes = ["bfloat16"] if self.on_gpu else ["bfloat16", "float32"]
            if backward and not self.on_gpu and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
                dtypes.remove("bfloat16")  # torch's fallback would take minutes, only to lose
            transformers = {
                f"transformers-{d}": partial(outside, getattr(torch, d)) for d in dtypes
            }
        if not engines and not transformers:
            engines = {name: partial(trial, recipe) for name, recipe in BF16_ENGINES.items()}
        ours = {recipe: partial(trial, recipe) for recipe in self.recipes or recipes}
        return compare(case, *race(ours, [engines, transformers], self.repeats))

    def reset_peak_memory(self) -> None:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory(self) -> dict[str, float]:
        if not self.on_gpu:
            return {}
        return {"peak_gib": torch.cuda.max_memory_allocated(self.device) / 2**30}


def _limit_memory(device: torch.device, gib: float) -> None:
    if device.type != "cuda":
        raise InputError("--memory limits a GPU's memory, and this benchmark runs on the CPU")
    total = torch.cuda.get_device_properties(device).total_memory / 2**30
    if not 0 < gib <= total:
        raise InputError(f"--memory must be above 0 and at most this GPU's {total:.1f}, got {gib}")
    torch.cuda.set_per_process_memory_fraction(gib / total, device.index)
