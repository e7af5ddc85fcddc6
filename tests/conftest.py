"""Settings for every test, and the rules of the tiers. docs/dev/testing.md describes them."""

import os

# These must be set before NumPy or JAX is imported. Test processes run side by side, and each would
# otherwise start a thread for every core, or take three quarters of the GPU's memory.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "2" if (os.cpu_count() or 1) > 8 else "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import gc
import re

import pytest

from nvfp4_gemm import Simulator
from nvfp4_gemm.kernels.builds import VARIANTS
from nvfp4_gemm.runtime.driver import why_no_gpu

# The stress run needs the GPU to itself, and vLLM a process. So each is collected only when it is named.
collect_ignore = ["stress", "vllm_plugin"]

# CI has no GPU, and may lack the third-party kernels that calibrate the simulator or the triton that
# compiles two of them. A page can also say that one of its examples is not run.
EXPECTED_SKIP = re.compile("needs a GPU|there is a GPU|NVFP4_GEMM_CALIBRATION_DIR|needs triton|not run: ")


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a skip that CI does not expect")
    parser.addoption("--every-build", action="store_true", help="fail unless every kernel is simulated")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        required = {variant.name for variant in VARIANTS} if config.option.every_build else set()
        config.pluginmanager.register(BuildCoverage(required))


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not import a file that is slow as a whole, since that may need torch."""
    if "not slow" in config.option.markexpr and collection_path.match("test_*.py"):
        return b"\npytestmark = pytest.mark.slow\n" in collection_path.read_bytes() or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as `gpu` every case that uses the `gpu` fixture, or has the parameter "gpu"."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        fixtures = set(item.fixturenames) - set(parameters)
        if "gpu" in fixtures or "gpu" in (each for each in parameters.values() if isinstance(each, str)):
            item.add_marker(pytest.mark.gpu)


def pytest_collection_finish(session):
    """The simulator makes many small objects. By default, looking for cycles takes a seventh of the time."""
    if "not slow" in session.config.option.markexpr:
        gc.freeze()
        gc.set_threshold(30_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failed_if_unexpected((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failed_if_unexpected((yield), item)


def failed_if_unexpected(report, node):
    """A GPU case may skip for what this GPU lacks."""
    is_checked = node.config.option.strict_skips and not node.get_closest_marker("gpu")
    if is_checked and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not EXPECTED_SKIP.search(reason):
            report.outcome, report.longrepr = "failed", f"This skip is not expected in CI. {reason}"
    return report


@pytest.fixture(autouse=True)
def simulated_builds(request):
    """With --every-build, tell `BuildCoverage` which builds the test launches in a simulator."""
    if not request.config.option.every_build:
        yield
        return
    launched, launch = set(), Simulator.launch

    def recording_launch(device, kernel, *arguments, **keywords):
        launch(device, kernel, *arguments, **keywords)
        launched.update(variant.name for variant, loaded in device._kernels.items() if loaded is kernel)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Simulator, "launch", recording_launch)
        yield
    request.node.user_properties.append(("builds", sorted(launched)))


class BuildCoverage:
    """Fails a run that passed without reaching some required build.

    Tests name builds in their properties "builds" and "required_builds", which xdist brings to this process.
    """

    def __init__(self, required):
        self.required, self.reached, self.missed = required, set(), []

    def pytest_runtest_logreport(self, report):
        properties = dict(report.user_properties)
        self.required.update(properties.get("required_builds", ()))
        self.reached.update(properties.get("builds", ()))

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not self.required <= self.reached:
            self.missed = sorted(self.required - self.reached)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.missed:
            terminalreporter.write_line(f"FAILED: no test reaches {', '.join(self.missed)}", red=True)
