"""Options of the objectives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from diffusionlm.errors import InputError
from diffusionlm.options import check_choice, check_range


@dataclass(frozen=True, kw_only=True)
class LikelihoodOptions:
    objective: str | Callable[[Any], Any] = "nll"
    """nll. From Python, also a function from token scores to a summed loss."""
    noise_schedule: str | Callable[[Any], Any] | None = None
    """linear (the default) or cosine; for embedding, focused (the default), sqrt, linear or cosine. From Python,
    also a function a(t): the chance that a token is visible at time t, or for embedding the signal's share."""
    noise_range: tuple[float, float] | None = None
    """Train on these times only, as in 0.3 0.8. By default block chooses its range, and masked uses them all."""
    noise_search_every: int = 200
    """Updates between two choices of the range with the least loss variance."""

    def __post_init__(self) -> None:
        if not callable(self.objective):
            check_choice("objective", self.objective, ["nll"])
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
