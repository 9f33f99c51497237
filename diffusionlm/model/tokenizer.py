"""A Hugging Face tokenizer, with the rules for start tokens, end tokens and special spellings in one place."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from diffusionlm.errors import InputError
from diffusionlm.files import read_json

END_OF_TEXT = "<|endoftext|>"
Messages = Sequence[Mapping[str, str]]

_PLAIN_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_BREAK = "\ufdd0"  # a Unicode noncharacter; inside a special token's spelling it marks the spelling as text


class Tokenizer:
    """A mask token that we add is an id beyond these tokens, with no spelling, so no text can produce it."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        if hf.eos_token is None and (hf.sep_token is not None or END_OF_TEXT in hf.get_vocab()):
            hf.eos_token = hf.sep_token or END_OF_TEXT
        elif hf.eos_token is None:
            hf.add_special_tokens({"eos_token": END_OF_TEXT})
        self.end_id: int = hf.eos_token_id
        self.start_id: int = next(i for i in (hf.bos_token_id, hf.cls_token_id, self.end_id) if i is not None)
        opens = hf("a")["input_ids"][:1] == [self.start_id] != hf("a", add_special_tokens=False)["input_ids"][:1]
        self.opening: list[int] = [self.start_id] if opens else []
        """What this tokenizer puts before every text."""
        self._breaks: dict[int, bool] = {}
        self._find_special_tokens()

    def _find_special_tokens(self) -> None:
        special = {token.content for token in self.hf.added_tokens_decoder.values() if token.special}
        spellings = sorted({self.hf.eos_token, *special}, key=len, reverse=True)
        self._spelling = re.compile(f"({'|'.join(map(re.escape, spellings))})")

    @staticmethod
    def load(name: str | Path) -> "Tokenizer":
        import transformers

        # Dream and SDAR name code of their own, which is Qwen2's BPE.
        file = Path(name) / "tokenizer_config.json"
        named = read_json(file).get("tokenizer_class") if file.exists() else None
        try:
            if named in ("DreamTokenizer", "Qwen2Tokenizer"):
                return Tokenizer(transformers.Qwen2Tokenizer.from_pretrained(name, auto_map=None))
            # The model's config is not needed, and can name code that transformers would ask to run.
            plain = {"config": transformers.PreTrainedConfig()} if named and _names_code(Path(name)) else {}
            return Tokenizer(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **plain))
        except Exception as error:  # tokenizers raises the base class
            raise InputError(f"cannot load a tokenizer from {name}: {str(error).splitlines()[0]}") from error

    @staticmethod
    def train(texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """A byte-level BPE, so it can spell any text. Digits stay single, which helps arithmetic."""
        from transformers import PreTrainedTokenizerFast

        byte_level = tokenizers.pre_tokenizers.ByteLevel
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
            [tokenizers.pre_tokenizers.Digits(individual_digits=True), byte_level(add_prefix_space=False)]
        )
        bpe.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=byte_level.alphabet(),
            show_progress=False,
        )
        bpe.train_from_iterator(texts, trainer)
        return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END_OF_TEXT))

    def save(self, folder: Path) -> None:
        self.hf.save_pretrained(folder)

    def name_mask(self, token: int) -> None:
        """If the mask token has a spelling, keep that spelling in a user's text from producing it."""
        if token < len(self) and (spelling := self.hf.convert_ids_to_tokens(token)):
            self.hf.add_special_tokens({"mask_token": tokenizers.AddedToken(spelling, special=True, normalized=False)})
            self._find_special_tokens()

    def ensure_chat_template(self) -> None:
        self.hf.chat_template = self.hf.chat_template or _PLAIN_CHAT_TEMPLATE

    def __len__(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        return max(self.hf.get_vocab().values()) + 1

    def fingerprint(self) -> str:
        """Changes when the tokens of any text or chat would."""
        backend = getattr(self.hf, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.hf.get_vocab().items())
        return hashlib.sha256(repr((rules, self.opening, self.end_id, self.hf.chat_template)).encode()).hexdigest()

    def encode(self, texts: Sequence[str], *, literal: bool = False) -> list[list[int]]:
        """Tokens with nothing added. Special spellings are tokens unless `literal`; the mask's never is."""
        if literal:
            return self._encode(texts, literal=True)
        if mask := self.hf.mask_token:
            texts = [text.replace(mask, _broken(mask)) for text in texts]
        encoded = self._encode(texts, literal=False)
        return [self._encode_broken(t) if _BREAK in t else ids for t, ids in zip(texts, encoded, strict=True)]

    def encode_prompts(self, prompts: Sequence[str | Messages]) -> list[list[int]]:
        """The same ids in training and generation: never empty, and with one start token at most."""
        encoded = self.encode([p if isinstance(p, str) else self.render(p) for p in prompts])
        return [
            (ids if ids[:1] == self.opening or not isinstance(prompt, str) else self.opening + ids) or [self.start_id]
            for prompt, ids in zip(prompts, encoded, strict=True)
        ]

    def encode_answers(self, texts: Sequence[str]) -> list[list[int]]:
        """Each with exactly one end token."""
        encoded = self.encode([text.removesuffix(self.hf.eos_token) for text in texts], literal=True)
        return [[*ids, self.end_id] for ids in encoded]

    def after_attempts(self, prompt: list[int], attempts: Iterable[Sequence[int]]) -> list[int]:
        """The prompt for a revision: each earlier attempt follows it, closed by an end token."""
        return [*prompt, *(token for attempt in attempts for token in (*attempt, self.end_id))]

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to the tokens `after`. Some tokenizers drop a leading space without them."""
        after = list(after[-1:])
        before, whole = (self.hf.decode(x, clean_up_tokenization_spaces=False) for x in (after, [*after, *ids]))
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. A character that spans several tokens belongs to the last of them."""
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            piece = self.decode(ids[start:end], after=ids[max(0, start - 1) : start])
            unfinished = piece.endswith("\ufffd") and end - start < 4 and end < len(ids)
            pieces.append("" if unfinished else piece)
            start = start if unfinished else end
        return pieces

    def line_ends(self, ids: Sequence[int]) -> list[int]:
        """The indices of the tokens that end a line which is not blank."""
        for token in set(ids) - self._breaks.keys():
            self._breaks[token] = "\n" in self.decode([token])
        return [i for i in range(1, len(ids)) if self._breaks[ids[i]] and not self._breaks[ids[i - 1]]]

    def _encode(self, texts: Sequence[str], literal: bool) -> list[list[int]]:
        if not texts:
            return []
        return self.hf(
            list(texts),
            add_special_tokens=False,
            split_special_tokens=literal,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]

    def _encode_broken(self, text: str) -> list[int]:
        pieces = self._spelling.split(text)  # text, special, text, ...
        ids = self._encode([piece.replace(_BREAK, "") for piece in pieces[::2]], literal=True)
        specials = [[self.hf.convert_tokens_to_ids(piece)] for piece in pieces[1::2]]
        return [i for plain, special in zip(ids, [*specials, []], strict=True) for i in plain + special]

    def render(self, messages: Messages, continued: bool = False) -> str:
        """Text for `encode`. It opens the assistant's turn or, if `continued`, leaves the last message open."""
        if not self.hf.chat_template:
            raise InputError("this model's tokenizer has no chat template; give the prompt as plain text")
        if not all(isinstance(m.get("role"), str) and isinstance(m.get("content"), str) for m in messages):
            raise InputError("each message needs a role and a content, both text")
        safe = [{**m, "content": self._spelling.sub(lambda s: _broken(s[0]), m["content"])} for m in messages]
        try:
            return self.hf.apply_chat_template(
                safe, tokenize=False, add_generation_prompt=not continued, continue_final_message=continued
            )
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template refused these messages: {error}") from error


def _broken(spelling: str) -> str:
    return spelling[0] + _BREAK + spelling[1:]


def _names_code(folder: Path) -> bool:
    return (folder / "config.json").exists() and "auto_map" in read_json(folder / "config.json")
