import json

import pytest

from diffusionlm import InputError
from diffusionlm.data.options import SourceOptions
from diffusionlm.data.preferences import read_preferences
from diffusionlm.data.source import Source

ASKED = [{"role": "user", "content": "Sky?"}]
BLUE, GREEN = ([{"role": "assistant", "content": colour}] for colour in ("Blue", "Green"))


def read(tmp_path, *rows):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_preferences(Source(tmp_path / "rows.jsonl", SourceOptions()))


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"prompt": "It is", "chosen": " blue", "rejected": " black"}, ("It is", " blue", " black")),
        ({"instruction": "Say", "input": "a", "chosen": "a", "rejected": "b"}, ("Say\n\na", "a", "b")),
        ({"chosen": "It is blue", "rejected": "It is black"}, ("It is", " blue", " black")),
        ({"chosen": "Q:\nyes", "rejected": "Q:\nno"}, ("Q:\n", "yes", "no")),
        ({"prompt": ASKED, "chosen": BLUE, "rejected": GREEN}, (ASKED, "Blue", "Green")),
        ({"chosen": ASKED + BLUE, "rejected": ASKED + GREEN}, (ASKED, "Blue", "Green")),
        ({"prompt": "Sky?", "chosen": ASKED + BLUE, "rejected": ASKED + GREEN}, (ASKED, "Blue", "Green")),
        ({"prompt": ASKED, "chosen": ASKED + BLUE, "rejected": ASKED + GREEN}, (ASKED, "Blue", "Green")),
        ({"prompt": "Sky?", "chosen": BLUE, "rejected": GREEN}, (ASKED, "Blue", "Green")),
        ({"Prompt": ASKED, "Chosen": "Blue", "Rejected": "Green"}, (ASKED, "Blue", "Green")),
    ],
)
def test_every_form_gives_a_prompt_and_two_answers(tmp_path, row, wanted):
    assert read(tmp_path, row) == [wanted]


def test_useless_rows_are_counted_and_bad_ones_named(tmp_path, caplog):
    good = {"chosen": "a", "rejected": "b"}
    assert len(read(tmp_path, good, {"chosen": "a", "rejected": "a"}, {"chosen": "a", "rejected": None})) == 1
    assert "skipped 2 rows" in caplog.text
    with pytest.raises(InputError, match="line 2: no rejected"):
        read(tmp_path, good, {"chosen": "a"})
    with pytest.raises(InputError, match="differ only in their last message"):
        read(tmp_path, {"chosen": ASKED + BLUE + ASKED + BLUE, "rejected": ASKED + GREEN + ASKED + BLUE})
