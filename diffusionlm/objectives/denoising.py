"""The embedding family's objective: DiffuSeq's three terms, or cross-entropy on the prediction, or both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffusionlm.data.examples import TrainingData
from diffusionlm.families.base import Example, Ints
from diffusionlm.families.embedding import Embedding
from diffusionlm.families.prediction import Packing, Predictor
from diffusionlm.families.schedule import Floats, stratified
from diffusionlm.language_model import LanguageModel
from diffusionlm.objectives.base import Batch, Objective, Spread
from diffusionlm_kernels.head import log_probs

_HISTORY, _UNIFORM_SHARE = 10, 0.001
_ABSORBED = 0.5  # of sqrt(1 - abar)
_MOST_JITTER = 0.125  # above the published schedules' sqrt(1 - abar_0); a schedule that starts noisy is held to it
_BANDS = 4
_VALIDATION_BATCH, _SAMPLED_STEPS, _MOST_REFERENCES = 32, 10, 32


@dataclass(frozen=True)
class Diffused:
    """An example with all that is random about its loss."""

    example: Example
    time: int
    weight: float
    seed: int
    self_conditioned: bool


def time_probabilities(history: Sequence[Sequence[float]]) -> Floats:
    """In proportion to the root mean square of each time's last losses, once every time has enough of them."""
    uniform = np.full(len(history), 1 / len(history))
    if any(len(losses) < _HISTORY for losses in history):
        return uniform
    size = np.sqrt(np.square(history).mean(1)) + 1e-12
    return (1 - _UNIFORM_SHARE) * size / size.sum() + _UNIFORM_SHARE * uniform


def example_losses(predictor: Predictor, items: Sequence[Diffused]) -> Tensor:
    """Each term is a mean over an example's positions; cross-entropy on the prediction, over its target's."""
    family, times = predictor.family, np.array([item.time for item in items])
    packing, tokens, clean, z = noised(predictor, items)
    given, earlier = len(clean) - len(z), None
    if predictor.latent.config.self_conditioning:
        earlier = _first_estimates(predictor, items, packing, clean[:given], z)
    output = predictor(packing, clean[:given], z, times, earlier, whole=family.regresses)

    def cross_entropy(vectors: Tensor, wanted: Tensor) -> Tensor:
        return -log_probs(predictor.with_bias(vectors), predictor.head, wanted, None)

    def means(values: Tensor, owner: Tensor) -> Tensor:
        totals = values.new_zeros(len(items)).index_add(0, owner, values)
        return totals / owner.bincount(minlength=len(items))

    terms = []
    if family.loss != "diffuseq":
        terms.append(means(cross_entropy(output[-len(z) :], tokens[given:]), packing.owner))
    if family.regresses:
        first = torch.from_numpy(times == 0).to(z.device)[packing.example, None]
        error = (output - torch.where(first, F.embedding(tokens, predictor.table), clean)).square().mean(1)
        prior = predictor.signal_shares[-1] * clean.square().mean(1)
        terms.append(means(error + prior + cross_entropy(clean, tokens), packing.example))
    return torch.stack(terms).sum(0)


def noised(predictor: Predictor, items: Sequence[Diffused]) -> tuple[Packing, Tensor, Tensor, Tensor]:
    """The packing; the token and z_0 at each of its positions; and z_t at the targets' positions."""
    device, examples = predictor.table.device, [item.example for item in items]
    packing = Packing([e.prompt_length for e in examples], [e.answer_length for e in examples], device)
    parts = [e.tokens[: e.prompt_length] for e in examples] + [e.tokens[e.prompt_length :] for e in examples]
    tokens = torch.from_numpy(np.concatenate(parts)).to(device)
    generators = [torch.Generator().manual_seed(item.seed) for item in items]

    def normal(spans: Sequence[Ints]) -> Tensor:
        draws = [
            torch.randn(len(x), predictor.width, generator=generators[i % len(items)]) for i, x in enumerate(spans)
        ]
        return torch.cat(draws).to(predictor.table)

    clean, centre = F.embedding(tokens, predictor.table), predictor.centre
    if predictor.family.regresses:
        clean = clean + min(_MOST_JITTER, math.sqrt(1 - predictor.signal_shares[0])) * normal(parts)
    signal, noise = predictor.scales(np.array([item.time for item in items]), packing)
    z = centre + signal * (clean[-len(signal) :] - centre) + noise * normal(parts[len(items) :])
    if predictor.latent.config.absorbing:
        luck = torch.cat([torch.rand(n, 1, generator=g) for n, g in zip(packing.targets, generators, strict=True)])
        z = torch.where(luck.to(device) < _ABSORBED * noise, centre, z)
    return packing, tokens, clean, z


@torch.no_grad()
def _first_estimates(
    predictor: Predictor, items: Sequence[Diffused], packing: Packing, source: Tensor, z: Tensor
) -> Tensor:
    """The model's own prediction for the self-conditioned examples, and zero for the rest."""
    estimates, chosen = torch.zeros_like(z), [item for item in items if item.self_conditioned]
    if chosen:
        taken = torch.tensor([item.self_conditioned for item in items], device=z.device)[packing.example]
        sources, targets = taken[: len(source)], taken[len(source) :]
        part = Packing([i.example.prompt_length for i in chosen], [i.example.answer_length for i in chosen], z.device)
        times = np.array([item.time for item in chosen])
        estimates[targets] = predictor.estimate(predictor(part, source[sources], z[targets], times, None, whole=False))
    return estimates


class Denoising(Objective):
    def __init__(
        self,
        model: LanguageModel,
        family: Embedding,
        data: TrainingData[Example],
        importance_sampling: bool,
        spread: Spread,
    ) -> None:
        super().__init__()
        self.model, self.transformer, self.family, self.data, self.spread = (
            model,
            model.transformer,
            family,
            data,
            spread,
        )
        self.saved_state = {"losses": [[] for _ in range(family.diffusion_steps if importance_sampling else 0)]}
        self._seen: list[tuple[Sequence[Diffused], Tensor]] = []

    def batch(self, step: int) -> Batch:
        rng, examples = np.random.default_rng([self.data.seed, step]), self.data.batch(step)
        tokens = sum(len(example.tokens) for example in examples)
        if self.data.is_text:  # half get a clean beginning, so that the model can continue a prompt
            cuts = np.where(rng.random(len(examples)) < 0.5, 1, rng.integers(1, len(examples[0].tokens), len(examples)))
            examples = [replace(example, prompt_length=int(cut)) for example, cut in zip(examples, cuts, strict=True)]
        history = self.saved_state["losses"] or [[]] * self.family.diffusion_steps
        return Batch(self.diffused(examples, rng, time_probabilities(history)), len(examples), tokens)

    def forward(self, items: Sequence[Diffused]) -> Tensor:
        losses = example_losses(Predictor(self.transformer, self.family, exact_gradients=False), items)
        self._seen.append((items, losses.detach()))
        return (losses * losses.new_tensor([item.weight for item in items])).sum()

    def after_update(self) -> dict[str, float]:
        """The mean loss in each quarter of the times, from the least noise to the most."""
        mine = [(i.time, loss) for items, losses in self._seen for i, loss in zip(items, losses.tolist(), strict=True)]
        self._seen, history, bands = [], self.saved_state["losses"], dict[int, list[float]]()
        for time, loss in self.spread(lambda _: mine, []):
            bands.setdefault(time * _BANDS // self.family.diffusion_steps, []).append(loss)
            if history:
                history[time] = [*history[time], loss][-_HISTORY:]
        return {f"loss_noise_{band + 1}": sum(bands[band]) / len(bands[band]) for band in sorted(bands)}

    def validation_loss(self) -> float | None:
        steps = self.family.diffusion_steps
        items = self.diffused(self.data.validation, np.random.default_rng(0), np.full(steps, 1 / steps))

        @torch.no_grad()
        def losses(share: Sequence[Diffused]) -> list[float]:
            predictor, starts = Predictor(self.transformer, self.family), range(0, len(share), _VALIDATION_BATCH)
            return [x for i in starts for x in example_losses(predictor, share[i : i + _VALIDATION_BATCH]).tolist()]

        return sum(self.spread(losses, items)) / len(items) if items else None

    def validation_scores(self) -> dict[str, float]:
        """Samples from pure noise, against the held-out answers. Those with no source are each other's references."""
        examples = self.data.validation
        prompts = [e.tokens[: e.prompt_length].tolist() for e in examples]
        ends, decode = self.model.stop_ids, self.model.tokenizer.decode
        answers = [decode([t for t in e.tokens[e.prompt_length :].tolist() if t not in ends]) for e in examples]
        free = [self.data.is_text or p == [self.model.tokenizer.start_id] for p in prompts]
        pool = list(compress(answers, free))[:_MOST_REFERENCES]
        references = [[answer, *pool] if alone else [answer] for answer, alone in zip(answers, free, strict=True)]
        sample = partial(self.model.generate, steps=_SAMPLED_STEPS, temperature=1.0, batch_size=_VALIDATION_BATCH)
        # A repeated prompt's samples are numbered within one call, so one process makes them all.
        texts = self.spread(lambda share: [out.text for every in share for out in sample(every)], [prompts])
        from diffusionlm import overlap  # other families start without sacrebleu

        return {"validation_chrf": overlap.chrf(texts, references), "validation_bleu": overlap.bleu(texts, references)}

    def diffused(self, examples: Sequence[Example], rng: np.random.Generator, chances: Floats) -> list[Diffused]:
        """Times are stratified over `chances`, and weights undo its difference from the uniform."""
        count = len(examples)
        times = np.minimum(np.searchsorted(chances.cumsum(), stratified(rng, count)), len(chances) - 1).tolist()
        seeds, coins = rng.integers(2**62, size=count).tolist(), (rng.random(count) < 0.5).tolist()
        return [
            Diffused(self.family.filled(example), time, 1 / (len(chances) * chances[time]), seed, coin)
            for example, time, seed, coin in zip(examples, times, seeds, coins, strict=True)
        ]
