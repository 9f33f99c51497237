import io

import pytest

from diffusionlm.cli.main import main


@pytest.fixture
def chat(make_model, tmp_path, monkeypatch, capsys):
    model = make_model("block", context=128)
    model.tokenizer.ensure_chat_template()
    model.save(tmp_path)

    def talk(typed, *options):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        main(["chat", str(tmp_path), "--dtype", "float32", "--max_new_tokens", "4", *options])
        return capsys.readouterr()

    return model, talk


def test_chat_remembers_until_told_to_start_again(chat):
    model, talk = chat
    opening = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "The cat"}]
    [first] = model.generate(opening, max_new_tokens=4)
    later = [*opening, {"role": "assistant", "content": first.text}, {"role": "user", "content": "The dog"}]
    [second] = model.generate(later, max_new_tokens=4)
    shown = talk("The cat\n\nThe dog\n/new\nThe cat\n/quit\nunread\n", "--system", "Be brief")
    assert shown.out == f"{first.text}\n{second.text}\n{first.text}\n"


def test_a_turn_that_does_not_fit_is_refused_and_the_chat_goes_on(chat):
    _, talk = chat
    shown = talk("9" * 200 + "\nThe cat\n")
    assert "context is 128" in shown.err
    assert shown.out == talk("The cat\n").out


def test_a_terminal_shows_the_masks(chat, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    frames = []
    monkeypatch.setattr("rich.live.Live.update", lambda self, frame: frames.append(frame.plain))
    chat[1]("The cat\n")
    assert any("\N{LIGHT SHADE}" in frame for frame in frames)


def test_a_model_with_no_template_is_refused(saved, capsys):
    with pytest.raises(SystemExit):
        main(["chat", str(saved / "ar")])
    assert "no chat template" in capsys.readouterr().err
