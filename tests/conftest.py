import os
import shutil
import signal

import pytest

from tools.processes import freeze_imports

pytest.register_assert_rewrite("tests.exact.runs")

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHFIT_CACHE", str(tmp_path_factory.mktemp("answers")))


@pytest.fixture(autouse=True, scope="session")
def away_from_the_users_cache(tmp_path_factory):
    """For fixtures that outlast a test."""
    os.environ["BATCHFIT_CACHE"] = str(tmp_path_factory.mktemp("answers"))


def pytest_runtest_setup(item):
    freeze_imports()  # the frameworks import much of themselves on first use
    # Where there is a card, a framework that does not see it fails its job.
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("needs a CUDA card")


def pytest_ignore_collect(collection_path, config):
    # A machine with a card need not have every framework that the other tests import.
    if config.option.markexpr.startswith("gpu") and collection_path.is_file():
        return collection_path.parent.name != "gpu" or None


def pytest_report_teststatus(report, config):
    """A GPU is often rented by the minute, so its verdicts are printed as they come."""
    if report.when != "call" or not config.option.markexpr.startswith("gpu") or report.skipped:
        return None
    verdict = report.longreprtext[-2500:] if report.failed else dict(report.user_properties).get("verdict", "")
    line = f"{report.outcome.upper()} {report.nodeid.rpartition('/')[2]} in {report.duration:.0f} s {verdict}"
    return report.outcome, f"\n{line}", report.outcome.upper()


def pytest_terminal_summary(terminalreporter):
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    rows = dict(row for report in reports for key, row in getattr(report, "user_properties", ()) if key == "card")
    if rows:
        from tools.rig.real_card import table_of

        terminalreporter.write_line(f"\n{table_of(rows)}")
