import os
import platform
from pathlib import Path

import pytest

from tilewright.cli import main

os.environ.setdefault("TILEWRIGHT_VERIFY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_build_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of outside models and reference results."""
    folder = Path(os.environ.get("TILEWRIGHT_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("the outside data is absent: set TILEWRIGHT_DATA to its folder")
    return folder.resolve()


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its exit status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return run


def pytest_collection_modifyitems(config, items):
    if platform.machine() not in ("x86_64", "AMD64"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("x86_64")])
        items[:] = [item for item in items if not item.get_closest_marker("x86_64")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield))


def _refuse_skip(report):
    if report.skipped and os.environ.get("TILEWRIGHT_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped, which TILEWRIGHT_NO_SKIPS forbids: {report.longrepr}"
    return report
