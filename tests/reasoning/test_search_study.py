import pytest

import diffusionlm
from diffusionlm import InputError


def test_the_search_study_measures_resumes_and_reports(tmp_path):
    options = {"name": "search", "out": tmp_path, "data": "arithmetic:digits=1,terms=4", "problems": 3, "updates": 1}
    first = diffusionlm.study(arms="majority", budgets=[4], processes=1, **options)
    records = diffusionlm.study(arms="majority,block_beam,revise_split", budgets=[4], processes=1, **options)
    assert all(record in records for record in first)
    found = {(r["family"], r["arm"]): r for r in records}
    assert ("block", "block_beam") in found and ("ar", "block_beam") not in found
    per_token = [found["ar", arm]["flops"] / found["ar", arm]["model_tokens"] for arm in ("greedy", "large_greedy")]
    assert 3.5 < per_token[1] / per_token[0] <= 4
    tested, trained = ((tmp_path / f"{split}.jsonl").read_text().splitlines() for split in ("test", "train"))
    assert len(tested) == 3 and not {*tested} & {*trained}
    assert "revise_split" in (tmp_path / "report.md").read_text() and (tmp_path / "search.png").exists()
    with pytest.raises(InputError, match="other data or updates"):
        diffusionlm.study(**options | {"updates": 2})
    with pytest.raises(InputError, match="another kind of study"):
        diffusionlm.study(name="chain", out=tmp_path)
