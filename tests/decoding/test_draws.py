import math

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from diffusionlm.decoding.draws import draw_tokens, stream_key, substreams
from diffusionlm.decoding.options import SamplingOptions


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, None, None), (0.5, 4, None), (2, None, 0.6), (1.5, 8, 0.8)]
)
def test_frequencies_follow_transformers_warpers(temperature, top_k, top_p):
    logits, count = torch.randn(1, 11, generator=torch.Generator().manual_seed(0)), 40_000
    wanted = logits
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 11),
        TopPLogitsWarper(top_p or 1),
    ):
        wanted = warper(None, wanted)
    options = SamplingOptions(temperature=temperature, top_k=top_k, top_p=top_p)
    drawn = draw_tokens(logits.expand(count, -1), options, lambda: torch.tensor([stream_key(i) for i in range(count)]))
    shares, wanted = drawn.bincount(minlength=11) / count, wanted.softmax(-1)[0]
    assert torch.equal(shares > 0, wanted > 0)
    torch.testing.assert_close(shares, wanted, atol=0.01, rtol=0)


def test_a_wide_nucleus_is_whole():
    logits = -torch.arange(2000.0).expand(5000, -1) * 1e-5
    drawn = draw_tokens(logits, SamplingOptions(top_p=0.5), lambda: torch.tensor([stream_key(i) for i in range(5000)]))
    assert 980 < drawn.max() < 1000


def test_the_tail_of_bfloat16_logits_is_drawn_at_its_true_rate(scripted, tokenizer):
    model = scripted("masked", lambda p: {10: 10.0, 0: -torch.inf}, rest=0.0, dtype=torch.bfloat16)
    results = model.generate([[1]], max_new_tokens=50, steps=1, num_samples=800, batch_size=200)
    others = len(tokenizer) - 2
    expected = 40_000 * others / (others + math.exp(10))
    assert sum(token != 10 for r in results for token in r.token_ids) == pytest.approx(expected, abs=4 * expected**0.5)


def test_streams_are_splitmix64():
    """The generator's well-known first outputs from a seed of zero."""
    outputs = [x % 2**64 for x in substreams(torch.tensor([0]), 3)[0].tolist()]
    assert outputs == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
