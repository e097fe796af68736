"""Recognises text that has been through a tokenizer's chat template already."""

from typing import Any

_PROBE = "\u2603"


class Markup:
    """What a chat template writes around a user's message, learnt by rendering one."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        def around(opens_answer: bool, role: str = "user") -> tuple[str, str]:
            asked = [{"role": "user", "content": "?"}] * (role != "user")
            chat = [*asked, {"role": role, "content": _PROBE}]
            given = arguments | {"add_generation_prompt": opens_answer}
            try:
                text = tokenizer.apply_chat_template(chat, tokenize=False, **given)
            except Exception:  # A template may insist on other chats. Then no text is its work.
                return "", ""
            head, _, tail = text.partition(_PROBE)
            return head, tail

        (head, self._tail), (_, closer) = around(True), around(False)
        self._closer = closer.strip()
        self.after_answer = around(False, "assistant")[1].strip()
        self._special = tuple(token.content for token in tokenizer.added_tokens_decoder.values())
        # Some tokenizers call the marker of every turn their BOS.
        bos = tokenizer.bos_token or ""
        self.bos = bos if head.startswith(bos) and (head + self._tail).count(bos) == 1 else ""
        head = head.removeprefix(self.bos).rstrip()
        # Before the last special token or line there may be a default system message.
        start = max(head.rfind("\n") + 1, *(head.rfind(token) for token in self._special), 0)
        self._opener = head[start:].strip()

    def is_in(self, text: str) -> bool:
        """Whether the text is a rendered chat, and not one that merely mentions its markers."""
        if not self._opener or self._opener not in text:
            return False
        text, tail = text.strip(), self._tail.strip()
        if text.startswith(self._special):
            return True
        return bool(tail) and (
            text.endswith(tail) or (text.startswith(self._opener) and tail in text)
        )

    def completed(self, text: str) -> str:
        """A rendered chat, with one BOS and with the assistant's turn opened."""
        ending = text.rstrip()
        if self._closer and ending.endswith(self._closer) and self._closer in self._tail:
            text = ending + self._tail.partition(self._closer)[2]
        return self.bos + text.lstrip().removeprefix(self.bos)
