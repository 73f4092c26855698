import io

import pytest
import rich.console
from helpers import Counting

from lightrl.algorithms import PPO
from lightrl.console.live import LiveConsole
from lightrl.runtime import text
from lightrl.storage.metrics_file import read_rows

HOSTILE = "=[bold]x[/]\x1b[2J"


class Named(PPO):
    def loss(self, batch):
        self.record(HOSTILE, 1.0)
        return super().loss(batch)


@pytest.mark.parametrize("width", [80, 120])
def test_the_live_console_fits_and_shows_names_as_text(engine, monkeypatch, tmp_path, width):
    terminal = rich.console.Console(file=io.StringIO(), width=width, force_terminal=True, record=True, markup=False)
    monkeypatch.setattr("lightrl.engine.fitting.make_console", lambda enabled: LiveConsole(terminal))
    monkeypatch.chdir(tmp_path)
    trainer = engine(512, out="[red]run", eval_every=256, log_every=64)
    trainer.fit(Named(rollout_steps=8, epochs=1), Counting)
    shown = terminal.export_text()
    for expected in ("Named on Counting", "[red]run", "512/512 frames", "0:00 left", "loss/value", "█", "new best"):
        assert expected in shown
    assert "=[bold]x[/]\\x1b[2J" in shown and "…" not in shown
    assert read_rows(trainer.out / "metrics.csv")[0][f"stats/{HOSTILE}"] == 1


def test_numbers_as_text():
    assert [text.count(n) for n in (0, 999, 1000, 999_999, 1_250_000)] == ["0", "999", "1k", "1M", "1.25M"]
    assert [text.duration(n) for n in (59.6, 3725)] == ["1:00", "1:02:05"]
    assert text.trend([0, 0, 1, 1, 2, float("nan"), 2], 3, "abc") == "abc"
    assert (text.trend([], 3, "abc"), text.trend([5, 5], 3, "abc")) == ("", "aa")
