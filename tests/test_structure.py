"""The lint of the design finds what it is for."""

from lint.structure import problems


def test_a_chooser_that_makes_loops_a_repeated_class_and_a_circle_are_found(tmp_path):
    files = {
        "choose/quick.py": "from tilewright.tree.nodes import Loop, Tile as T\nclass Window: ...\nT(Loop.over())",
        "choose/looks.py": "from tilewright.tree.nodes import Tile\nisinstance(x, Tile)",
        "steps/first.py": "from tilewright.tree.nodes import Tile\nfrom tilewright.steps import second\nTile((), x)",
        "steps/second.py": "class Window: ...\ndef f():\n    from tilewright.steps.first import Tile",
    }
    for name, text in files.items():
        (tmp_path / "tilewright" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tilewright" / name).write_text(text)
    tile, loop, repeated, circle = problems(tmp_path)
    assert tile.startswith("tilewright.choose.quick:3: T makes") and "Loop.over makes" in loop
    assert "class Window" in repeated and "tilewright.steps.second" in circle
