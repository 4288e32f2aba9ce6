"""The online calibration draws every kind of setting, and every world that it draws is sound."""

from pathlib import Path

from banditsim.jit.draws import Draws


def test_cells_are_sound_and_varied(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    import online_cells

    monkeypatch.setattr(online_cells, "TABLES", ("Phishing",))
    cells = [online_cells.draw_cell(3, index) for index in range(60)]
    for cell in cells:
        draws = Draws([1, 2], cell.steps - 200, cell.steps)
        assert cell.world.rewards(cell.world.draw(draws), draws).shape == (400, len(cell.world.actions))
    assert all(len({cell.factors[factor] for cell in cells}) >= 2 for factor in online_cells.FACTORS)
    assert online_cells.draw_cell(3, 17).words == cells[17].words
