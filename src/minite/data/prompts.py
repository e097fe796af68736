"""Turns examples into token ids, and sampled ids back into text."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from minite.data.examples import DataOptions, Example, Messages
from minite.support.errors import InputError

# More than any chat template puts around one message.
_MARKUP_TOKENS = 32


def load_tokenizer(folder: Path | None) -> Any:
    from transformers import AutoTokenizer

    # Without its files transformers makes up an empty tokenizer instead of failing.
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if folder is None or not any((folder / name).is_file() for name in files):
        raise InputError(f"the model in {folder} has no tokenizer: expected tokenizer.json")
    try:
        return AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"cannot read the tokenizer in {folder}: {error}") from error


class Prompts:
    """Examples that are tokenised when they are used, and known from the start to fit the model."""

    def __init__(
        self,
        examples: Sequence[Example],
        tokenizer: Any,
        options: DataOptions,
        max_positions: int,
        max_new_tokens: int,
    ) -> None:
        self.examples = examples
        self._tokenizer = tokenizer
        self._options = options
        self._max_positions = max_positions
        self._max_new_tokens = max_new_tokens
        has_template = tokenizer.chat_template is not None
        if options.chat_template and not has_template:
            raise InputError("data.chat_template is true, but the model has no chat template")
        self._use_template = has_template and options.chat_template is not False
        self._check_lengths()

    def __len__(self) -> int:
        return len(self.examples)

    def encode(self, example: Example) -> list[int]:
        where = f"{self._options.path}, {example.where}"
        messages = self._messages(example)
        try:
            if self._use_template:
                text = self._apply_template(messages)
            else:
                text = "\n\n".join(message["content"] for message in messages)
            # A template writes its own special tokens.
            tokens = self._tokenizer.encode(
                text, add_special_tokens=not self._use_template, verbose=False
            )
        except Exception as error:  # A template may raise anything.
            raise InputError(f"{where}: cannot tokenise the prompt: {error}") from error
        if not tokens:
            raise InputError(f"{where}: the prompt has no tokens")
        if len(tokens) + self._max_new_tokens > self._max_positions:
            raise InputError(
                f"{where}: the prompt is too long. Its {len(tokens)} tokens and "
                f"{self._max_new_tokens} new ones exceed the model's {self._max_positions} "
                "positions. Shorten the prompt or lower max_new_tokens."
            )
        return tokens

    def decode(self, tokens: Sequence[int], shown: Collection[int] = ()) -> str:
        """The text without special tokens, but for those in `shown`."""
        hidden = set(self._special.values()).difference(shown)
        return self._tokenizer.decode([token for token in tokens if token not in hidden])

    def special_ids(self, texts: Sequence[str]) -> list[int]:
        """The ids of those texts that are special tokens."""
        return [self._special[text] for text in texts if text in self._special]

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self._tokenizer.added_tokens_decoder
        return {token.content: index for index, token in added.items() if token.special}

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character that spans several tokens goes to the last of them."""
        pieces, context, start = [], 0, 0
        for end in range(1, len(tokens) + 1):
            # Decoding after the previous piece keeps spaces that a tokenizer drops at the start.
            known = self._tokenizer.decode(tokens[context:start])
            text = self._tokenizer.decode(tokens[context:end])
            unfinished = text.endswith("\ufffd") and end < len(tokens) and end - start < 4
            pieces.append("" if unfinished else text[len(known) :])
            if not unfinished:
                context, start = start, end
        return pieces

    @property
    def end_tokens(self) -> list[int]:
        """The tokenizer's end-of-text id, which a model's config may lack."""
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    def token_ids(self, stop_tokens: Sequence[int | str]) -> list[int]:
        ids: list[int] = []
        for stop in stop_tokens:
            if isinstance(stop, int):
                tokens = [stop]
            else:
                tokens = self._tokenizer.encode(stop, add_special_tokens=False)
            if len(tokens) != 1:
                raise InputError(f"the stop token {stop!r} is {len(tokens)} tokens, not one")
            ids += tokens
        return ids

    def _messages(self, example: Example) -> Messages:
        prompt = example.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._options.system_prompt is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._options.system_prompt}, *messages]

    def _apply_template(self, messages: Messages) -> str:
        # A chat that ends on the assistant's turn is the start of an answer, to be continued.
        started = messages[-1]["role"] == "assistant"
        turn = {"add_generation_prompt": not started, "continue_final_message": started}
        arguments = turn | self._options.chat_template_args
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)

    def _check_lengths(self) -> None:
        # A token is at least a byte, so only the long prompts of a large file need tokenising.
        room = self._max_positions - self._max_new_tokens - len(self.encode(self.examples[0]))
        for example in self.examples:
            sizes = [len(m["content"].encode(errors="replace")) for m in self._messages(example)]
            if sum(sizes) + _MARKUP_TOKENS * len(sizes) > room:
                self.encode(example)
