"""Options of the objectives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusionlm.decoding.options import SamplingOptions, parse_schedule
from diffusionlm.errors import InputError
from diffusionlm.model.config import ThinkingConfig
from diffusionlm.options import changed, check_choice, check_range
from diffusionlm.tasks.registry import TASKS
from diffusionlm.thoughts.options import PATHWISE

_THOUGHT_TEMPERATURES = "thought_temperature final_thought_temperature"


@dataclass(frozen=True, kw_only=True)
class LikelihoodOptions:
    objective: str | Callable[[Any], Any] = "nll"
    """nll, draft, dpo, rpo, grpo, kimi, prm, ppo, revise or rollout. From Python, also a function from token scores
    to a summed loss."""
    noise_schedule: str | Callable[[Any], Any] | None = None
    """linear (the default) or cosine; for embedding, focused (the default), sqrt, linear or cosine. From Python,
    also a function a(t): the chance that a token is visible at time t, or for embedding the signal's share."""
    noise_range: tuple[float, float] | None = None
    """Train on these times only, as in 0.3 0.8. By default block chooses its range, and masked uses them all."""
    noise_search_every: int = 200
    """Updates between two choices of the range with the least loss variance."""
    complementary_masks: bool = False
    """For masked and block: also train on each example with the opposite mask, so that every token is scored."""

    def __post_init__(self) -> None:
        if not callable(self.objective):
            names = ["nll", "draft", "dpo", "rpo", "grpo", "kimi", "prm", "ppo", "revise", "rollout"]
            check_choice("objective", self.objective, names)
        if isinstance(self.noise_schedule, str):
            check_choice("noise_schedule", self.noise_schedule, ["linear", "cosine", "sqrt", "focused"])
        check_range(self, "noise_search_every", 1)
        if self.noise_range is not None:
            low, high = self.noise_range
            if not (0 <= low <= high <= 1 and high > 0):
                raise InputError(
                    f"noise_range must be a low and a high time between 0 and 1, not {list(self.noise_range)}"
                )


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions:
    embedding_loss: str = "cross_entropy"
    """For embedding: cross_entropy on the prediction, diffuseq's three terms, or anchored, which is both."""
    embedding_width: int = 128
    """For embedding: the size of a token's vector."""
    normalise_embeddings: bool = True
    """For embedding: hold every vector at the length of the noise, so that they cannot drift apart or collapse."""
    self_conditioning: bool = True
    """For embedding: show the network its last prediction."""
    absorbing: bool = True
    """For embedding: DiffuSeq-v2's learnt absorbing vector."""
    importance_sampling: bool = False
    """For embedding: draw times in proportion to their recent losses, and reweight them."""
    diffusion_steps: int = 2000
    """For embedding: the noise levels of training. Sampling visits a few of them."""

    def __post_init__(self) -> None:
        check_choice("embedding_loss", self.embedding_loss, ["cross_entropy", "diffuseq", "anchored"])
        check_range(self, "embedding_width", 2)
        check_range(self, "diffusion_steps", 32, 8000)
        if self.embedding_loss == "cross_entropy" and not self.normalise_embeddings:
            raise InputError("cross_entropy alone needs normalise_embeddings, or embeddings just outgrow the noise")


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    chat: bool = False
    """For every objective but nll: treat a text prompt as a user's message."""
    max_new_tokens: int | None = None
    """The most tokens in a sample of the model's own. By default 256, or what a shorter context or a masked
    model's canvas holds."""
    temperature: float | None = None
    """Of the samples. By default 1, or 0 for draft."""
    schedule: str | None = None
    """Other sampling options, as in tokens_per_step=2,remasking=random."""
    sample_batch_size: int = 64
    """The most samples that a process decodes together."""

    def __post_init__(self) -> None:
        check_range(self, "max_new_tokens sample_batch_size", 1)
        check_range(self, "temperature", 0)
        self.sampling(0)

    def sampling(self, temperature: float) -> SamplingOptions:
        """`temperature` is the objective's default."""
        others = parse_schedule(self.schedule, "schedule") if self.schedule else {}
        if "temperature" in others or "seed" in others:
            raise InputError("schedule cannot set temperature or seed, which are options of their own")
        return SamplingOptions(
            max_new_tokens=self.max_new_tokens,
            temperature=temperature if self.temperature is None else self.temperature,
            batch_size=self.sample_batch_size,
            **others,
        )


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    draft_tokens: int = 7
    """For draft: the masks that the drafter fills in a pass."""
    draft_layers: int = 2
    """For draft: the drafter's depth. Its width is two thirds of the model's."""

    def __post_init__(self) -> None:
        check_range(self, "draft_tokens", 1, 15)
        check_range(self, "draft_layers", 1)


@dataclass(frozen=True, kw_only=True)
class ThoughtOptions:
    thoughts: str | None = None
    """For rollout, what a thought is: hidden, expected, gumbel, straight_through, hard_gumbel or reinmax. By default
    the checkpoint's, or hidden."""
    thought_count: int | None = None
    """For rollout: thoughts between a prompt and its answer; with halting, the most. By default the checkpoint's,
    or 4."""
    thought_temperature: float | None = None
    """For rollout: the softmax's tau. By default the checkpoint's, or 1."""
    final_thought_temperature: float | None = None
    """Anneal it geometrically to this, from 1 by default, over the first half of the run."""
    halting: bool | None = None
    """For rollout with ar: learn when to stop thinking. By default the checkpoint's, or not."""
    halting_prior: float = 0.3
    """The rate of the geometric distribution that stopping times are drawn towards."""
    halting_weight: float = 0.01
    """The weight on the divergence from it."""
    curriculum: int | None = None
    """For rollout: Coconut's curriculum, with this many updates in a stage. Each stage replaces one more of a row's
    steps by thoughts, and the last drops any that are left."""
    thoughts_per_step: int = 1
    """The thoughts that replace each of those steps."""

    def __post_init__(self) -> None:
        check_choice("thoughts", self.thoughts or "hidden", PATHWISE)
        check_range(self, "thought_count curriculum thoughts_per_step", 1)
        check_range(self, _THOUGHT_TEMPERATURES, 0, above=True)
        check_range(self, "halting_prior", 0, 0.99, above=True)
        check_range(self, "halting_weight", 0)
        if self.thoughts_per_step > 1 and not self.curriculum:
            raise InputError("thoughts_per_step has no effect without curriculum")

    def thinking(self, earlier: ThinkingConfig | None) -> ThinkingConfig:
        """How the trained model will think, given how the one that it starts from does."""
        earlier = earlier or ThinkingConfig("hidden", 4, 1.0, False)
        kind, halting = self.thoughts or earlier.thoughts, earlier.halting if self.halting is None else self.halting
        check_range(self, _THOUGHT_TEMPERATURES, int(kind == "reinmax"))
        if kind == "hidden" and (idle := changed(self, _THOUGHT_TEMPERATURES.split())):
            raise InputError(f"{idle[0]} has no effect on hidden thoughts")
        if not halting and (idle := changed(self, ["halting_prior", "halting_weight"])):
            raise InputError(f"{idle[0]} has no effect without halting")
        if halting and self.curriculum:
            raise InputError("curriculum sets the number of thoughts, and halting learns it; choose one")
        kept = earlier.temperature if kind == earlier.thoughts else 1.0
        temperature = self.final_thought_temperature or self.thought_temperature or kept
        return ThinkingConfig(kind, self.thought_count or earlier.count, temperature, halting)


@dataclass(frozen=True, kw_only=True)
class RoundOptions:
    task: str | None = None
    """What checks an answer: arithmetic, countdown, sudoku, gsm8k (a final number), math or arc_agi. By default that
    of a generated data set."""
    reward: Sequence[str | Callable[..., float]] = ()
    """Rewards to add: think, for the format of <think> tags, or a function of the problem and the completion, as
    FILE.py:NAME or MODULE:NAME."""
    reward_weights: Sequence[float] = ()
    """A factor for each of those. By default 1."""
    group_size: int = 8
    """Samples for each prompt."""
    round_steps: int | None = None
    """Updates in a round. By default 1 for grpo, 2 for ppo, 4 for kimi, 50 for prm, and otherwise 100."""
    round_prompts: int | None = None
    """Prompts in a round. By default enough for each sample to be used about once; with fewer they are reused."""

    def __post_init__(self) -> None:
        check_range(self, "group_size round_steps round_prompts", 1)
        check_range(self, "reward_weights", -math.inf)
        if self.task is not None:
            check_choice("task", self.task, TASKS)
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise InputError(f"reward_weights needs one number for each of the {len(self.rewards)} in reward")

    @property
    def rewards(self) -> Sequence[str | Callable[..., float]]:
        return [self.reward] if isinstance(self.reward, str) or callable(self.reward) else self.reward


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    beta: float = 0.1
    """For dpo and rpo: the scale of the margin."""
    nll_weight: float | None = None
    """For dpo, rpo and prm: the weight on a chosen or right answer's loss for each token. By default 1 for rpo, and
    otherwise 0. A small reward model learns far better with about 20."""
    preference_weight: float = 1.0
    """For dpo and rpo: the weight on the preference loss. 0 leaves fine-tuning on the chosen answers."""
    pairs_per_prompt: int = 4
    """For rpo: the most pairs of a right and a wrong sample."""
    estimator: str | None = None
    """For grpo and kimi with diffusion, an answer's log-probability: replay of its recorded steps (the default for
    block), its likelihood bound (the default for masked), or one_pass with the whole answer masked."""
    draws: int | None = None
    """Draws of noise for a diffusion model's bound. By default 8 for dpo and 2 for the others."""
    ratio: str = "token"
    """For grpo and ppo, what is clipped: each token's ratio, their product (sequence) or their geometric mean."""
    normalise: str = "tokens"
    """For grpo and ppo, what the loss is divided by: all tokens, each sequence's length, or a constant."""
    scale_rewards: bool = True
    """For grpo: divide a group's advantages by its rewards' standard deviation."""
    clip: float = 0.2
    """For grpo and ppo: a ratio is clipped this far from 1."""
    clip_high: float | None = None
    """Another distance for above 1."""
    kl_weight: float = 0.02
    """For grpo and ppo: the weight on the divergence from the starting model. With 0, that model is not run."""
    entropy_weight: float = 0.0
    """For grpo and ppo: a bonus for each token's entropy."""
    tau: float = 0.1
    """For kimi: how strongly a round holds the policy to where it began."""
    length_weight: float = 0.0
    """For kimi and grpo: the weight on Kimi's reward for being short within a group."""
    labels: str = "soft"
    """For prm: a step's label is the share of its continuations that end right (soft), or whether any does (hard).
    With outcome, only a whole solution is scored."""
    continuations: int = 8
    """For prm: samples from each step."""
    attempts: int = 3
    """For revise: the most wrong attempts before a right one."""
    verifier: str | Path | None = None
    """For ppo: the reward model that pays each step. Without one, the reward is paid at the end."""
    step_reward: str = "rise"
    """For ppo: pay a step the rise in the verifier's score, or the score itself, which also pays for more steps."""
    gae_lambda: float = 0.95
    """For ppo: how far an advantage looks ahead before it trusts the value head."""
    value_weight: float = 0.5
    """For ppo: the weight on the value head's loss."""

    def __post_init__(self) -> None:
        check_range(self, "beta clip clip_high value_weight", 0, above=True)
        check_range(self, "nll_weight preference_weight kl_weight entropy_weight tau length_weight", 0)
        check_range(self, "pairs_per_prompt draws continuations attempts", 1)
        check_range(self, "gae_lambda", 0, 1)
        check_choice("ratio", self.ratio, ["token", "sequence", "geometric"])
        check_choice("normalise", self.normalise, ["tokens", "sequence", "constant"])
        check_choice("step_reward", self.step_reward, ["rise", "score"])
        if self.step_reward != "rise" and self.verifier is None:
            raise InputError("step_reward has no effect without verifier")
        check_choice("labels", self.labels, ["soft", "hard", "outcome"])
        if self.estimator is not None:
            check_choice("estimator", self.estimator, ["replay", "bound", "one_pass"])


@dataclass(frozen=True, kw_only=True)
class PostTrainingOptions(LossOptions, RoundOptions, RolloutOptions):
    def __post_init__(self) -> None:
        for part in (LossOptions, RoundOptions, RolloutOptions):
            part.__post_init__(self)
