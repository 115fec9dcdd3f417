"""A sweep replaces only what it wrote itself."""

from tilewright.api.sweep.folder import JOURNAL, PLOT, TABLE, Folder


def test_edited_results_are_kept_and_others_are_replaced(tmp_path, caplog):
    first = Folder(tmp_path)
    first.write([{"cycles": 1}], "one", "page")
    Folder(tmp_path).write([{"cycles": 2}], "two", "page")
    first.write([{"cycles": 3}], "three", "page")
    assert not list(tmp_path.glob("*.edited*"))
    (tmp_path / TABLE).write_text("cycles,note\n3,mine\n")
    Folder(tmp_path).write([{"cycles": 4}], "four", "page")
    assert [path.name for path in tmp_path.glob("*.edited*")] == ["results.csv.edited"]
    assert (tmp_path / "results.csv.edited").read_text() == "cycles,note\n3,mine\n"
    assert (tmp_path / TABLE).read_text() == "cycles\n4\n" and "results.csv.edited" in caplog.text


def test_a_journal_without_digests_loses_no_result(tmp_path):
    (tmp_path / JOURNAL).write_text('{"format": "tilewright sweep", "format_version": 1}\n')
    (tmp_path / TABLE).write_text("perhaps edited")
    (tmp_path / PLOT).write_text("the same")
    Folder(tmp_path).write([{"cycles": 1}], "the same", "page")
    assert {path.name: path.read_text() for path in tmp_path.glob("*.edited*")} == {
        "results.csv.edited": "perhaps edited"
    }
