"""The BF16 model's own answers to a user's prompts: the text that the levers work on."""

from collections.abc import Iterator
from itertools import count

from minite.data.examples import DataOptions, load_examples
from minite.data.order import Order
from minite.data.prompts import Prompts, load_tokenizer
from minite.engine.sampler import Sampler
from minite.model import Model
from minite.model.divergence import Text


def own_answers(
    exact: Model,
    data: DataOptions,
    batch: int,
    max_new_tokens: int,
    seed: int = 0,
    at_once: int = 64,
) -> Iterator[Text]:
    """Endless batches over the shuffled prompts, sampled about `at_once` answers at a time."""
    examples = load_examples(data, need_labels=False)
    tokenizer, positions = load_tokenizer(exact.folder), exact.config.max_positions
    prompts = Prompts(examples, tokenizer, data, positions, max_new_tokens)
    order = Order(prompts.examples, seed, shuffle=True)
    sampler, size = Sampler(exact), batch * max(1, at_once // batch)
    for first in count(0, size):
        places = range(first, first + size)
        ids = [prompts.encode(prompts.examples[order.at(i)]) for i in places]
        stops = prompts.end_tokens
        done = sampler.generate(
            ids, 1, max_new_tokens, seed=seed, request_ids=places, stop_tokens=stops
        )
        sampler.release()
        for i in range(0, size, batch):
            yield Text(ids[i : i + batch], [answer.tokens for answer in done[i : i + batch]])
