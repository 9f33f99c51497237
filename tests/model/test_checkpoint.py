import json
import shutil

import pytest
import torch

import diffusionlm
from diffusionlm import InputError


@pytest.mark.parametrize("family", ["ar", "masked", "block", "embedding"])
def test_a_checkpoint_knows_its_family_and_weights(saved, make_model, family):
    model, wanted = diffusionlm.load(saved / family, dtype="float32"), make_model(family)
    assert (model.family, model.transformer.config) == (wanted.family, wanted.transformer.config)
    torch.testing.assert_close(model.transformer.state_dict(), wanted.transformer.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["model.safetensors", "diffusionlm.json"])
def test_a_damaged_file_is_named(saved, tmp_path, name):
    folder = shutil.copytree(saved / "block", tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        diffusionlm.load(folder)


def test_a_newer_format_is_refused(saved, tmp_path):
    path = shutil.copytree(saved / "block", tmp_path / "copy") / "diffusionlm.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="newer"):
        diffusionlm.load(path.parent)


def test_a_folder_with_no_model_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no model"):
        diffusionlm.load(tmp_path)
    with pytest.raises(InputError, match="not a folder"):
        diffusionlm.load(tmp_path / "absent")
