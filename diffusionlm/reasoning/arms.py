"""The ways of thinking and learning that a study compares, with their tuned settings."""

from dataclasses import dataclass, replace

from diffusionlm.thoughts.options import SOFT


@dataclass(frozen=True)
class Arm:
    thoughts: str
    """One of `ThinkingOptions`, or none or pause."""
    rule: str = "backpropagation"
    """Or supervised, hybrid, grpo or dpo."""
    family: str = "ar"
    lr: float = 0.004
    weight_decay: float = 0.1
    batch: int = 256
    """Trajectories in an update."""
    symbols: int = 16
    bounded: bool = False
    """Minimise 1 - exp(-loss), which on the chain is the chance of a wrong answer."""
    temperature: float = 1.0
    annealing: float = 1.0
    """The factor by which the temperature falls."""
    entropy: float = 0.0
    """A bonus for each thought's entropy."""
    barrier: float = 0.0
    """A bonus for each thought's mean log-probability over all symbols, which revives one that has died out."""
    usage: float = 0.0
    """A bonus for the entropy of a batch's mean distribution, so that every symbol is used."""
    group: int = 1
    scaled: bool = True
    """Divide a group's advantages by their standard deviation."""
    noise: float = 0.0
    """The deviation of a sampled action, which is paid -loss. With 0, an answer is drawn and paid for being right."""
    beta: float = 0.1

    @property
    def samples_actions(self) -> bool:
        return self.rule in ("grpo", "dpo")

    @property
    def is_soft(self) -> bool:
        return self.thoughts in SOFT

    @property
    def has_symbols(self) -> bool:
        """Whether it learns a distribution over symbols from the final loss."""
        return self.thoughts not in ("none", "pause", "hidden") and self.rule != "supervised"


_CHAIN = {
    "none": Arm("none"),
    "pause": Arm("pause"),
    "cot": Arm("sampled", "supervised", lr=0.016, weight_decay=0.3, batch=64),
    "dpo": Arm("sampled", "dpo", lr=0.008, batch=1024, barrier=0.03, group=4),
    "grpo": Arm("sampled", "grpo", lr=0.008, batch=1024, barrier=0.03, group=4),
    "hybrid": Arm(
        "sampled", "hybrid", weight_decay=0.3, symbols=32, bounded=True, entropy=0.03, barrier=0.03, usage=0.3, group=4
    ),
    "expected": Arm("expected", lr=0.002, batch=128, temperature=2.0, barrier=0.001, usage=0.3),
    "gumbel": Arm("gumbel", lr=0.002, temperature=4.0, usage=0.3),
    "straight_through": Arm("straight_through", barrier=0.001, usage=0.3),
    "reinmax": Arm("reinmax", lr=0.002, symbols=32, temperature=2.0, barrier=0.001, usage=0.3),
    "hidden": Arm("hidden", weight_decay=0.3, batch=64),
    "diffuseq": Arm("hidden", family="embedding", lr=0.002, batch=64),
    "masked": Arm("straight_through", family="masked", temperature=2.0, barrier=0.003, usage=0.3),
    "block": Arm("straight_through", family="block", temperature=2.0, barrier=0.003, usage=0.3),
}
_DRIVING = _CHAIN | {
    name: replace(_CHAIN[name], bounded=True, barrier=0.003, usage=1.0, group=8, noise=0.5) for name in ("dpo", "grpo")
}
ARMS = {"chain": _CHAIN, "driving": _DRIVING}
