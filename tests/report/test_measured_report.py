from tests.project.support import DIGITS


def test_bench_writes_the_report_with_each_layers_time(cli, tmp_path):
    assert cli("bench", DIGITS, "--seconds", "0", "--html", tmp_path / "measured.html")[0] == 0
    page = (tmp_path / "measured.html").read_text(encoding="utf-8")
    assert "<dt>Measured time</dt>" in page and "<button>Measured time</button>" in page
