"""The model: FP32 masters in Python modules, beside the packed store that all kernels read."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from minite._native import classes, ops, resolve_device
from minite.errors import InputError
from minite.model import files
from minite.model.checkpoint import Checkpoint
from minite.model.config import ModelConfig
from minite.model.experts import RoutingTally, join_routes, route_lengths
from minite.model.modules import DecoderLayer, fetch, register
from minite.model.prepacked import fit_recipe, load_codes
from minite.packing import PackedModule, whole
from minite.recipe import Recipe, RecipeLike, check_backward

TokenLists = Iterable[Iterable[int]]


class Scores(NamedTuple):
    """For each response, a float32 tensor with one value for each token."""

    log_probs: list[Tensor]
    entropy: list[Tensor]
    """In nats, without a gradient."""


class Model(PackedModule):
    """Qwen3, Qwen3-MoE, Qwen2 or Llama under a recipe. See `from_pretrained`.

    Attributes:
        recompute: keep little of each layer, and compute the rest again in the backward pass.
        folder: where the model was read from, if anywhere.
        prepacked: whether that was an NVFP4 checkpoint.
    """

    _num_shards = 0  # of the masters, in a subclass that shards them

    def __init__(
        self, config: ModelConfig, recipe: RecipeLike, device: torch.device | str, masters: bool
    ) -> None:
        super().__init__()
        self.config = config
        self.recompute = False
        self.folder: Path | None = None
        self.prepacked = False
        self.has_masters = masters
        self._recipe = Recipe.resolve(recipe)
        self._input_amax: dict[str, float] = {}
        self._store: Any
        self._tally: RoutingTally | None = None
        self._allocate(resolve_device(device))
        self._blocks: list[dict[str, list[int]]] = self._store.parameter_shapes()
        # Modules are added in transformers' order, which then is the order of `parameters()`.
        self.model: Any = nn.Module()
        self.lm_head: Any
        self.model.embed_tokens = nn.Module()
        self.model.layers = nn.ModuleList(
            DecoderLayer(index, list(block) if masters else [])
            for index, block in enumerate(self._blocks[1:-1])
        )

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        recipe: RecipeLike | None = None,
        device: torch.device | str = "cpu",
        *,
        masters: bool | None = None,
    ) -> Self:
        """Reads safetensors from a folder or the Hugging Face hub. The default recipe is `nvfp4`.

        With `masters=False` the weights are packed a layer at a time and then dropped. Such a model
        samples and scores, but cannot be trained, saved, moved or given another recipe.

        An NVFP4 checkpoint keeps its own codes, and so has no masters. Unless a recipe is named, it
        runs as other engines would run it.
        """
        named, device = None if recipe is None else Recipe.resolve(recipe), resolve_device(device)
        checkpoint = Checkpoint(files.find_folder(name_or_folder))
        if checkpoint.layout and masters:
            raise InputError(
                f"{checkpoint.folder} is quantised, so it has no master weights to train. Use its "
                "BF16 checkpoint, or decode this one with `minite export --format bf16`"
            )
        if checkpoint.layout:
            shapes = parameter_shapes(checkpoint.config)
            checkpoint.check(shapes)
            model = cls(checkpoint.config, fit_recipe(checkpoint, shapes, named), device, False)
            model.input_amax = load_codes(checkpoint, model._store, model.recipe, device)
            model._mark_fresh()
        else:
            model = cls(checkpoint.config, named or Recipe(), device, masters is not False)
            checkpoint.check(_all_shapes(model._blocks))
            model._fill(
                lambda *spec: checkpoint.read(*spec).to(device).to(torch.float32, copy=True)
            )
        model.folder, model.prepacked = checkpoint.folder, checkpoint.layout is not None
        return model

    @classmethod
    def from_config(
        cls,
        config: str | Mapping[str, Any] | ModelConfig,
        recipe: RecipeLike = "nvfp4",
        device: torch.device | str = "cpu",
        *,
        masters: bool = True,
        seed: int = 0,
        embedding_spread: float | None = None,
    ) -> Self:
        """Random weights, for a shape's name such as "qwen3-4b" or the contents of config.json."""
        if isinstance(config, str):
            config = ModelConfig.named(config)
        elif not isinstance(config, ModelConfig):
            config = ModelConfig.from_dict(config)
        model = cls(config, recipe, device, masters)
        generator = torch.Generator(model.device).manual_seed(seed)
        spread = config.source.get("initializer_range", 0.02)

        def draw(name: str, shape: list[int]) -> Tensor:
            tensor = torch.empty(shape, dtype=torch.float32, device=model.device)
            if len(shape) == 1:
                return tensor.fill_(0 if name.endswith("bias") else 1)
            own = embedding_spread if name == files.EMBEDDINGS else None
            return tensor.normal_(0, own or spread, generator=generator)

        model._fill(draw)
        return model

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        dtype: torch.dtype = torch.bfloat16,
        max_shard_size: int | str = "5GB",
    ) -> None:
        """Writes a folder that transformers loads. BF16 gives the same packed weights."""
        self._need_masters("be saved")
        if dtype not in (torch.bfloat16, torch.float32):
            raise InputError(f"save_pretrained: dtype must be bfloat16 or float32, got {dtype}")
        weights = {name: master.cpu() for name, master in self._whole_masters(dtype)}
        files.write_folder(Path(folder).expanduser(), self.config, weights, max_shard_size)

    def with_recipe(self, recipe: RecipeLike) -> Model:
        """A model that shares these masters, and packs them by another recipe."""
        if self.prepacked and self.folder:
            return Model.from_pretrained(self.folder, recipe, self.device)
        return self._share_masters(Model, recipe)

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @property
    def device(self) -> torch.device:
        return next((master.device for master in self.parameters()), self._store_device)

    def log_probs(
        self,
        prompts: TokenLists,
        responses: TokenLists,
        temperature: float = 1.0,
        *,
        routes: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """For each response, the log-prob of each token after its prompt, with gradients.

        All sequences run as one batch, in which equal prompts are computed once. With `routes`, as
        a sampler or `self.routes` gives them, tokens go to those experts whatever the routers say.
        """
        return self.score(prompts, responses, temperature, routes=routes).log_probs

    def score(
        self,
        prompts: TokenLists,
        responses: TokenLists,
        temperature: float = 1.0,
        *,
        routes: Sequence[Tensor] | None = None,
    ) -> Scores:
        """`log_probs`, with the entropy of the distribution behind each."""
        prompts, responses = _token_lists("prompt", prompts), _token_lists("response", responses)
        lengths = [len(response) for response in responses]
        columns = self(prompts, responses, float(temperature), routes)
        return Scores(*(list(column.split(lengths)) if lengths else [] for column in columns))

    def forward(
        self,
        prompts: list[list[int]],
        responses: list[list[int]],
        temperature: float = 1.0,
        routes: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """The log-probs and the entropies of all response tokens, as two flat tensors."""
        scoring = classes.ScoringPass.create(
            self.packed(), prompts, responses, temperature, bool(self.recompute)
        )
        if not scoring.num_scored():
            tracked = self.has_masters and torch.is_grad_enabled()
            return [torch.zeros(0, device=self.device, requires_grad=g) for g in (tracked, False)]
        if routes is not None:
            sizes = route_lengths(prompts, responses), self._num_sparse(), self.config.top_k
            scoring.replay(join_routes(routes, *sizes).to(self.device))
        columns = scoring.head(*self._run_layers(scoring), self._block_masters(-1))
        if self.config.sparse_layers:
            if self._tally is None or self._tally.load.device != self.device:
                self._tally = RoutingTally(self._num_sparse(), self.config.num_experts, self.device)
            self._tally.add(*scoring.scored_choices())
        return columns

    @torch.no_grad()
    def routes(self, prompts: TokenLists, responses: TokenLists) -> list[Tensor]:
        """For each response, the experts of every token of its prompt and itself but the last.

        Each is int32 [tokens, layers of experts, top_k], by falling weight.
        """
        prompts, responses = _token_lists("prompt", prompts), _token_lists("response", responses)
        choices = torch.zeros(self._num_sparse(), 0, self.config.top_k, dtype=torch.int32)
        scoring = classes.ScoringPass.create(self.packed(), prompts, responses, 1.0, False)
        if scoring.num_scored():
            self._run_layers(scoring)
            choices = scoring.choices()
        return list(choices.transpose(0, 1).split(route_lengths(prompts, responses)))

    def routing_statistics(self) -> dict[str, float]:
        """Figures on the response tokens scored since the last call. Empty without experts.

        `expert_load_max` is the busiest expert's tokens over its layer's mean. Under replay,
        `rerouted_share` is how often a router would have sent a token to other experts.
        """
        tally, self._tally = self._tally, None
        return tally.summary() if tally else {}

    @torch.no_grad()
    def logits(self, prompts: TokenLists, responses: TokenLists) -> list[Tensor]:
        """For each response, the BF16 logits [tokens, vocabulary] behind its tokens.

        They have no gradient. Unlike `log_probs`, this holds all of them at once.
        """
        prompts, responses = _token_lists("prompt", prompts), _token_lists("response", responses)
        scoring = classes.ScoringPass.create(self.packed(), prompts, responses, 1.0, False)
        if not scoring.num_scored():
            empty = torch.zeros(0, self.config.vocab_size, dtype=torch.bfloat16, device=self.device)
            return [empty] * len(responses)
        return list(scoring.logits(*self._run_layers(scoring)).split(list(map(len, responses))))

    def final_states(self, prompts: TokenLists, responses: TokenLists) -> Tensor:
        """The head's input for all response tokens, float32 [tokens, hidden], with gradients."""
        prompts, responses = _token_lists("prompt", prompts), _token_lists("response", responses)
        scoring = classes.ScoringPass.create(self.packed(), prompts, responses, 1.0, self.recompute)
        self._need_masters("give its final states")
        x, addend = self._run_layers(scoring)
        assert addend is not None
        summed = (x + addend).index_select(0, scoring.scored_rows()).float()
        return torch.rms_norm(summed, summed.shape[1:], self.model.norm.weight, self.config.epsilon)

    def packed(self) -> Any:
        """The packed store, synced first if stale. It is one object until the model moves."""
        if self.stale:
            self.sync()
        return self._store

    def release(self) -> None:
        """Frees the packed store until it is next needed. The masters stay."""
        self._need_masters("release its packed weights")
        self._store, self._packed_from = None, None

    @property
    def needs_calibration(self) -> bool:
        """Whether the recipe has static activation scales that are not set yet."""
        store = self.packed()
        static = (name for name in store.linear_layers() if _has_static_scale(store, name))
        return any(name not in self._input_amax for name in static)

    def calibrate(self, sequences: TokenLists, batch_tokens: int = 8192) -> None:
        """Sets the scales of `activation_outer=static` to the largest inputs in `sequences`."""
        store = self.packed()
        static = [name for name in store.linear_layers() if _has_static_scale(store, name)]
        batches: list[list[list[int]]] = []
        for tokens in filter(None, _token_lists("sequence", sequences)):
            if not batches or sum(map(len, batches[-1])) + len(tokens) > batch_tokens:
                batches.append([])
            batches[-1].append(tokens)
        if not static or not batches:
            raise InputError("calibrate needs tokens, and a recipe with activation_outer=static")
        store.set_calibrating(True)
        try:
            with torch.no_grad():
                for batch in batches:
                    self.score(batch, [[0]] * len(batch))
        finally:
            store.set_calibrating(False)
        self.input_amax = {name: store.input_amax(name).item() for name in static}

    @property
    def input_amax(self) -> dict[str, float]:
        """The static activation scales by layer name. Assign to it to restore them."""
        return dict(self._input_amax)

    @input_amax.setter
    def input_amax(self, scales: Mapping[str, float]) -> None:
        store = self.packed() if self._store is None else self._store
        for name, amax in scales.items():
            store.set_input_amax(name, amax)
        self._input_amax.update(scales)

    def describe(self) -> str:
        """One line on which back end runs the linear layers, and on what hardware."""
        kinds = Counter(
            "{weights} weights x {activations} activations on {backend} ({units})".format(**layer)
            for layer in self.packed().linear_layers().values()
        )
        return "; ".join(f"{n} layer{'s' * (n > 1)} of {kind}" for kind, n in kinds.items())

    def memory(self) -> dict[str, int]:
        """Bytes of packed weights, BF16 weights, learner-side copies and masters."""
        masters = sum(p.numel() * p.element_size() for p in self.parameters())
        return self.packed().memory() | {"master_bytes": masters}

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(*args, **kwargs)
        if self.config.tied and self.has_masters:  # `assign=True` makes two parameters of the one.
            self.lm_head.weight = self.model.embed_tokens.weight
        return result

    def __getstate__(self) -> dict[str, Any]:
        self._need_masters("be copied")
        return super().__getstate__() | {"_store": None, "_packed_from": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._allocate(self.device)

    def _allocate(self, device: torch.device) -> None:
        config = self.config
        values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        store = classes.PackedStore.create(
            {name: int(value) for name, value in values.items() if isinstance(value, int)},
            list(config.sparse_layers),
            config.epsilon,
            self._recipe.entries(),
            config.rope.table(config.max_positions, config.head_dim, device),
            self.has_masters,
            self._num_shards > 0,
            has_room(config, device, self._num_shards),
        )
        _check_layers(self._recipe, store.linear_layers(), self.has_masters, device)
        self._store, self._store_device = store, device
        self.input_amax = self.input_amax

    @torch.inference_mode(False)
    def _fill(self, make: Callable[[str, list[int]], Tensor]) -> None:
        kept: dict[str, Tensor] = {}
        for index, block in enumerate(self._blocks):
            tensors = {n: kept[n] if n in kept else make(n, shape) for n, shape in block.items()}
            self._store.pack(index, list(tensors.values()))
            if self.has_masters or (index == 0 and self.config.tied):
                kept |= tensors
            del tensors  # before the next block's are made
        if self.has_masters:
            self._adopt(kept)
        self._mark_fresh()

    def _adopt(self, masters: Mapping[str, Tensor]) -> None:
        parameters = {name: nn.Parameter(tensor) for name, tensor in masters.items()}
        parameters.setdefault(files.HEAD, parameters[files.EMBEDDINGS])
        register(self, parameters)

    def _share_masters(self, kind: type[Model], recipe: RecipeLike) -> Model:
        self._need_masters("take another recipe")
        other = kind(self.config, recipe, self.device, masters=True)
        other.recompute, other.folder = self.recompute, self.folder
        other.model, other.lm_head = self.model, self.lm_head
        return other

    def _whole_masters(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        names = list(dict.fromkeys(name for block in self._blocks for name in block))
        for name, master in zip(names, fetch(self, names), strict=True):
            yield name, whole(master).to(dtype)

    def _pack(self) -> None:
        if not self.has_masters:
            return
        if self._store is None or self.device != self._store_device:
            self._allocate(self.device)
        for index in range(len(self._blocks)):
            self._store.pack(index, [whole(master) for master in self._block_masters(index)])

    def _run_layers(self, scoring: Any) -> tuple[Tensor, Tensor | None]:
        x, addend = scoring.embed(self._block_masters(0)), None
        for layer in self.model.layers:
            x, addend = layer(scoring, x, addend)
        return x, addend

    def _block_masters(self, index: int) -> list[Tensor]:
        return fetch(self, list(self._blocks[index])) if self.has_masters else []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self.has_masters and fn(torch.zeros(0, device=self.device)).device != self.device:
            self._need_masters("move to another device")
        return super()._apply(fn, recurse)

    def _num_sparse(self) -> int:
        if not self.config.sparse_layers:
            raise InputError("routes need a model with experts, and this one has none")
        return len(self.config.sparse_layers)

    def _need_masters(self, action: str) -> None:
        if not self.has_masters:
            fix = "its BF16 checkpoint" if self.prepacked else "it with masters=True"
            raise InputError(f"a model without masters cannot {action}: load {fix}")


def parameter_shapes(config: ModelConfig) -> dict[str, list[int]]:
    """A model's parameters. The store behind this is never written to, so it takes no memory."""
    return _all_shapes(Model(config, "bf16", "cpu", masters=False)._blocks)


def _all_shapes(blocks: Sequence[Mapping[str, list[int]]]) -> dict[str, list[int]]:
    return {name: shape for block in blocks for name, shape in block.items()}


def _has_static_scale(store: Any, name: str) -> bool:
    return name != "lm_head" and store.input_amax(name) is not None


def ample_memory(num_parameters: int, num_shards: int) -> float:
    """Masters, gradients and AdamW take 16 bytes a parameter. This leaves room for more."""
    return num_parameters * (16 / max(num_shards, 1) + 10)


def _check_layers(
    recipe: Recipe, layers: Mapping[str, Mapping[str, str]], learns: bool, device: torch.device
) -> None:
    projections = [name for name in layers if name.endswith("_proj")]
    for pattern, fields in recipe.overrides.items():
        keeps_bf16 = set(fields.values()) <= {"bf16"}
        if not keeps_bf16 and not any(ops.name_matches(pattern, name) for name in projections):
            raise InputError(
                f"the override '{pattern}' matches only embeddings, norms, routers or the head, "
                "which always run in BF16"
            )
    for name in projections if learns else ():
        check_backward(name, layers[name], ".experts." in name, device)


def has_room(config: ModelConfig, device: torch.device, num_shards: int) -> bool:
    """Whether to keep BF16 weights and attention outputs for the backward pass."""
    if device.type != "cuda":
        return True
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    rows = config.num_layers * (attention + 3 * config.intermediate_size) + config.vocab_size
    experts = config.num_experts * config.expert_size - config.intermediate_size
    rows += len(config.sparse_layers) * 3 * experts
    needed = ample_memory(rows * config.hidden_size, num_shards)
    return torch.cuda.get_device_properties(device).total_memory >= needed


def _token_lists(kind: str, lists: Any) -> list[list[int]]:
    def tokens(row: Sequence[int] | Tensor) -> list[int]:
        ids = list(map(operator.index, row.tolist() if isinstance(row, Tensor) else row))
        if ids and not -(2**63) <= min(ids) <= max(ids) < 2**63:
            raise TypeError
        return ids

    try:
        return [tokens(row) for row in lists]
    except TypeError:
        raise InputError(f"each {kind} must be a list of token ids, got {lists!r:.80}") from None
