"""A row's course from prompt to completion: laying out its canvas, opening each block, and stopping."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from diffusionlm.decoding.draws import stream_key
from diffusionlm.decoding.options import SamplingOptions
from diffusionlm.decoding.row import Completion, Row
from diffusionlm.errors import InputError
from diffusionlm.families.base import Family, FixedCanvas, common_length
from diffusionlm.families.block import Block
from diffusionlm.families.embedding import Embedding
from diffusionlm.model.tokenizer import Tokenizer

_DEFAULT_LENGTH = 128


class Canvas:
    def __init__(
        self,
        family: Family,
        tokenizer: Tokenizer,
        stop_ids: Sequence[int],
        context: int,
        options: SamplingOptions,
    ) -> None:
        options.check_family(family.name)
        if isinstance(family, Block) and options.block_size not in (None, family.block_size):
            raise InputError(f"block_size cannot differ from the {family.block_size} that this model was trained with")
        if any(token >= len(tokenizer) for token in options.stop_token_ids):
            raise InputError(f"stop_token_ids must be below the vocabulary's {len(tokenizer)}")
        self.family, self.tokenizer, self.context, self.options = family, tokenizer, context, options
        self.stop_ids = {*stop_ids, *options.stop_token_ids}
        self.suffix = tokenizer.encode([options.suffix])[0] if options.suffix else []
        self._longest_stop = max((len(stop.encode()) for stop in options.stop_strings), default=0)

    def check(self, prompts: Sequence[list[int]]) -> None:
        """Refuse prompts that do not fit, before any work is done."""
        for index, prompt in enumerate(prompts):
            self._answer_length(index, len(prompt))

    def _answer_length(self, index: int, prompt_length: int) -> int:
        """The most tokens that a prompt gets. Only a fixed canvas has a limit: others slide their context along."""
        options, family = self.options, self.family
        room, length = self.context - prompt_length - len(self.suffix), _DEFAULT_LENGTH
        fixed = isinstance(family, FixedCanvas)
        if room < (1 if fixed else 0):
            reason = ", which must hold the completion too" if fixed else ""
            raise InputError(
                f"prompt {index + 1} has {self.context - room} tokens; the model's context is {self.context}{reason}"
            )
        if isinstance(family, FixedCanvas):
            length = min(room, family.answer_length or length)
        length = options.max_new_tokens or max(length, options.min_new_tokens)
        if isinstance(family, Embedding):  # it is only good on the canvas that it was trained on
            canvas = min(room, family.answer_length or room)
            if options.min_new_tokens > canvas:
                raise InputError(f"prompt {index + 1} has a canvas of {canvas} tokens, fewer than min_new_tokens")
            return min(length, canvas)
        if fixed and length > room:
            raise InputError(
                f"prompt {index + 1} leaves room for {room} new tokens in this masked model's context of "
                f"{self.context}, not {length}; lower max_new_tokens"
            )
        return length

    def rows(self, prompts: Sequence[list[int]]) -> Iterator[Row]:
        """Each sample of each prompt. A prompt that is given twice gets two different samples."""
        self.check(prompts)
        seen, samples = Counter[int](), self.options.num_samples
        for index in range(len(prompts) * samples):
            prompt = prompts[index // samples]
            key = stream_key(self.options.seed, prompt)
            yield self.new_row(index, prompt, stream_key(key, seen[key]))
            seen[key] += 1

    def new_row(self, index: int, prompt: list[int], key: int, spent: int = 0) -> Row:
        """The prompt's last `spent` tokens count towards the limit on new tokens."""
        start = len(prompt)
        limit = start - spent + self._answer_length(index, start - spent)
        end = limit if self.suffix else self.family.canvas_end(start, limit)
        tokens = prompt + [self.family.mask_id or 0] * (end - start) + self.suffix
        stop_from = limit if self.suffix else start + self.options.min_new_tokens
        row = Row(index, key, tokens, start, limit, stop_from, settled=start)
        position = start
        while self.options.steps and position < limit:
            position, row.blocks_left = self._block_end(row, position), row.blocks_left + 1
        self._open_block(row, start)
        return row

    def fits(self, prompt: list[int]) -> bool:
        try:
            self.check([prompt])
        except InputError:
            return False
        return True

    def resumed(self, earlier: Row, key: int, kept: Iterable[int] = (), prompt: list[int] | None = None) -> Row:
        """A row that starts with the `kept` positions of an earlier one revealed, or with another `prompt`.

        It takes whichever of that row's parked keys still hold.
        """
        row = self.new_row(earlier.index, prompt or earlier.tokens[: earlier.start], key)
        for position in kept:
            row.tokens[position], row.revealed[position] = earlier.tokens[position], earlier.revealed[position]
        while row.settled in row.revealed:
            row.settled += 1
        self._open_blocks(row)
        if earlier.parked is not None:
            common = common_length(earlier.tokens[: row.block.start], row.tokens)
            row.parked, row.cached = earlier.parked, min(earlier.cached, self.family.reusable(common, row.block.start))
        return row

    def pass_end(self, row: Row) -> int:
        """The next pass feeds the positions from `row.cached` up to this one."""
        if self.options.approximate_cache == "dual" and row.block_step:
            return row.block.stop
        return self.family.visible_end(row.block.stop - 1 - self.family.shift, len(row.tokens))

    def advance(self, row: Row) -> None:
        """After a pass: note what the cache now holds, then stop, open the next block, or carry on."""
        row.passes += 1
        row.block_step += 1
        row.cached = self.family.final_end(row.block.start) if self.options.cache else 0
        self._settle(row)
        if self.options.approximate_cache and row.block_step:  # a block's first pass refreshes every key
            row.cached = row.block.start - self.family.shift

    def _settle(self, row: Row) -> None:
        if self.options.revision is not None and not all(position in row.revealed for position in row.block):
            return
        while row.settled in row.revealed:
            if row.tokens[row.settled] in self.stop_ids:
                return self._finish(row, "stop")
            row.settled += 1
            if self._longest_stop and (unwanted := self._stop_string(row)):
                return self._finish(row, "stop", unwanted)
        if row.settled == row.limit:
            self._finish(row, "length")
        else:
            self._open_blocks(row)

    def _open_blocks(self, row: Row) -> None:
        while row.block.stop <= row.settled:
            self._open_block(row, row.block.stop)

    def settled_text(self, row: Row) -> str:
        """The text that is certain to begin the completion: no part of a character or of a stop string."""
        if row.completion:
            return row.completion.text
        start, text = row.decoded or (row.start, "")
        text += self._text(row, start, row.settled)
        if not text.endswith("\ufffd"):
            row.decoded = row.settled, text
        text = text.rstrip("\ufffd")
        held = [n for stop in self.options.stop_strings for n in range(len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(held, default=0)]

    def _block_end(self, row: Row, position: int) -> int:
        if isinstance(self.family, FixedCanvas):
            return min(row.limit, position + (self.options.block_size or row.limit))
        return min(row.limit, self.family.visible_end(position, None))

    def _open_block(self, row: Row, position: int) -> None:
        row.block, row.block_step = range(position, self._block_end(row, position)), 0
        if self.options.steps:
            # Each block gets one pass, and a share of the others by its tokens beyond the first.
            row.blocks_left -= 1
            spare_steps = max(0, self.options.steps - row.passes - 1 - row.blocks_left)
            spare_tokens = row.limit - position - 1 - row.blocks_left
            share = (len(row.block) - 1) * spare_steps / spare_tokens if spare_tokens else 0
            row.block_steps = 1 + math.ceil(share)
            if self.options.revision is None:
                row.block_steps = min(row.block_steps, len(row.block))

    def _text(self, row: Row, start: int, end: int) -> str:
        return self.tokenizer.decode(row.tokens[start:end], after=row.tokens[start - 1 : start])

    def _stop_string(self, row: Row) -> int:
        """If the last settled token completes a stop string, the characters from that string's start on."""
        if row.settled <= row.stop_from:
            return 0
        tail = self._text(row, max(row.stop_from, row.settled - self._longest_stop), row.settled)
        return max((len(tail) - tail.index(stop) for stop in self.options.stop_strings if stop in tail), default=0)

    def _finish(self, row: Row, reason: str, unwanted: int = 0) -> None:
        end, text = row.settled, self._text(row, row.start, row.settled)
        if unwanted:
            text = text[:-unwanted]
            while end > row.start and self._text(row, row.start, end - 1).startswith(text):
                end -= 1
        steps, log_probs = None, None
        if self.options.details:
            steps, log_probs = (
                [row.revealed[p][0] for p in range(row.start, end)],
                row.log_probs(range(row.start, end)),
            )
        row.completion = Completion(text, row.tokens[row.start : end], reason, row.passes, steps, log_probs)
