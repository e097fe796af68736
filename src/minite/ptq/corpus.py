"""The BF16 model's own answers to a user's prompts: the text that this package works on."""

from collections.abc import Iterator

from minite.data.examples import DataOptions, load_prompts
from minite.data.order import Order
from minite.data.prompts import Prompts, load_tokenizer
from minite.distributed.ranks import Ranks
from minite.engine.sampler import Sampler
from minite.model import Model
from minite.model.divergence import Text


class Corpus:
    """An endless text. Each place in it has one prompt and one answer, however it is asked for."""

    def __init__(self, exact: Model, data: DataOptions, max_new_tokens: int, seed: int) -> None:
        examples = load_prompts(data)
        tokenizer, positions = load_tokenizer(exact.folder), exact.config.max_positions
        self._prompts = Prompts(examples, tokenizer, data, positions, max_new_tokens)
        self._order = Order(self._prompts.examples, seed, shuffle=True)
        self._sampler = Sampler(exact, max_batch=1024)
        self._max_new_tokens, self._seed = max_new_tokens, seed

    def at(self, places: list[int]) -> Text:
        prompts = self._prompts
        ids = [prompts.encode(prompts.examples[self._order.at(place)]) for place in places]
        done = self._sampler.generate(
            ids,
            max_new_tokens=self._max_new_tokens,
            seed=self._seed,
            request_ids=places,
            stop_tokens=prompts.end_tokens,
        )
        self._sampler.release()
        return Text(ids, [answer.tokens for answer in done])

    def batches(self, numbers: range, size: int, at_once: int, ranks: Ranks) -> Iterator[Text]:
        """This rank's share of each of these batches. It samples about `at_once` at a time."""
        own = ranks.share(range(size))
        together = max(at_once // max(len(own), 1), 1)
        for first in range(0, len(numbers), together):
            some = numbers[first : first + together]
            text = self.at([number * size + i for number in some for i in own])
            for index in range(len(some)):
                yield Text(*(part[index * len(own) : (index + 1) * len(own)] for part in text))


def own_answers(
    exact: Model,
    data: DataOptions,
    batch: int,
    max_new_tokens: int,
    seed: int = 0,
    at_once: int = 64,
) -> Iterator[Text]:
    """Endless batches over the shuffled prompts, sampled about `at_once` answers at a time."""
    corpus = Corpus(exact, data, max_new_tokens, seed)
    return corpus.batches(range(2**31), batch, at_once, Ranks(exact.device))
