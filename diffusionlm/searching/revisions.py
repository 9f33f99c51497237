"""Chains in which each candidate revises the one before it: by critique, by training, or by remasking."""

import math
from collections.abc import Sequence
from dataclasses import replace

from diffusionlm.decoding.draws import stream_key
from diffusionlm.errors import InputError
from diffusionlm.families.diffusion import MaskingFamily
from diffusionlm.language_model import Prompt
from diffusionlm.searching.candidates import Candidate, Quest
from diffusionlm.searching.options import SearchOptions
from diffusionlm.searching.writer import Writer, to_the_end

Chain = list[Candidate]


def revise_in_chains(writer: Writer, quests: Sequence[Quest], options: SearchOptions) -> int:
    """Returns how many chains ended early, because the context had no room for a revision."""
    if options.search == "remask":
        if not isinstance(writer.model.family, MaskingFamily):
            raise InputError(f"remask applies to the masked and block families, not {writer.model.family.name}")
        writer = Writer(writer.model, replace(writer.options, details=True))  # for each token's log-probability
    revise = {"critique": _critique, "revise": _revise, "remask": _remask}[str(options.search)]
    firsts, cut = writer.begin(quests, options.chains, to_the_end), 0
    chains = [[first] for first in firsts]
    # The first chains are one longer, if the budget does not divide.
    lengths = [len(range(n % options.chains, options.budget, options.chains)) for n in range(len(chains))]
    for length in range(1, max(lengths)):
        going = [chain for chain, wanted in zip(chains, lengths, strict=True) if len(chain) == length < wanted]
        for chain, candidate in zip(going, revise(writer, going, options), strict=True):
            chain[-1].row.parked = None
            chain += [candidate] if candidate else []
            cut += candidate is None
    for length in range(max(lengths)):
        for candidate in (chain[length] for chain in chains if length < len(chain)):
            candidate.quest.finished.append(candidate)
    return cut


def _after(
    writer: Writer, earlier: Sequence[Candidate | None], prompts: Sequence[list[int] | None]
) -> list[Candidate | None]:
    """An answer to each prompt that fits, with the keys of the candidate before it."""
    canvas = writer.canvas
    jobs = {i: (c, p) for i, (c, p) in enumerate(zip(earlier, prompts, strict=True)) if c and p and canvas.fits(p)}
    rows = (canvas.resumed(c.row, stream_key(c.row.key, "next"), prompt=p) for c, p in jobs.values())
    written = dict(zip(jobs, writer.write([c.quest for c, _ in jobs.values()], rows), strict=True))
    return [written.get(i) for i in range(len(prompts))]


def _critique(writer: Writer, chains: list[Chain], options: SearchOptions) -> list[Candidate | None]:
    """The model sees its last attempt, writes a critique, and tries again."""

    def asked(attempt: Candidate, *turns: str) -> list[int]:
        given, turns = attempt.quest.prompt, (attempt.text, *turns)
        prompt: Prompt
        if isinstance(given, str) or given == attempt.quest.tokens:
            text = "".join(turn + ("\n" if n % 2 else "\n\n") for n, turn in enumerate(turns))
            return attempt.quest.tokens + writer.model.tokenizer.encode([text], literal=True)[0]
        prompt = [*given, *({"role": "user" if n % 2 else "assistant", "content": t} for n, t in enumerate(turns))]
        return writer.model.encode([prompt])[0]

    attempts = [chain[-1] for chain in chains]
    critiques = _after(writer, attempts, [asked(attempt, options.critique_prompt) for attempt in attempts])
    retries = [
        asked(attempt, options.critique_prompt, critique.text, options.retry_prompt) if critique else None
        for attempt, critique in zip(attempts, critiques, strict=True)
    ]
    return _after(writer, critiques, retries)


def _revise(writer: Writer, chains: list[Chain], options: SearchOptions) -> list[Candidate | None]:
    """The latest attempts that fit follow the prompt, as they do for the revise objective."""
    tokenizer, prompts = writer.model.tokenizer, list[list[int] | None]()
    for chain in chains:
        shown = [c.row.tokens[c.row.start : c.end] for c in chain[-options.attempts :]]
        longest_first = (tokenizer.after_attempts(chain[0].quest.tokens, shown[n:]) for n in range(len(shown)))
        room = writer.canvas.context - len(shown[-1]) - 1  # for an answer as long as the last
        prompts.append(next((p for p in longest_first if len(p) <= room and writer.canvas.fits(p)), None))
    return _after(writer, [chain[-1] for chain in chains], prompts)


def _remask(writer: Writer, chains: list[Chain], options: SearchOptions) -> list[Candidate | None]:
    """Mask the least likely tokens of the block that holds the least likely of all, and all the blocks after it.

    Those were written from that block. For the masked family, the whole answer is one block.
    """
    family, rows = writer.model.family, []
    for row in (chain[-1].row for chain in chains):
        written = [p for p in range(row.start, row.settled + 1) if p in row.revealed]  # with the token that stopped it
        doubts = sorted(written, key=lambda p: row.revealed[p][1])
        block = [p for p in doubts if family.clean_end(p) == family.clean_end(doubts[0])]
        masked = set(block[: math.ceil(options.remask_share * len(block))])
        end = family.visible_end(doubts[0], row.limit)
        if written[-1] in masked:  # the fill after an answer would say where it must end
            end = written[-1]
        kept = [p for p in row.revealed if p < end and p not in masked]
        rows.append(writer.canvas.resumed(row, stream_key(row.key, "next"), kept))
    return [*writer.write([chain[0].quest for chain in chains], rows)]
