"""The model: loading its weights, and the passes that score tokens with them."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from minite._native import classes, resolve_device
from minite.model import files
from minite.model.config import ModelConfig
from minite.model.experts import RoutingTally, join_routes, route_lengths
from minite.model.prepacked import fit_recipe, load_codes
from minite.model.reader import Checkpoint
from minite.model.weights import Weights
from minite.quant.recipe import Recipe, RecipeLike
from minite.support.errors import InputError

TokenLists = Iterable[Iterable[int]]


class Scores(NamedTuple):
    """For each response, a float32 tensor with one value for each token."""

    log_probs: list[Tensor]
    entropy: list[Tensor]
    """In nats, without a gradient."""


class Model(Weights):
    """Qwen3, Qwen3-MoE, Qwen2 or Llama under a recipe. See `from_pretrained`.

    Attributes:
        recompute: keep little of each layer, and compute the rest again in the backward pass.
        folder: where the model was read from, if anywhere.
        prepacked: whether that was an NVFP4 checkpoint.
    """

    recompute = False
    _tally: RoutingTally | None = None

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
            checkpoint.check(model._shapes())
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

    def with_recipe(self, recipe: RecipeLike) -> Model:
        """A model that shares these masters, and packs them by another recipe."""
        if self.prepacked and self.folder:
            return Model.from_pretrained(self.folder, recipe, self.device)
        return self._share_masters(Model, recipe)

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

    def calibrate(self, sequences: TokenLists, batch_tokens: int = 8192) -> None:
        """Sets the scales of `activation_outer=static` to the largest inputs in `sequences`."""
        store, static = self.packed(), self._static_layers()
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

    def _share_masters(self, kind: type[Model], recipe: RecipeLike) -> Model:
        self._need_masters("take another recipe")
        other = kind(self.config, recipe, self.device, masters=True)
        other.recompute, other.folder = self.recompute, self.folder
        other.model, other.lm_head = self.model, self.lm_head
        return other

    def _run_layers(self, scoring: Any) -> tuple[Tensor, Tensor | None]:
        x, addend = scoring.embed(self._block_masters(0)), None
        for layer in self.model.layers:
            x, addend = layer(scoring, x, addend)
        return x, addend

    def _num_sparse(self) -> int:
        if not self.config.sparse_layers:
            raise InputError("routes need a model with experts, and this one has none")
        return len(self.config.sparse_layers)


def parameter_shapes(config: ModelConfig) -> dict[str, list[int]]:
    """A model's parameters. The store behind this is never written to, so it takes no memory."""
    return Weights(config, "bf16", "cpu", masters=False)._shapes()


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
