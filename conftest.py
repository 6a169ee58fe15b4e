import gc
import os
from collections import Counter
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from ofwjax._context import default_platform, tracing_for

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# The suite's time goes into tracing. These spare it pytest's deep stack and many collections.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests and cases")


def pytest_collection_modifyitems(config, items):
    """Leave out each slow test. One that is marked `slow(every=n)` keeps every nth of its cases."""
    if config.getoption("slow"):
        return
    cases, left_out = Counter(), set()
    for item in items:
        if mark := item.get_closest_marker("slow"):
            if "every" not in mark.kwargs or cases[item.function] % mark.kwargs["every"]:
                left_out.add(item)
            cases[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


# These files test logic on tiny inputs, so compiling takes far longer than running. The others also
# check the optimised machine code.
UNOPTIMISED = {
    *("test_arguments", "test_baselines", "test_compile", "test_derivatives", "test_docs"),
    *("test_identity", "test_ids", "test_layers", "test_line_search", "test_methods"),
    *("test_networks", "test_numbering", "test_rounding", "test_subclasses", "test_sweep"),
    *("test_sparse", "test_tracking", "test_variation", "test_vetting"),
    *(
        "test_fill",
        "test_learner",
        "test_untuned",
        "test_scion",
        "test_feedback",
        "test_learner_object",
        "test_windows",
        "test_rivals",
        "test_frameworks",
    ),
    *("test_solve", "test_crossing", "test_gradients", "test_low_rank", "test_projected"),
}


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Skip LLVM's optimisations, and trace only this platform's forms, where neither is tested."""
    quick = request.path.stem in UNOPTIMISED or isinstance(request.node, pytest.DoctestItem)
    jax.config.update("jax_disable_most_optimizations", quick)
    with tracing_for(default_platform() if quick and "forms" not in request.fixturenames else None):
        yield


@pytest.fixture
def data():
    """The folder of real data sets that OFWJAX_DATA names; tests that need it skip without it."""
    if "OFWJAX_DATA" not in os.environ:
        pytest.skip("set OFWJAX_DATA to a folder of the real data sets")
    return Path(os.environ["OFWJAX_DATA"])


@pytest.fixture
def standard_promotion():
    """For code that promotes: optax's Adam, MultiSteps and schedules, and the manual's losses."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["cpu", "gpu"])
def forms(request):
    """Trace the code as for each backend, whichever runs it. Use it with a fresh `jax.jit`."""
    with tracing_for(request.param):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
