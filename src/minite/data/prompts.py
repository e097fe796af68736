"""Turns examples into token ids, and sampled ids back into text."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from minite.data.chats import Messages, without_nulls
from minite.data.examples import DataOptions, Example, by_source
from minite.data.skips import Skip, Skips, UnusableRow
from minite.data.templates import Markup
from minite.support.errors import InputError
from minite.support.terminal import named

# More than any chat template puts around one message.
_MARKUP_TOKENS = 32
_PROBE = "It's 12345 km,  or\n\n\tso: (caf\xe9) \u4e2d\u6587!"


def load_tokenizer(folder: Path | None) -> Any:
    from transformers import AutoTokenizer

    # Without its files transformers makes up an empty tokenizer instead of failing.
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if folder is None or not any((folder / name).is_file() for name in files):
        raise InputError(f"the model in {folder} has no tokenizer: expected tokenizer.json")
    try:
        # Where mistral-common is installed, Mistral's models would get a class without templates.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, mistral_format=False, clean_up_tokenization_spaces=False
        )
        if (folder / files[0]).is_file() and tokenizer.is_fast:
            _follow_file(tokenizer.backend_tokenizer, folder / files[0])
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"cannot read the tokenizer in {folder}: {error}") from error
    return tokenizer


def _follow_file(backend: Any, file: Path) -> None:
    """transformers may build the pipeline that is usual for a class, whatever the file says."""
    stated = type(backend).from_file(str(file))
    stated.no_truncation()
    stated.no_padding()
    if _probe(backend) != _probe(stated):
        for part in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(backend, part, getattr(stated, part))


def _probe(backend: Any) -> tuple[list[int], str] | None:
    try:
        ids = backend.encode(_PROBE, add_special_tokens=False).ids
    except Exception:  # A small vocabulary may have no token for what it does not know.
        return None
    return ids, backend.decode(ids)


class Prompts:
    """Examples that are tokenised when they are used, and known from the start to fit the model.

    The few that do not fit are left out of `examples`, and listed in `skipped`.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        tokenizer: Any,
        options: DataOptions,
        max_positions: int,
        max_new_tokens: int,
    ) -> None:
        self.tokenizer = tokenizer
        self._options = options
        self.max_positions = max_positions
        self._max_new_tokens = max_new_tokens
        has_template = tokenizer.chat_template is not None
        if options.chat_template and not has_template:
            raise InputError(
                f"{named('data.chat_template')} is set, but the model has no chat template"
            )
        use_template = has_template and options.chat_template is not False
        self._markup = Markup(tokenizer, options.chat_template_args) if use_template else None
        self.skipped: list[Skip] = []
        self.examples = [kept for _, part in by_source(examples) for kept in self._usable(part)]

    def __len__(self) -> int:
        return len(self.examples)

    def encode(self, example: Example) -> list[int]:
        try:
            return self._encode(example)
        except UnusableRow as error:
            raise InputError(f"{self._path(example)}, {example.where}: {error}") from error

    def decode(self, tokens: Sequence[int], shown: Collection[int] = ()) -> str:
        """The text without special tokens, but for those in `shown`."""
        hidden = set(self._special.values()).difference(shown)
        return self.tokenizer.decode([token for token in tokens if token not in hidden])

    def special_ids(self, texts: Sequence[str]) -> list[int]:
        """The ids of those texts that are special tokens."""
        return [self._special[text] for text in texts if text in self._special]

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self.tokenizer.added_tokens_decoder
        return {token.content: index for index, token in added.items() if token.special}

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character that spans several tokens goes to the last of them."""
        pieces, context, start = [], 0, 0
        for end in range(1, len(tokens) + 1):
            # Decoding after the previous piece keeps spaces that a tokenizer drops at the start.
            known = self.tokenizer.decode(tokens[context:start])
            text = self.tokenizer.decode(tokens[context:end])
            unfinished = text.endswith("\ufffd") and end < len(tokens) and end - start < 4
            pieces.append("" if unfinished else text[len(known) :])
            if not unfinished:
                context, start = start, end
        return pieces

    @property
    def end_tokens(self) -> list[int]:
        """The tokenizer's end-of-text id, which a model's config may lack."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def answer_end(self, stop_tokens: Sequence[int]) -> list[int]:
        """The stop token with which the template closes an answer, or else the first there is."""
        stops = [*self.end_tokens, *stop_tokens]
        closer = self._markup.after_answer if self._markup else ""
        first = self.tokenizer.encode(closer, add_special_tokens=False)[:1]
        return first if set(first) & set(stops) else stops[:1]

    @property
    def uses_template(self) -> bool:
        return self._markup is not None

    @cached_property
    def markers(self) -> frozenset[int]:
        """The added tokens that may mean something to a chat, special or not."""
        added = self.tokenizer.added_tokens_decoder.items()
        marking = (i for i, token in added if token.special or len(token.content.strip()) > 1)
        # Some vocabularies have one token for the unknown and for the end.
        return frozenset(marking) - ({self.tokenizer.unk_token_id} - {*self.end_tokens})

    def _encode(self, example: Example) -> list[int]:
        try:
            # A template writes its own special tokens.
            tokens = self.tokenizer.encode(
                self.render(example), add_special_tokens=not self._markup, verbose=False
            )
        except Exception as error:  # A template may raise anything.
            raise UnusableRow(f"cannot tokenise the prompt: {error}") from error
        if not self._markup and tokens[:2] == [self.tokenizer.bos_token_id] * 2:
            del tokens[0]
        if not tokens:
            raise UnusableRow("the prompt has no tokens")
        if len(tokens) + self._max_new_tokens > self.max_positions:
            raise UnusableRow(
                f"the prompt is too long. Its {len(tokens)} tokens and {self._max_new_tokens} new "
                f"ones exceed the model's {self.max_positions} positions. Shorten the prompt or "
                f"lower {named('rollout.max_new_tokens')}."
            )
        return tokens

    def render(self, example: Example) -> str:
        messages = self.messages(example)
        if self._markup is None:
            return "\n\n".join(message["content"] for message in messages)
        if self.is_rendered(example):
            if self._options.system_prompt is not None:
                raise InputError(
                    f"it has the chat template already, so {named('data.system_prompt')} cannot "
                    "be added. Unset that, or give the prompt as plain text."
                )
            return self._markup.completed(example.text)
        bos = self._markup.bos
        messages = [
            without_nulls(m) | {"content": m["content"].removeprefix(bos)} for m in messages
        ]
        # A chat that ends on the assistant's turn is the start of an answer, to be continued.
        started = messages[-1]["role"] == "assistant"
        turn = {"add_generation_prompt": not started, "continue_final_message": started}
        arguments = turn | self._options.chat_template_args | (example.template_args or {})
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments)

    def is_rendered(self, example: Example) -> bool:
        is_one_text = isinstance(example.prompt, str) or len(example.prompt) == 1
        return is_one_text and self._markup is not None and self._markup.is_in(example.text)

    def messages(self, example: Example) -> Messages:
        prompt = example.prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._options.system_prompt is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._options.system_prompt}, *messages]

    def _path(self, example: Example) -> str:
        return example.source.path or self._options.title

    def _usable(self, examples: Sequence[Example]) -> list[Example]:
        """A token is at least a byte, so a short prompt of a kind that has fitted will fit."""
        kept, skips = [], Skips()
        room: dict[object, int] = {}
        for number, example in enumerate(examples, 1):
            messages = self.messages(example)
            kind = (*(message["role"] for message in messages), self.is_rendered(example))
            is_plain = not example.template_args and all(len(m) == 2 for m in messages)
            try:
                size = sum(len(m["content"].encode()) + _MARKUP_TOKENS for m in messages)
                if not is_plain or size > room.get(kind, 0):
                    num_tokens = len(self._encode(example)) + self._max_new_tokens
                    room.setdefault(kind, self.max_positions - num_tokens)
            except (UnusableRow, UnicodeEncodeError) as error:
                skips.add(Skip(self._path(example), example.where, str(error)), number)
            else:
                kept.append(example)
        skips.settle(len(examples))
        self.skipped += skips
        return kept
